#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "core/json.h"
#include "core/weight_matrix.h"

namespace ferrule {

// A checkpoint's weights in the format that they are stored in: one tensor, or codes with their scales and biases.
// A vector counts as one row, and a stack of matrices as all their rows. It lives as long as the TensorFiles that it
// came from.
struct StoredMatrix {
  WeightFormat format;
  int64_t rows = 0;
  int64_t cols = 0;
  const StoredTensor* codes = nullptr;
  const StoredTensor* scales = nullptr;
  const StoredTensor* biases = nullptr;
  int64_t stacked_rows = 0;  // of each matrix of a stack

  // Finds the tensor `name`, such as "model.norm.weight", and checks it against the shape that the model needs and
  // against the quantization that `config` (config.json) describes. Throws InputError that names the tensor.
  static StoredMatrix open(const TensorFiles& files, const Json& config, const std::string& name,
                           std::span<const int64_t> shape, std::string_view origin);

  // Reads rows from `first_row` on into host memory of any format; the target's planes are contiguous. Codes are copied
  // if the formats are the same, and else go through float32 a few rows at a time. Several threads may read at once.
  void read(int64_t first_row, const WeightMatrix& target) const;
};

// Host memory for a matrix, an allocation for each plane: codes, then any scales and biases.
using Planes = std::vector<std::vector<std::byte>>;
WeightMatrix allocate_in(Planes& planes, const WeightFormat& format, int64_t rows, int64_t cols);

// The format that `config` gives the module, such as "model.layers.0.mlp.up_proj", if it is quantized at all.
// Throws InputError for a quantization that is not supported, such as GPTQ.
std::optional<WeightFormat> configured_format(const Json& config, const std::string& module, DType float_type);
inline bool is_quantized_checkpoint(const Json& config) {
  return configured_format(config, "", DType::F32).has_value();
}

}  // namespace ferrule
