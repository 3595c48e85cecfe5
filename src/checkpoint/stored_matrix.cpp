#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

constexpr int64_t kFp8Block = 128;
constexpr WeightFormat kBlockFp8 = {Quantization::BlockFp8, DType::F32, 8, kFp8Block};
constexpr WeightFormat kMxFp4 = {Quantization::MxFp4, DType::U8, 4, 32};
// These bound a reading thread's buffers.
constexpr int64_t kConversionElements = int64_t{1} << 16;
constexpr int64_t kStridedBytes = int64_t{64} << 10;
constexpr int64_t kBandBytes = int64_t{512} << 10;

const Json* field(const Json& object, const std::string& key) {
  const auto entry = object.find(key);
  return entry == object.end() || entry->is_null() ? nullptr : &*entry;
}

const Json* quantization_of(const Json& config) {
  const Json* settings = field(config, "quantization");
  return settings != nullptr ? settings : field(config, "quantization_config");
}

WeightFormat mlx_format(const Json& settings, DType float_type) {
  const Json* mode = field(settings, "mode");
  const std::string name = mode == nullptr ? "affine" : mode->is_string() ? mode->get<std::string>() : "";
  // MLX's defaults for each mode.
  const auto number = [&](const char* key, int64_t fallback) {
    const Json* value = field(settings, key);
    return value == nullptr ? fallback : value->is_number_integer() ? value->get<int64_t>() : -1;
  };
  const int64_t bits = number("bits", name == "mxfp8" ? 8 : 4);
  const int64_t group = number("group_size", name == "affine" ? 64 : name == "nvfp4" ? 16 : 32);
  if (const auto format = mlx_weight_format(name, bits, group, float_type)) return *format;
  throw InputError("config.json: the quantization mode '{}' with bits {} and group_size {} is none that MLX has",
                   name.substr(0, 40), bits, group);
}

const StoredTensor& require(const TensorFiles& files, const std::string& name, std::span<const int64_t> shape,
                            std::string_view origin) {
  const StoredTensor* stored = files.find(name);
  if (stored == nullptr) {
    throw InputError("{} lacks the tensor {}; it is incomplete, or does not belong to its config", origin, name);
  }
  if (!std::ranges::equal(stored->shape, shape)) {
    throw InputError("{}: the tensor {} has shape {}, but the model's config implies {}", origin, name,
                     shape_text(stored->shape), shape_text(shape));
  }
  return *stored;
}

void require_dtype(const StoredTensor& tensor, std::string_view dtype, std::string_view origin) {
  if (tensor.dtype != dtype)
    throw InputError("{}: the tensor {} is {}, but its quantization needs {}", origin, tensor.name, tensor.dtype,
                     dtype);
}

void read_plane(const StoredTensor& stored, int64_t first_row, int64_t row_step, const Tensor& target) {
  const int64_t row_size = target.cols * static_cast<int64_t>(size_of(target.dtype));
  if (row_step == 1) {
    stored.file->read_at(stored.offset + first_row * row_size, {target.data, target.bytes()});
    return;
  }
  // Reading the rows in between costs less than a system call for each row.
  const int64_t at_once = ceil_div(kStridedBytes, row_step * row_size);
  std::vector<std::byte> span;
  for (int64_t done = 0; done < target.rows; done += at_once) {
    const int64_t count = std::min(at_once, target.rows - done);
    span.resize(static_cast<size_t>(((count - 1) * row_step + 1) * row_size));
    stored.file->read_at(stored.offset + (first_row + done * row_step) * row_size, span);
    for (int64_t row = 0; row < count; ++row)
      std::memcpy(target.address(done + row), &span[row * row_step * row_size], static_cast<size_t>(row_size));
  }
}

// In memory each row has its own scales, so that a matrix can be cut or joined at any row.
void read_block_scales(const StoredTensor& stored, int64_t stacked_rows, int64_t first_row, int64_t row_step,
                       const Tensor& target) {
  for (int64_t row = 0, last_block = -1; row < target.rows; ++row) {
    const int64_t own = first_row + row * row_step;
    const int64_t block = own / stacked_rows * ceil_div(stacked_rows, kFp8Block) + own % stacked_rows / kFp8Block;
    if (std::exchange(last_block, block) == block) {
      std::copy_n(target.as<float>(row - 1), target.cols, target.as<float>(row));
    } else {
      stored.read(block * target.cols, target.cols, target.address(row), DType::F32);
    }
  }
}

void encode_from(const StoredTensor& origin, const std::vector<float>& values, const WeightMatrix& target) {
  try {
    encode_rows(values.data(), target);
  } catch (const InputError& error) {
    throw InputError("the tensor {}: {}", origin.name, error.what());
  }
}

// Gathers a band of rows at a time, with one read for each column. `Bits` has the size of the stored floats.
template <class Bits>
void read_transposed(const StoredMatrix& matrix, int64_t first_row, int64_t row_step, const WeightMatrix& target) {
  const int64_t cols = matrix.cols;
  // Reads are what takes the time, so a target that needs no conversion is itself the one band.
  const bool converts = target.format != matrix.format;
  const int64_t band =
      converts ? std::min(target.rows(), ceil_div(kBandBytes / int64_t{sizeof(Bits)}, cols)) : target.rows();
  const int64_t start = first_row / matrix.stacked_rows * matrix.stacked_rows * cols + first_row % matrix.stacked_rows;
  std::vector<Bits> buffer(static_cast<size_t>(converts ? band * cols : 0));
  Bits* gathered = converts ? buffer.data() : reinterpret_cast<Bits*>(target.codes.data);
  std::vector<Bits> column(static_cast<size_t>(band * row_step));
  std::vector<float> values(static_cast<size_t>(cols));
  for (int64_t done = 0; done < target.rows(); done += band) {
    const int64_t count = std::min(band, target.rows() - done);
    for (int64_t col = 0; col < cols; ++col) {
      matrix.codes->read(start + col * matrix.stacked_rows + done * row_step, (count - 1) * row_step + 1, column.data(),
                         matrix.format.dtype);
      for (int64_t row = 0; row < count; ++row) gathered[row * cols + col] = column[row * row_step];
    }
    for (int64_t row = 0; converts && row < count; ++row) {
      convert_floats(&gathered[row * cols], matrix.format.dtype, values.data(), DType::F32, values.size());
      encode_from(*matrix.codes, values, target.row_range(done + row, 1));
    }
  }
}

}  // namespace

WeightMatrix allocate_in(Planes& planes, const WeightFormat& format, int64_t rows, int64_t cols) {
  return lay_out(format, rows, cols, [&](DType dtype, int64_t height, int64_t width) {
    return Tensor{planes.emplace_back(height * width * size_of(dtype)).data(), dtype, height, width, width};
  });
}

std::optional<WeightFormat> configured_format(const Json& config, const std::string& module, DType float_type) {
  const Json* settings = quantization_of(config);
  if (settings == nullptr) return std::nullopt;
  if (!settings->is_object()) throw InputError("config.json: its quantization must be a JSON object");

  if (const Json* method = field(*settings, "quant_method")) {
    const Json* block = field(*settings, "weight_block_size");
    if (*method == "fp8" && block != nullptr && *block == Json::array({kFp8Block, kFp8Block})) return kBlockFp8;
    if (*method == "mxfp4")
      return module.empty() || module.find(".experts.") != std::string::npos ? std::optional(kMxFp4) : std::nullopt;
    throw InputError(
        "config.json: quantization_config has quant_method {}, but only MLX's formats, mxfp4 and fp8 in blocks of "
        "128 x 128 are supported. Use the unquantized model with --quantize",
        json_text(*method).substr(0, 40));
  }
  if (field(*settings, "bits") == nullptr) {
    throw InputError(
        "config.json: quantization_config names neither a quant_method nor MLX's bits, so it is not supported");
  }
  const Json* own = field(*settings, module);
  if (own != nullptr && *own == false) return std::nullopt;
  return mlx_format(own != nullptr && own->is_object() ? *own : *settings, float_type);
}

bool has_mxfp4_experts(const Json& config) {
  const Json* settings = quantization_of(config);
  const Json* method = settings != nullptr ? field(*settings, "quant_method") : nullptr;
  return method != nullptr && *method == "mxfp4";
}

StoredMatrix StoredMatrix::open(const TensorFiles& files, const Json& config, const std::string& name,
                                std::span<const int64_t> shape, std::string_view origin) {
  StoredMatrix matrix{.cols = shape.back(), .stacked_rows = shape.size() > 1 ? shape[shape.size() - 2] : 1};
  matrix.rows = matrix.stacked_rows * (shape.size() == 3 ? shape[0] : 1);
  const auto plane_shape = [&](int64_t rows, int64_t cols) {
    return shape.size() == 3 ? std::vector{shape[0], rows, cols} : std::vector{rows, cols};
  };
  const std::string module = name.substr(0, name.rfind('.'));
  const bool may_be_quantized = shape.size() > 1 && !name.ends_with("bias");
  const StoredTensor* mlx_scales = may_be_quantized ? files.find(module + ".scales") : nullptr;
  const StoredTensor* block_scales = may_be_quantized ? files.find(name + "_scale_inv") : nullptr;
  if (mlx_scales == nullptr && block_scales == nullptr) {
    if (const StoredTensor* stored = files.find(name);
        stored != nullptr && (stored->dtype == "U32" || stored->dtype == "F8_E4M3")) {
      throw InputError("{}: the tensor {} is {}, but its scales ({}.scales or {}_scale_inv) are missing", origin, name,
                       stored->dtype, module, name);
    }
    matrix.codes = &require(files, name, shape, origin);
    matrix.format.dtype = matrix.codes->float_dtype();
    return matrix;
  }

  const StoredTensor& scales = mlx_scales != nullptr ? *mlx_scales : *block_scales;
  const auto format = configured_format(config, module, scales.dtype == "U8" ? DType::U8 : scales.float_dtype());
  if (!format || (*format == kBlockFp8) != (mlx_scales == nullptr) || !can_hold(*format, matrix.cols)) {
    throw InputError("{} has the tensor {}, but config.json gives that module no quantization that fits it", origin,
                     scales.name);
  }
  matrix.format = *format;
  const auto groups = ceil_div<int64_t>(matrix.cols, format->group);
  if (*format == kBlockFp8) {
    matrix.codes = &require(files, name, shape, origin);
    require_dtype(*matrix.codes, "F8_E4M3", origin);
    matrix.scales = &require(files, scales.name, plane_shape(ceil_div(matrix.stacked_rows, kFp8Block), groups), origin);
    matrix.scales->float_dtype();
    return matrix;
  }

  if (files.find(module + ".global_scale") != nullptr) {
    throw InputError("{}: the tensor {}.global_scale is not supported; quantize without a global scale", origin,
                     module);
  }
  matrix.codes = &require(files, name, plane_shape(matrix.stacked_rows, matrix.cols * format->bits / 32), origin);
  require_dtype(*matrix.codes, "U32", origin);
  matrix.scales = &require(files, scales.name, plane_shape(matrix.stacked_rows, groups), origin);
  if (!format->has_biases()) {
    require_dtype(scales, "U8", origin);
    return matrix;
  }
  scales.float_dtype();
  matrix.biases = &require(files, module + ".biases", scales.shape, origin);
  require_dtype(*matrix.biases, scales.dtype, origin);
  return matrix;
}

StoredMatrix StoredMatrix::open_transposed(const TensorFiles& files, const std::string& name,
                                           std::span<const int64_t> shape, std::string_view origin) {
  const StoredTensor& stored = require(files, name, std::array{shape[0], shape[2], shape[1]}, origin);
  return {.format = {.dtype = stored.float_dtype()},
          .rows = shape[0] * shape[1],
          .cols = shape[2],
          .codes = &stored,
          .stacked_rows = shape[1],
          .transposed = true};
}

StoredMatrix StoredMatrix::open_mxfp4(const TensorFiles& files, const std::string& blocks_name,
                                      const std::string& scales_name, std::span<const int64_t> shape,
                                      std::string_view origin) {
  if (!can_hold(kMxFp4, shape[2])) {
    throw InputError(
        "{} has the tensor {}, but the model's config implies rows of {} weights, which are no blocks of 32", origin,
        blocks_name, shape[2]);
  }
  const int64_t blocks = shape[2] / kMxFp4.group;
  const StoredTensor& codes =
      require(files, blocks_name, std::array<int64_t, 4>{shape[0], shape[1], blocks, kMxFp4.group / 2}, origin);
  const StoredTensor& scales = require(files, scales_name, std::array{shape[0], shape[1], blocks}, origin);
  require_dtype(codes, "U8", origin);
  require_dtype(scales, "U8", origin);
  return {.format = kMxFp4,
          .rows = shape[0] * shape[1],
          .cols = shape[2],
          .codes = &codes,
          .scales = &scales,
          .stacked_rows = shape[1]};
}

void StoredMatrix::read(int64_t first_row, const WeightMatrix& target, int64_t row_step) const {
  if (transposed) {
    (size_of(format.dtype) == 2 ? read_transposed<uint16_t> : read_transposed<uint32_t>)(*this, first_row, row_step,
                                                                                         target);
    return;
  }
  if (!format.quantized() && !target.format.quantized() && row_step == 1) {
    codes->read(first_row * cols, target.rows() * cols, target.codes.data, target.format.dtype);
    return;
  }
  if (target.format == format) {
    read_plane(*codes, first_row, row_step, target.codes);
    if (format == kBlockFp8) {
      read_block_scales(*scales, stacked_rows, first_row, row_step, target.scales);
    } else if (scales != nullptr) {
      read_plane(*scales, first_row, row_step, target.scales);
    }
    if (biases != nullptr) read_plane(*biases, first_row, row_step, target.biases);
    return;
  }

  const int64_t step = std::min(target.rows(), ceil_div(kConversionElements, cols));
  std::vector<float> values(static_cast<size_t>(step * cols));
  Planes planes;
  const WeightMatrix as_stored = allocate_in(planes, format, step, cols);
  for (int64_t done = 0; done < target.rows(); done += step) {
    const int64_t count = std::min(step, target.rows() - done);
    read(first_row + done * row_step, as_stored.row_range(0, count), row_step);
    decode_rows(as_stored.row_range(0, count), values.data());
    encode_from(*codes, values, target.row_range(done, count));
  }
}

}  // namespace ferrule
