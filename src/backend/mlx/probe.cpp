#include "backend/mlx/probe.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/arena.h"
#include "core/error.h"

namespace ferrule::mlx {
namespace {

constexpr size_t kArenaBytes = size_t{64} << 10;

// One recurrent step from one slot to another. Gives its output, which a store brings to memory, and the new state.
std::vector<float> step_on(Device& device, DType type) {
  constexpr int64_t kHeads = 2;
  constexpr int64_t kSize = 8;
  const DeviceMemory memory = device.allocate(kArenaBytes);
  Arena arena("probe");
  arena.assign({memory.get(), kArenaBytes});
  uint64_t draws = 0;
  const auto random = [&](DType dtype, int64_t rows, int64_t cols) {
    std::vector<float> values(rows * cols);
    for (float& value : values) value = 2 * random_uniform(1, draws++) - 1;
    const Tensor tensor = arena.take(dtype, rows, cols);
    convert_floats(values.data(), DType::F32, tensor.data, dtype, values.size());
    return tensor;
  };
  const auto integers = [&](std::initializer_list<int32_t> values) {
    const Tensor tensor = arena.take(DType::I32, 1, std::ssize(values));
    std::ranges::copy(values, tensor.as<int32_t>());
    return tensor;
  };
  const kernel::GatedDelta call{
      {integers({5}), random(DType::F32, 2, kHeads * kSize * kSize), integers({0, 1}), integers({0}), integers({1}), 1},
      random(type, 1, kSize),
      random(type, 1, kSize),
      random(type, 1, kHeads * kSize),
      random(type, 1, kHeads),
      random(type, 1, kHeads),
      random(DType::F32, 1, kHeads),
      random(DType::F32, 1, kHeads),
      kSize,
      random(type, 1, kHeads * kSize)};
  const Kernel step = call;
  const size_t scratch_bytes = device.scratch_bytes(step);
  const DeviceMemory scratch = device.allocate(scratch_bytes);
  device.run({&step, 1}, {scratch.get(), scratch_bytes});
  device.synchronize();

  std::vector<float> results(call.out.cols);
  convert_floats(call.out.data, type, results.data(), DType::F32, results.size());
  const Tensor& states = call.sequences.states;
  results.insert(results.end(), states.as<float>(), states.as<float>(states.rows));
  return results;
}

}  // namespace

std::string probe_own_kernels(Device& device, Device& cpu) {
  try {
    for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
      // The values are below 2, so this allows for one rounding to 16 bits.
      const auto agree = [&](float a, float b) { return std::abs(a - b) <= (type == DType::F32 ? 1e-4F : 0x1p-6F); };
      if (!std::ranges::equal(step_on(device, type), step_on(cpu, type), agree))
        return format_text("they disagree with the CPU in {}", name_of(type));
    }
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace ferrule::mlx
