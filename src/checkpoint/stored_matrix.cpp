#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "core/error.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

constexpr int64_t kFp8Block = 128;
constexpr WeightFormat kBlockFp8 = {Quantization::BlockFp8, DType::F32, 8, kFp8Block};
constexpr int64_t kConversionElements = int64_t{1} << 16;

const Json* field(const Json& object, const std::string& key) {
  const auto entry = object.find(key);
  return entry == object.end() || entry->is_null() ? nullptr : &*entry;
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

void read_plane(const StoredTensor& stored, int64_t first_row, const Tensor& target) {
  const size_t row_size = static_cast<size_t>(target.cols) * size_of(target.dtype);
  stored.file->read_at(stored.offset + first_row * row_size, {target.data, target.bytes()});
}

// In memory each row has its own scales, so that a matrix can be cut or joined at any row.
void read_block_scales(const StoredTensor& stored, int64_t stacked_rows, int64_t first_row, const Tensor& target) {
  for (int64_t row = 0; row < target.rows; ++row) {
    const int64_t own = (first_row + row) % stacked_rows;
    if (row > 0 && own % kFp8Block != 0) {
      std::copy_n(target.as<float>(row - 1), target.cols, target.as<float>(row));
    } else {
      const int64_t block = (first_row + row) / stacked_rows * ceil_div(stacked_rows, kFp8Block) + own / kFp8Block;
      stored.read(block * target.cols, target.cols, target.address(row), DType::F32);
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
  const Json* settings = field(config, "quantization");
  if (settings == nullptr) settings = field(config, "quantization_config");
  if (settings == nullptr) return std::nullopt;
  if (!settings->is_object()) throw InputError("config.json: its quantization must be a JSON object");

  if (const Json* method = field(*settings, "quant_method")) {
    const Json* block = field(*settings, "weight_block_size");
    if (*method == "fp8" && block != nullptr && *block == Json::array({kFp8Block, kFp8Block})) return kBlockFp8;
    throw InputError(
        "config.json: quantization_config has quant_method {}, but only MLX's formats and fp8 in blocks of "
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

StoredMatrix StoredMatrix::open(const TensorFiles& files, const Json& config, const std::string& name,
                                std::span<const int64_t> shape, std::string_view origin) {
  StoredMatrix matrix{.cols = shape.back(), .stacked_rows = shape.size() > 1 ? shape[shape.size() - 2] : 1};
  matrix.rows = matrix.stacked_rows * (shape.size() == 3 ? shape[0] : 1);
  const auto plane_shape = [&](int64_t rows, int64_t cols) {
    return shape.size() == 3 ? std::vector{shape[0], rows, cols} : std::vector{rows, cols};
  };
  const std::string module = name.substr(0, name.rfind('.'));
  const bool may_be_quantized = shape.size() > 1;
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

void StoredMatrix::read(int64_t first_row, const WeightMatrix& target) const {
  if (!format.quantized() && !target.format.quantized()) {
    codes->read(first_row * cols, target.rows() * cols, target.codes.data, target.format.dtype);
    return;
  }
  if (target.format == format) {
    read_plane(*codes, first_row, target.codes);
    if (format == kBlockFp8) {
      read_block_scales(*scales, stacked_rows, first_row, target.scales);
    } else {
      read_plane(*scales, first_row, target.scales);
    }
    if (biases != nullptr) read_plane(*biases, first_row, target.biases);
    return;
  }

  const int64_t step = std::min(target.rows(), ceil_div(kConversionElements, cols));
  std::vector<float> values(static_cast<size_t>(step * cols));
  Planes planes;
  const WeightMatrix as_stored = allocate_in(planes, format, step, cols);
  for (int64_t done = 0; done < target.rows(); done += step) {
    const int64_t count = std::min(step, target.rows() - done);
    read(first_row + done, as_stored.row_range(0, count));
    decode_rows(as_stored.row_range(0, count), values.data());
    try {
      encode_rows(values.data(), target.row_range(done, count));
    } catch (const InputError& error) {
      throw InputError("the tensor {}: {}", codes->name, error.what());
    }
  }
}

}  // namespace ferrule
