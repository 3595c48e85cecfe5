#pragma once

#include <vector>

#include "checkpoint/stored_matrix.h"

namespace ferrule {

// The rows of one of a model's tensors, however the checkpoint lays them out. Those of a layer's experts may be
// stacked as MLX does, be a tensor for each expert, or be fused with another projection's as transformers does.
class StoredRows {
 public:
  // As StoredMatrix::open. Experts are named as in MLX, and have the shape [experts, outputs, inputs].
  static StoredRows open(const TensorFiles& files, const Json& config, const std::string& name,
                         std::span<const int64_t> shape, std::string_view origin);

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
};

}  // namespace ferrule
