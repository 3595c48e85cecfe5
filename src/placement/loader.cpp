#include "placement/loader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/error.h"
#include "core/parallel.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

constexpr int64_t kPieceElements = int64_t{1} << 19;
constexpr size_t kPieceBytes = kPieceElements * sizeof(float);
constexpr size_t kPiecesPerWave = 32;

struct Piece {
  const NamedTensor* tensor;
  int64_t first;
  Tensor view;
};

std::vector<Piece> cut_into_pieces(std::span<const NamedTensor> tensors) {
  std::vector<Piece> pieces;
  for (const NamedTensor& tensor : tensors) {
    for (int64_t first = 0; first < tensor.view.cols; first += kPieceElements) {
      pieces.push_back(
          {&tensor, first, tensor.view.col_range(first, std::min(kPieceElements, tensor.view.cols - first))});
    }
  }
  return pieces;
}

}  // namespace

size_t staging_bytes(const DeviceInfo& device) {
  constexpr size_t kWriterBytes = size_t{8} << 20;
  return device.host_memory ? kWriterBytes : kPiecesPerWave * kPieceBytes;
}

void place_frozen(Parameters& parameters, Workspace& workspace, DType dtype) {
  for (Parameter& parameter : parameters) {
    if (parameter.trained) continue;
    const DType type = parameter.role == Role::Constant ? DType::F32 : dtype;
    parameter.weight = {workspace[Region::Weights].take(type, parameter.rows(), parameter.cols())};
    parameter.master = {};
  }
}

ValueSource stored_values(const TensorFiles& files) {
  return [&files](const NamedTensor& tensor, int64_t first, int64_t count, void* target) {
    files.find(tensor.name)->read(first, count, target, tensor.view.dtype);
  };
}

ValueSource initial_values(uint64_t seed, float deviation) {
  return [=](const NamedTensor& tensor, int64_t first, int64_t count, void* target) {
    const float centre = tensor.role == Role::Norm ? 1 : 0;
    float bound = 0;
    if (tensor.role == Role::Matrix || tensor.role == Role::Embedding) bound = std::sqrt(3.0F) * deviation;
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
    if (stored->shape != tensor.shape) {
      throw InputError("{}: the tensor {} has shape {}, but the model's config implies {}", origin, tensor.name,
                       shape_text(stored->shape), shape_text(tensor.shape));
    }
  }
}

void load_tensors(Device& device, std::span<const NamedTensor> tensors, const ValueSource& source, int threads) {
  const std::vector<Piece> pieces = cut_into_pieces(tensors);
  const bool direct = device.info().host_memory;
  std::vector<std::byte> staging(direct ? 0 : std::min(pieces.size(), kPiecesPerWave) * kPieceBytes);
  device.synchronize();
  for (size_t first = 0; first < pieces.size(); first += kPiecesPerWave) {
    if (os::stop_requested()) throw Interrupted("stopped while loading; nothing was changed");
    const auto wave = std::span(pieces).subspan(first, std::min(kPiecesPerWave, pieces.size() - first));
    const auto host_address = [&](size_t i) { return direct ? wave[i].view.data : &staging[i * kPieceBytes]; };
    parallel_tasks(wave.size(), threads,
                   [&](size_t i) { source(*wave[i].tensor, wave[i].first, wave[i].view.cols, host_address(i)); });
    for (size_t i = 0; !direct && i < wave.size(); ++i) device.upload(wave[i].view, host_address(i));
  }
}

void save_tensors(Device& device, std::span<const NamedTensor> tensors, const std::filesystem::path& path) {
  std::vector<TensorToWrite> entries;
  for (const NamedTensor& tensor : tensors) {
    entries.push_back({tensor.name, tensor.view.dtype, tensor.shape, [&](int64_t first, int64_t count, void* target) {
                         device.download(target, tensor.view.col_range(first, count));
                       }});
  }
  write_safetensors(path, entries, {{"format", "pt"}});
}

}  // namespace ferrule
