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
  bool transposed = false;   // each matrix is stored as [cols, rows]

  // Finds the tensor `name`, such as "model.norm.weight", and checks it against the shape that the model needs and
  // against the quantization that `config` (config.json) describes. Throws InputError that names the tensor.
  static StoredMatrix open(const TensorFiles& files, const Json& config, const std::string& name,
                           std::span<const int64_t> shape, std::string_view origin);
  // These two are for a stack of the shape [matrices, rows, cols]. The first holds floats.
  static StoredMatrix open_transposed(const TensorFiles& files, const std::string& name, std::span<const int64_t> shape,
                                      std::string_view origin);
  // OpenAI's form of MXFP4: bytes of two codes, [matrices, rows, cols / 32, 16], and a scale for each block of 32.
  static StoredMatrix open_mxfp4(const TensorFiles& files, const std::string& blocks_name,
                                 const std::string& scales_name, std::span<const int64_t> shape,
                                 std::string_view origin);

  // Reads rows from `first_row` on into host memory of any format; the target's planes are contiguous. Codes are copied
  // if the formats are the same, and else go through float32 a few rows at a time. Several threads may read at once.
  // The rows that are read lie `row_step` apart. If it is transposed, they belong to one matrix.
  void read(int64_t first_row, const WeightMatrix& target, int64_t row_step = 1) const;
};

// Host memory for a matrix, an allocation for each plane: codes, then any scales and biases.
using Planes = std::vector<std::vector<std::byte>>;
WeightMatrix allocate_in(Planes& planes, const WeightFormat& format, int64_t rows, int64_t cols);

// The format that `config` gives the module, such as "model.layers.0.mlp.up_proj", if it is quantized at all.
// Throws InputError for a quantization that is not supported, such as GPTQ.
std::optional<WeightFormat> configured_format(const Json& config, const std::string& module, DType float_type);
// Whether its quant_method is "mxfp4", which quantizes routed experts alone.
bool has_mxfp4_experts(const Json& config);
inline bool is_quantized_checkpoint(const Json& config) {
  return configured_format(config, "", DType::F32).has_value();
}

}  // namespace ferrule
