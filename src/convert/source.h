#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "placement/model_source.h"

namespace ferrule {

struct SourceTensor {
  std::string name;
  std::vector<int64_t> shape;  // a convolution counts as one vector
  Parameter::Role role = Parameter::Role::Matrix;
  WeightFormat format;
  RowReader read;                        // without any LoRA, in any format; several threads may read at once
  const Parameter* parameter = nullptr;  // null for a tensor that the model has only in another form
  const Parameter::Slice* slice = nullptr;
  const StoredAdapter::Module* update = nullptr;
  // Set if `read` gives values that the adapter trained. It turns such rows back into the base's, where that has them.
  std::function<void(int64_t first_row, std::vector<float>& values)> restore;

  bool is_spared() const { return parameter != nullptr && parameter->spared; }
  bool is_float32() const { return parameter != nullptr && parameter->float32; }
  bool is_adapted() const { return update != nullptr || restore; }
  bool is_matrix() const { return shape.size() > 1; }
  // Null unless it is a stack of experts' matrices or biases.
  const ExpertLayout* expert_layout() const {
    return parameter != nullptr && !parameter->expert_layout.empty() ? &parameter->expert_layout : nullptr;
  }
  // Experts and heads stack several.
  int64_t matrices() const { return shape.size() == 3 ? shape[0] : 1; }
  int64_t matrix_rows() const { return is_matrix() ? shape[shape.size() - 2] : 1; }
  bool is_quantized_by_mlx() const { return format.quantized() && format.mode != Quantization::BlockFp8; }
  int64_t rows() const { return matrices() * matrix_rows(); }
  int64_t cols() const { return shape.back(); }
  int64_t count() const { return rows() * cols(); }
  std::string module() const { return name.substr(0, name.rfind('.')); }
};

// The tensors of a model that is being converted. None of their values is held in memory.
class ConvertSource {
 public:
  // Without `weights` the values are made from the seed. Throws InputError for a model that Ferrule could not load, or
  // that the adapter does not fit. The weights pass through the quantization of `precision`, as they did in training.
  ConvertSource(std::filesystem::path folder, std::optional<TensorFiles> weights, uint64_t seed,
                std::shared_ptr<const StoredAdapter> adapter, const Precision& precision);
  ConvertSource(const ConvertSource&) = delete;
  ConvertSource& operator=(const ConvertSource&) = delete;

  // Puts kv_b_proj, unquantized, in the place of the two tensors that MLX makes of it.
  void join_latent_halves();
  // Adds its offset to each zero-centred norm.
  void fold_norm_offsets();

  const std::filesystem::path& folder() const { return folder_; }
  const Config& config() const { return config_; }
  const ModelSource& model_source() const { return source_; }
  const Routing& routing() const { return source_.model().routing(); }
  // The checkpoint's float type.
  DType dtype() const { return source_.dtype(); }
  const std::vector<SourceTensor>& tensors() const { return tensors_; }
  const StoredAdapter* adapter() const { return source_.stored_adapter(); }

 private:
  SourceTensor describe(const Parameter& parameter, const Parameter::Slice& slice) const;
  void adapt_tables();
  void adapt_projections();

  std::filesystem::path folder_;
  ModelSource source_;
  Config config_;
  std::vector<SourceTensor> tensors_;
};

// A view of float32 rows in host memory.
WeightMatrix float_rows(std::vector<float>& values, int64_t cols);

}  // namespace ferrule
