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
  // For experts that are not stored as one stack. Of their biases, each expert's are a row.
  static StoredRows open_experts(const TensorFiles& files, const Json& config, const StoredNames& names,
                                 const ExpertLayout& layout, std::string_view origin);

  // Adds a constant to every value that is read.
  void shift_by(float shift) { shift_ = shift; }

  const WeightFormat& format() const { return matrices_.front().format; }
  const std::vector<StoredMatrix>& matrices() const { return matrices_; }
  int64_t cols() const { return layout_.is_bias ? layout_.outputs : matrices_.front().cols; }
  // Then a row takes many reads, too many to read it for every use.
  bool is_transposed() const { return matrices_.front().transposed; }
  // As StoredMatrix::read.
  void read(int64_t first_row, const WeightMatrix& target) const;

 private:
  void read_biases(int64_t first_expert, const WeightMatrix& target) const;

  std::vector<StoredMatrix> matrices_;  // one, or one for each expert
  ExpertLayout layout_;                 // empty for a tensor that is stored as it is held
  bool is_fused_ = false;
  float shift_ = 0;
};

}  // namespace ferrule
