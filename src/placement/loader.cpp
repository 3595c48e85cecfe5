#include "placement/loader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <vector>

#include "core/error.h"
#include "core/parallel.h"
#include "core/quantize.h"
#include "weights/expert_adapter.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

constexpr size_t kPieceBytes = size_t{1} << 20;
constexpr size_t kStagedPieces = 64;
// Without staging, a wave only bounds the wait for a stop signal.
constexpr size_t kDirectPieces = 256;
constexpr size_t kLongestRun = 16;

struct Piece {
  const RowReader* read;
  int64_t first_row;
  WeightMatrix target;
};

std::vector<Piece> cut_into_pieces(std::span<const Transfer> transfers) {
  std::vector<Piece> pieces;
  for (const auto& [target, read] : transfers) {
    const auto step = static_cast<int64_t>(std::max<size_t>(1, kPieceBytes / row_bytes(target.format, target.cols)));
    for (int64_t first = 0; first < target.rows(); first += step) {
      pieces.push_back({&read, first, target.row_range(first, std::min(step, target.rows() - first))});
    }
  }
  return pieces;
}

std::vector<WeightMatrix> lay_out_staging(std::span<const Piece> wave, std::vector<std::byte>& staging) {
  Arena arena("staging area");
  std::vector<WeightMatrix> matrices;
  const auto lay_out_all = [&] {
    matrices.clear();
    for (const Piece& piece : wave)
      matrices.push_back(take_matrix(arena, piece.target.format, piece.target.rows(), piece.target.cols));
  };
  lay_out_all();
  if (staging.size() < arena.peak()) {
    std::vector<std::byte>().swap(staging);  // first, so that the old and the new are never held together
    staging.resize(arena.peak());
  }
  arena.assign(staging);
  lay_out_all();
  return matrices;
}

// Files hold the B of experts' adapters as PEFT does, and likewise its moments. All of these are float32.
std::optional<InterleavedB> interleaving_of(const NamedTensor& tensor) {
  if (tensor.role != Role::LoraB || tensor.shape.size() != 4) return std::nullopt;
  return InterleavedB{tensor.shape[0], tensor.shape[1], tensor.shape[2], tensor.shape[3]};
}

std::vector<int64_t> stored_shape_of(const NamedTensor& tensor) {
  const auto interleaving = interleaving_of(tensor);
  return interleaving ? interleaving->stored_shape() : tensor.shape;
}

}  // namespace

size_t staging_bytes(const DeviceInfo& device, int threads) {
  constexpr size_t kWriterBytes = size_t{8} << 20;
  constexpr size_t kConversionBytes = size_t{640} << 10;  // a thread's
  return kWriterBytes + threads * kConversionBytes + (device.host_memory ? 0 : kStagedPieces * kPieceBytes);
}

void Loader::load(std::span<const Transfer> transfers, OnStop on_stop) {
  const std::vector<Piece> pieces = cut_into_pieces(transfers);
  const bool direct = device_.info().host_memory;
  const size_t wave_size = direct ? kDirectPieces : kStagedPieces;
  if (direct) device_.synchronize();
  for (size_t first = 0; first < pieces.size(); first += wave_size) {
    if (on_stop == OnStop::Throw && os::stop_requested())
      throw Interrupted("stopped while loading; nothing was changed");
    const auto wave = std::span(pieces).subspan(first, std::min(wave_size, pieces.size() - first));
    const std::vector<WeightMatrix> staged = direct ? std::vector<WeightMatrix>() : lay_out_staging(wave, staging_);
    // The system reads ahead only for a thread that reads on in order.
    const size_t run = std::clamp<size_t>(wave.size() / (2 * threads_), 1, kLongestRun);
    parallel_tasks(ceil_div(wave.size(), run), threads_, [&](size_t task) {
      for (size_t i = task * run; i < std::min(wave.size(), (task + 1) * run); ++i)
        (*wave[i].read)(wave[i].first_row, direct ? wave[i].target : staged[i]);
    });
    for (size_t i = 0; i < staged.size(); ++i) upload_matrix(device_, wave[i].target, staged[i]);
  }
}

WeightMatrix take_matrix(Arena& arena, const WeightFormat& format, int64_t rows, int64_t cols) {
  return lay_out(format, rows, cols,
                 [&](DType dtype, int64_t height, int64_t width) { return arena.take(dtype, height, width); });
}

void upload_matrix(Device& device, const WeightMatrix& target, const WeightMatrix& source) {
  for (const auto plane : {&WeightMatrix::codes, &WeightMatrix::scales, &WeightMatrix::biases}) {
    if (target.*plane) device.upload(target.*plane, (source.*plane).data);
  }
}

ValueSource stored_values(const TensorFiles& files) {
  return [&files](const NamedTensor& tensor, int64_t first, int64_t count, void* target) {
    if (const auto interleaving = interleaving_of(tensor)) {
      interleaving->read(*files.find(tensor.name), first, count, static_cast<float*>(target));
    } else {
      files.find(tensor.name)->read(first, count, target, tensor.view.dtype);
    }
  };
}

ValueSource initial_values(uint64_t seed, float deviation, float bias) {
  return [=](const NamedTensor& tensor, int64_t first, int64_t count, void* target) {
    const float centre = tensor.role == Role::Norm ? 1 : bias;
    float bound = 0;
    if (tensor.role == Role::Matrix || tensor.role == Role::Embedding || tensor.role == Role::Experts)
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
  std::vector<TensorToWrite> entries;
  for (const NamedTensor& tensor : tensors) {
    const auto download = [&](int64_t first, int64_t count, void* target) {
      device.download(target, tensor.view.col_range(first, count));
    };
    TensorToWrite& entry = entries.emplace_back(tensor.name, tensor.view.dtype, stored_shape_of(tensor), download);
    if (const auto interleaving = interleaving_of(tensor)) {
      entry.produce = [interleaving, download](int64_t first, int64_t count, void* target) {
        interleaving->produce(download, first, count, static_cast<float*>(target));
      };
    }
  }
  write_safetensors(path, entries, {{"format", "pt"}});
}

}  // namespace ferrule
