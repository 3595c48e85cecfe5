#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "backend/mlx/options.h"
#include "backend/mlx/pending.h"
#include "backend/mlx/store.h"

namespace ferrule::mlx {

class Trace;

// A range of a call's rows or columns. Absent tensors stay absent.
struct Piece {
  int64_t first;
  int64_t count;

  Tensor rows(const Tensor& tensor) const { return tensor ? tensor.row_range(first, count) : tensor; }
  Tensor cols(const Tensor& tensor) const { return tensor ? tensor.col_range(first, count) : tensor; }
};

// An elementwise function of float32 and integer arrays, which broadcast. It does not look at their shapes.
using Formula = Arrays (*)(const Arrays& inputs);

// The arenas as kernels see them: reads give lazy arrays, and writes stay pending.
//
// Only our own kernels change an arena. Each is submitted at once, and takes all pending values as further inputs, so
// whatever read the old contents runs before it. A read may store the pending values, so a kernel reads all the inputs
// of a piece of work before it writes any of its results.
//
// Work is cut into batches by the bytes that kernels announce. A batch ends by storing its pending values and waiting
// for the batch before it, which bounds MLX's memory while the GPU stays busy.
class LazyMemory {
 public:
  LazyMemory(Options options, void (*on_progress)());
  LazyMemory(const LazyMemory&) = delete;
  LazyMemory& operator=(const LazyMemory&) = delete;
  ~LazyMemory();

  const Options& options() const { return options_; }
  void give_up_own_kernels() { options_.own_kernels = false; }
  Buffers& buffers() { return buffers_; }

  // Shapes are as for Buffers::view().
  array read(const Tensor& tensor, const mx::Shape& shape);
  array read(const Tensor& tensor) { return read(tensor, dims(tensor.rows, tensor.cols)); }
  array read_flat(const Tensor& tensor) { return read(tensor, dims(tensor.count())); }
  array read_transposed(const Tensor& tensor);
  // For a kernel of our own that needs the memory itself.
  array read_in_place(const Tensor& tensor);
  // Lets the host read an int32 tensor. It waits only if a kernel has written to it, as none does to a batch's layout.
  const int32_t* read_on_host(const Tensor& tensor);

  // The value has the tensor's size in any shape, and is rounded to its type.
  void write(const Tensor& tensor, const array& value);
  // Adds to a float32 tensor, if that is present.
  void add_to(const Tensor& total, const array& value);
  // For a value that a kernel carries from one piece to the next: it is computed with the present batch.
  array keep(const array& value);
  void store(const std::vector<RowCopy>& copies) { run(store_kernel(copies, buffers_)); }
  array run(OwnKernel kernel);

  // Float inputs are widened to float32, and results rounded to `type`.
  Arrays apply_all(Formula formula, DType type, const Arrays& inputs) const;
  array apply(Formula formula, DType type, const Arrays& inputs) const {
    return apply_all(formula, type, inputs).front();
  }

  // Announces work that creates so many bytes of arrays, even if nothing is fused.
  void expect(size_t bytes);
  // How many items, at least one, fill half a batch.
  int64_t half_batch(size_t bytes_each) const;
  // Announces and calls `work` for pieces of `count` items. A piece takes at most a batch, or `fixed_bytes` and half.
  void in_pieces(int64_t count, size_t bytes_each, const std::function<void(Piece)>& work, size_t fixed_bytes = 0);

  void begin_call();
  // Submits what is pending, without waiting.
  void store_pending();
  // Afterwards the host may read and write the arenas.
  void finish();
  // After an error: drops what is pending, and waits for the rest.
  void abandon() noexcept;

 private:
  array launch(OwnKernel kernel);
  RowCopy no_change() const;
  void end_batch();

  Options options_;
  void (*on_progress_)();
  Buffers buffers_;
  PendingValues pending_;
  std::unique_ptr<Trace> trace_;
  Tensor order_;  // one word, which every kernel of ours claims to write
  Arrays kept_;
  std::vector<Span> written_;  // since the last finish()
  std::optional<array> last_submitted_;
  std::optional<array> last_batch_;
  size_t batch_bytes_ = 0;
  int unsubmitted_calls_ = 0;
};

}  // namespace ferrule::mlx
