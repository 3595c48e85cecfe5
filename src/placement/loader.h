#pragma once

#include <span>
#include <vector>

#include "checkpoint/safetensors.h"
#include "core/arena.h"
#include "nn/parameters.h"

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

}  // namespace ferrule
