#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "core/arena.h"
#include "models/parameters.h"
#include "weights/safetensors.h"

namespace ferrule {

// Host memory that loading and saving hold at most, beside the tensors themselves.
size_t staging_bytes(const DeviceInfo& device, int threads);

// Rows of a matrix on a device, and what reads them into host memory. Several threads call `read`.
struct Transfer {
  WeightMatrix target;
  RowReader read;
};

// Threads fill disjoint ranges of memory that is already there; only the caller talks to the device.
class Loader {
 public:
  Loader(Device& device, int threads) : device_(device), threads_(threads) {}

  enum class OnStop : uint8_t { Throw, Finish };
  void load(std::span<const Transfer> transfers, OnStop on_stop = OnStop::Throw);

 private:
  Device& device_;
  int threads_;
  std::vector<std::byte> staging_;
};

WeightMatrix take_matrix(Arena& arena, const WeightFormat& format, int64_t rows, int64_t cols);
// Copies each plane between host memory and the device.
void upload_matrix(Device& device, const WeightMatrix& target, const WeightMatrix& source);

// Writes elements [first, first + count) of a tensor to host memory, in its view's type. Several threads call it.
using ValueSource = std::function<void(const NamedTensor& tensor, int64_t first, int64_t count, void* target)>;

// The tensors must have passed check_stored().
ValueSource stored_values(const TensorFiles& files);
// Initial values, from the seed, the tensor's name and the index alone. Matrices get this standard deviation.
ValueSource initial_values(uint64_t seed, float deviation, float bias = 0);

// Throws InputError for the first tensor that is missing, has another shape or is no float.
void check_stored(const TensorFiles& files, std::span<const NamedTensor> tensors, std::string_view origin);

void load_tensors(Device& device, std::span<const NamedTensor> tensors, const ValueSource& source, int threads);
void save_tensors(Device& device, std::span<const NamedTensor> tensors, const std::filesystem::path& path);

}  // namespace ferrule
