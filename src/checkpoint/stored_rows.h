#pragma once

#include <vector>

#include "checkpoint/expert_layout.h"
#include "checkpoint/stored_matrix.h"
#include "checkpoint/stored_names.h"

namespace ferrule {

// The rows of one of a model's tensors, however the checkpoint lays them out. Those of a layer's experts may be
// stacked as MLX does, be a tensor for each expert, or be fused with another projection's as transformers does.
class StoredRows {
 public:
  // As StoredMatrix::open.
  static StoredRows open(const TensorFiles& files, const Json& config, const std::string& name,
                         std::span<const int64_t> shape, std::string_view origin);
  // For experts of the shape [experts, outputs, inputs] that are not stored as one stack.
  static StoredRows open_experts(const TensorFiles& files, const Json& config, const StoredNames& names,
                                 const ExpertLayout& layout, std::span<const int64_t> shape, std::string_view origin);

  // Adds a constant to every value that is read.
  void shift_by(float shift) { shift_ = shift; }

  const WeightFormat& format() const { return matrices_.front().format; }
  const std::vector<StoredMatrix>& matrices() const { return matrices_; }
  // As StoredMatrix::read.
  void read(int64_t first_row, const WeightMatrix& target) const;

 private:
  // Rows come in runs. Each has its own matrix, or else run i starts at row first_ + i * step_ of the only one.
  std::vector<StoredMatrix> matrices_;
  int64_t run_rows_ = 0;
  int64_t first_ = 0;
  int64_t step_ = 0;
  float shift_ = 0;
};

}  // namespace ferrule
