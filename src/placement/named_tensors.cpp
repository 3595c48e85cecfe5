#include "placement/named_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>

#include "checkpoint/adapter/expert_adapter.h"
#include "checkpoint/stored_rows.h"
#include "core/error.h"
#include "placement/loader.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

// Files hold the B of experts' adapters as PEFT does, and likewise its moments. All of these are float32.
std::optional<InterleavedB> interleaving_of(const NamedTensor& tensor) {
  if (tensor.role != Role::LoraB || tensor.shape.size() != 4) return std::nullopt;
  return InterleavedB{tensor.shape[0], tensor.shape[1], tensor.shape[2], tensor.shape[3],
                      tensor.parameter->expert_layout.interleaved};
}

std::vector<int64_t> stored_shape_of(const NamedTensor& tensor) {
  if (tensor.role == Role::LoraColumns) return {tensor.shape[1], tensor.shape[0]};
  const auto interleaving = interleaving_of(tensor);
  return interleaving ? interleaving->stored_shape() : tensor.shape;
}

void read_transposed(const StoredTensor& stored, int64_t first, int64_t count, float* target) {
  const int64_t width = stored.shape[0];
  const int64_t rows = ceil_div(first + count, width) - first / width;
  std::vector<float> values(static_cast<size_t>(rows * width));
  read_columns(stored, first / width, rows, values.data());
  std::copy_n(&values[first % width], count, target);
}

// Elements of the transpose of a float32 matrix, which passes through the host a few rows at a time.
void download_transposed(Device& device, const NamedTensor& tensor, int64_t first, int64_t count, float* target) {
  const int64_t rows = tensor.shape[0];
  const int64_t width = tensor.shape[1];
  const int64_t step = ceil_div<int64_t>(1 << 16, width);
  std::vector<float> values(static_cast<size_t>(step * width));
  for (int64_t start = 0; start < rows; start += step) {
    const int64_t length = std::min(step, rows - start);
    device.download(values.data(), tensor.view.col_range(start * width, length * width));
    for (int64_t col = first / rows; col * rows < first + count; ++col) {
      for (int64_t row = 0; row < length; ++row) {
        const int64_t place = col * rows + start + row - first;
        if (place >= 0 && place < count) target[place] = values[row * width + col];
      }
    }
  }
}

// Elements of a stack of experts, from the fused tensor that it is a part of.
void read_fused(const TensorFiles& files, const NamedTensor& tensor, int64_t first, int64_t count, std::byte* target) {
  ExpertLayout layout = tensor.parameter->expert_layout;
  layout.fused = tensor.name;
  const StoredRows stored = StoredRows::open_experts(files, Json::object(), {}, layout, "the checkpoint");
  const DType dtype = tensor.view.dtype;
  const int64_t cols = stored.cols();
  std::vector<std::byte> row(cols * size_of(dtype));
  for (int64_t done = 0, length = 0; done < count; done += length) {
    const int64_t col = (first + done) % cols;
    std::byte* next = target + done * size_of(dtype);
    const bool whole_rows = col == 0 && count - done >= cols;
    length = whole_rows ? (count - done) / cols * cols : std::min(cols - col, count - done);
    stored.read((first + done) / cols,
                unquantized({whole_rows ? next : row.data(), dtype, ceil_div(length, cols), cols, cols}));
    if (!whole_rows) std::memcpy(next, &row[col * size_of(dtype)], length * size_of(dtype));
  }
}

// What a stack of experts has of these elements of its fused tensor. It passes through the host a few rows at a time.
void download_fused(Device& device, const NamedTensor& part, int64_t first, int64_t count, std::byte* target) {
  const ExpertLayout& layout = part.parameter->expert_layout;
  const size_t size = size_of(part.view.dtype);
  const int64_t each = layout.parts * layout.outputs * layout.inputs;
  const int64_t end_row = ceil_div(first + count, each) * layout.outputs;
  const int64_t step = ceil_div<int64_t>(1 << 17, layout.inputs);
  std::vector<std::byte> values;
  for (int64_t row = first / each * layout.outputs; row < end_row; row += step) {
    const int64_t rows = std::min(step, end_row - row);
    const bool is_outside = (layout.fused_row(row + rows - 1) + 1) * layout.inputs <= first ||
                            layout.fused_row(row) * layout.inputs >= first + count;
    if (is_outside && !layout.transposed) continue;
    values.resize(rows * layout.inputs * size);
    device.download(values.data(), part.view.col_range(row * layout.inputs, rows * layout.inputs));
    layout.scatter(row, values, size, first, {target, count * size});
  }
}

}  // namespace

ValueSource stored_values(const TensorFiles& files) {
  return [&files](const NamedTensor& tensor, int64_t first, int64_t count, void* target) {
    if (const auto interleaving = interleaving_of(tensor)) {
      interleaving->read(*files.find(tensor.name), first, count, static_cast<float*>(target));
    } else if (tensor.role == Role::LoraColumns) {
      read_transposed(*files.find(tensor.name), first, count, static_cast<float*>(target));
    } else if (tensor.fused) {
      read_fused(files, tensor, first, count, static_cast<std::byte*>(target));
    } else {
      files.find(tensor.name)->read(first, count, target, tensor.view.dtype);
    }
  };
}

ValueSource initial_values(uint64_t seed, float deviation) {
  return [=](const NamedTensor& tensor, int64_t first, int64_t count, void* target) {
    float centre = tensor.role == Role::Norm ? 1 : 0;
    float bound = 0;
    if (const Parameter* parameter = tensor.parameter) {
      centre += parameter->initial - parameter->offset;
      bound = parameter->initial_spread;
    }
    if (std::ranges::count(std::array{Role::Matrix, Role::Embedding, Role::Experts, Role::Convolution}, tensor.role) >
        0)
      bound = std::sqrt(3.0F) * deviation;
    if (tensor.role == Role::LoraA) bound = 1 / std::sqrt(static_cast<float>(tensor.shape.back()));  // as PEFT

    const uint64_t key = random_key(seed, tensor.name);
    std::array<float, 1024> values{};
    for (int64_t done = 0; done < count; done += std::ssize(values)) {
      const auto block = static_cast<size_t>(std::min<int64_t>(std::ssize(values), count - done));
      for (size_t i = 0; i < block; ++i) values[i] = centre + bound * (2 * random_uniform(key, first + done + i) - 1);
      convert_floats(values.data(), DType::F32, static_cast<std::byte*>(target) + done * size_of(tensor.view.dtype),
                     tensor.view.dtype, block);
    }
  };
}

void check_stored(const TensorFiles& files, std::span<const NamedTensor> tensors, std::string_view origin) {
  for (const NamedTensor& tensor : tensors) {
    const StoredTensor* stored = files.find(tensor.name);
    if (stored == nullptr) {
      throw InputError("{} lacks the tensor {}; it is incomplete, or does not belong to its config", origin,
                       tensor.name);
    }
    stored->float_dtype();
    if (stored->shape != stored_shape_of(tensor)) {
      throw InputError("{}: the tensor {} has shape {}, but the model's config implies {}", origin, tensor.name,
                       shape_text(stored->shape), shape_text(stored_shape_of(tensor)));
    }
  }
}

void load_tensors(Device& device, std::span<const NamedTensor> tensors, const ValueSource& source, int threads) {
  std::vector<Transfer> transfers;
  for (const NamedTensor& tensor : tensors) {
    // As one column, so that a row is an element.
    transfers.push_back(
        {unquantized(tensor.view.reshaped(tensor.view.count(), 1)),
         [&](int64_t first, const WeightMatrix& host) { source(tensor, first, host.rows(), host.codes.data); }});
  }
  Loader(device, threads).load(transfers);
}

void save_tensors(Device& device, std::span<const NamedTensor> tensors, const std::filesystem::path& path) {
  write_safetensors(path, entries_for(device, tensors), {{"format", "pt"}});
}

std::vector<TensorToWrite> entries_for(Device& device, std::span<const NamedTensor> tensors) {
  std::vector<TensorToWrite> entries;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const NamedTensor& tensor = tensors[index];
    if (tensor.fused && tensor.parameter->expert_layout.part > 0) continue;
    const auto download = [&](int64_t first, int64_t count, void* target) {
      device.download(target, tensor.view.col_range(first, count));
    };
    TensorToWrite& entry = entries.emplace_back(tensor.name, tensor.view.dtype, stored_shape_of(tensor), download);
    if (const auto interleaving = interleaving_of(tensor)) {
      entry.produce = [interleaving, download](int64_t first, int64_t count, void* target) {
        interleaving->produce(download, first, count, static_cast<float*>(target));
      };
    } else if (tensor.fused) {
      const auto parts = tensors.subspan(index, static_cast<size_t>(tensor.parameter->expert_layout.parts));
      entry.produce = [&device, parts](int64_t first, int64_t count, void* target) {
        for (const NamedTensor& part : parts)
          download_fused(device, part, first, count, static_cast<std::byte*>(target));
      };
    } else if (tensor.role == Role::LoraColumns) {
      entry.produce = [&](int64_t first, int64_t count, void* target) {
        download_transposed(device, tensor, first, count, static_cast<float*>(target));
      };
    }
  }
  return entries;
}

}  // namespace ferrule
