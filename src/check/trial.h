#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "backend/device.h"

namespace ferrule::check {

// An output of a call, as the host read it.
struct Observed {
  std::string place;  // such as "output 2 of call 5"
  std::vector<float> values;
  double tolerance = 0;  // see deviation(); 0 for integers
};

// Tensors and calls on one device. The same code gives two trials the same inputs, so their outputs can be compared.
class Trial {
 public:
  Trial(Device& device, DType float_type, bool is_large) : type(float_type), large(is_large), device_(device) {}

  const DType type;  // of weights and activations
  const bool large;  // whether to take the sizes of the long form

  // Three packed sequences, one of them a single token. They cross the kernels' blocks and chunks.
  std::vector<int32_t> lengths() const { return large ? std::vector{200, 1, 133} : std::vector{67, 1, 9}; }
  int64_t tokens() const { return large ? 334 : 77; }
  int64_t width() const { return large ? 512 : 128; }

  // Uniform between -bound and bound. Outputs start so too, which shows one that is not written, or not added to.
  Tensor random(DType dtype, int64_t rows, int64_t cols, float bound = 1);
  Tensor random(int64_t rows, int64_t cols, float bound = 1) { return random(type, rows, cols, bound); }
  Tensor random_f32(int64_t rows, int64_t cols, float bound = 1) { return random(DType::F32, rows, cols, bound); }
  Tensor like(const Tensor& other) { return random(other.dtype, other.rows, other.cols); }
  // A view with a stride, as a slice of a joined projection is. Only for inputs.
  Tensor sliced(int64_t rows, int64_t cols) { return random(rows, cols + 16).col_range(8, cols); }
  WeightMatrix weights(const WeightFormat& format, int64_t rows, int64_t cols);
  Tensor zeros(DType dtype, int64_t rows, int64_t cols);
  Tensor floats(DType dtype, int64_t rows, std::span<const float> values);
  Tensor bytes(DType dtype, int64_t rows, std::span<const std::byte> values);
  Tensor ints(const std::vector<int32_t>& values, int64_t rows = 1);
  // int32 [1, count]: first, first + step and so on, modulo `limit`.
  Tensor indices(int64_t count, int64_t limit, int64_t step, int64_t first = 0);
  // Of each token of sequences of those lengths, which all start at `first`.
  Tensor positions(const std::vector<int32_t>& sequences, int32_t first = 0);
  Tensor positions() { return positions(lengths()); }
  // Of each sequence's first row, and then of the end.
  Tensor offsets(const std::vector<int32_t>& sequences);

  // Runs the call, and observes all that it writes.
  void run(const Kernel& call);
  // Runs them as one list, and observes only those contiguous tensors.
  void run(const std::vector<Kernel>& calls, const std::vector<Tensor>& outputs, double least_tolerance = 0);

  size_t allocated_bytes() const { return allocated_bytes_; }
  const std::vector<Observed>& observed() const { return observed_; }
  const std::set<std::string>& slow_paths() const { return slow_paths_; }

 private:
  std::vector<float> draw(int64_t count, float bound);
  // `piece` is repeated until the tensor is full.
  Tensor tiled(DType dtype, int64_t rows, int64_t cols, std::span<const std::byte> piece);
  std::vector<float> read(const Tensor& tensor);

  Device& device_;
  std::vector<DeviceMemory> memory_;
  size_t allocated_bytes_ = 0;
  uint64_t draws_ = 0;
  int runs_ = 0;
  std::vector<Observed> observed_;
  std::set<std::string> slow_paths_;
};

// The largest relative L2 error of any 64 neighbouring values; infinite if one is not finite. Where the expected values
// are small, it is relative to their size over the whole output.
double deviation(std::span<const float> expected, std::span<const float> actual);

}  // namespace ferrule::check
