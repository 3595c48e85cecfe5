#pragma once

#include <optional>

#include "backend/mlx/buffers.h"
#include "backend/mlx/overlap.h"

namespace ferrule::mlx {

// Results that belong in the arenas but are still MLX arrays, oldest first. Most are overwritten before anything needs
// them in memory, and are never copied there.
class PendingValues {
 public:
  struct Entry {
    Tensor tensor;
    array value;  // of the tensor's type and size, in any shape
    bool is_submitted = false;
    // What later values have not covered, seen in two ways. If either is empty, so is the entry.
    std::vector<Rect> live_rects;
    std::vector<Span> live_spans;
    // Every layer reads the same parts of the RoPE table.
    std::vector<std::pair<Tensor, array>> earlier_reads;
  };

  void add(const Tensor& tensor, const array& value);
  bool overlap(const Tensor& tensor) const;
  // The tensor's present value, put together from pending ones and memory. Empty if slicing and concatenating along one
  // axis cannot give it. A concatenation adds its size to `copied_bytes`.
  std::optional<array> read(const Tensor& tensor, const mx::Shape& shape, const Buffers& buffers, size_t& copied_bytes);

  std::vector<Entry>& entries() { return entries_; }

 private:
  std::vector<Entry> entries_;
};

}  // namespace ferrule::mlx
