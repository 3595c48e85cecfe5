#include "check/trial.h"

#include <algorithm>
#include <cmath>

#include "backend/outputs.h"
#include "core/error.h"
#include "core/progress.h"
#include "core/quantize.h"

namespace ferrule::check {
namespace {

// Larger tensors, which are only timed, repeat their first values.
constexpr int64_t kMostDraws = 300'007;

// Float32 is held to the rule for whole models. The 16-bit types get eight times their rounding, since a device may
// round between the steps of a kernel.
double tolerance_of(DType dtype) { return dtype == DType::F32 ? 1e-4 : dtype == DType::F16 ? 0x1p-8 : 0x1p-5; }

std::vector<std::byte> stored_as(DType dtype, std::span<const float> values) {
  std::vector<std::byte> stored(values.size() * size_of(dtype));
  convert_floats(values.data(), DType::F32, stored.data(), dtype, values.size());
  return stored;
}

}  // namespace

std::vector<float> Trial::draw(int64_t count, float bound) {
  std::vector<float> values(count);
  for (float& value : values) value = bound * (2 * random_uniform(0, draws_++) - 1);
  return values;
}

Tensor Trial::zeros(DType dtype, int64_t rows, int64_t cols) {
  Tensor tensor{nullptr, dtype, rows, cols, cols};
  tensor.data = memory_.emplace_back(device_.allocate(tensor.bytes())).get();
  allocated_bytes_ += tensor.bytes();
  return tensor;
}

Tensor Trial::tiled(DType dtype, int64_t rows, int64_t cols, std::span<const std::byte> piece) {
  const Tensor tensor = zeros(dtype, rows, cols);
  const Tensor flat = tensor.reshaped(1, tensor.count());
  const auto step = static_cast<int64_t>(piece.size() / size_of(dtype));
  for (int64_t first = 0; first < flat.cols; first += step)
    device_.upload(flat.col_range(first, std::min(step, flat.cols - first)), piece.data());
  return tensor;
}

Tensor Trial::bytes(DType dtype, int64_t rows, std::span<const std::byte> values) {
  return tiled(dtype, rows, static_cast<int64_t>(values.size() / size_of(dtype)) / rows, values);
}

Tensor Trial::floats(DType dtype, int64_t rows, std::span<const float> values) {
  return bytes(dtype, rows, stored_as(dtype, values));
}

Tensor Trial::random(DType dtype, int64_t rows, int64_t cols, float bound) {
  return tiled(dtype, rows, cols, stored_as(dtype, draw(std::min(rows * cols, kMostDraws), bound)));
}

WeightMatrix Trial::weights(const WeightFormat& format, int64_t rows, int64_t cols) {
  const float bound = 2 / std::sqrt(static_cast<float>(cols));
  if (!format.quantized()) return unquantized(random(format.dtype, rows, cols, bound));
  const int64_t drawn_rows = std::min(rows, ceil_div(kMostDraws, cols));
  std::vector<std::vector<std::byte>> planes;
  const WeightMatrix drawn = lay_out(format, drawn_rows, cols, [&](DType dtype, int64_t height, int64_t length) {
    return Tensor{planes.emplace_back(height * length * size_of(dtype)).data(), dtype, height, length, length};
  });
  encode_rows(draw(drawn_rows * cols, bound).data(), drawn);
  size_t plane = 0;
  return lay_out(format, rows, cols, [&](DType dtype, int64_t height, int64_t length) {
    return tiled(dtype, height, length, planes[plane++]);
  });
}

Tensor Trial::ints(const std::vector<int32_t>& values, int64_t rows) {
  return bytes(DType::I32, rows, std::as_bytes(std::span(values)));
}

Tensor Trial::indices(int64_t count, int64_t limit, int64_t step, int64_t first) {
  std::vector<int32_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>((first + i * step) % limit);
  return ints(values);
}

Tensor Trial::positions(const std::vector<int32_t>& sequences, int32_t first) {
  std::vector<int32_t> values;
  for (const int32_t length : sequences) {
    for (int32_t place = 0; place < length; ++place) values.push_back(first + place);
  }
  return ints(values);
}

Tensor Trial::offsets(const std::vector<int32_t>& sequences) {
  std::vector<int32_t> values = {0};
  for (const int32_t length : sequences) values.push_back(values.back() + length);
  return ints(values);
}

std::vector<float> Trial::read(const Tensor& tensor) {
  std::vector<float> values(tensor.count());
  std::vector<int32_t> stored(values.size());
  device_.download(stored.data(), tensor);
  if (tensor.dtype == DType::I32) {
    std::ranges::transform(stored, values.begin(), [](int32_t value) { return static_cast<float>(value); });
  } else {
    convert_floats(stored.data(), tensor.dtype, values.data(), DType::F32, values.size());
  }
  return values;
}

void Trial::run(const Kernel& call) { run({call}, outputs_of(call)); }

void Trial::run(const std::vector<Kernel>& calls, const std::vector<Tensor>& outputs, double least_tolerance) {
  size_t scratch_bytes = 1;
  for (const Kernel& call : calls) {
    scratch_bytes = std::max(scratch_bytes, device_.scratch_bytes(call));
    if (std::string reason = device_.slow_path(call); !reason.empty()) slow_paths_.insert(std::move(reason));
  }
  const DeviceMemory scratch = device_.allocate(scratch_bytes);
  device_.run(calls, {scratch.get(), scratch_bytes});
  device_.synchronize();
  note_progress();
  ++runs_;
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Tensor& output = outputs[index];
    if (!output) continue;
    const double tolerance = output.dtype == DType::I32 ? 0 : std::max(tolerance_of(type), least_tolerance);
    observed_.push_back({format_text("output {} of call {}", index + 1, runs_), read(output), tolerance});
  }
}

double deviation(std::span<const float> expected, std::span<const float> actual) {
  constexpr size_t kStretch = 64;
  double mean_square = 0;
  for (const double value : expected) mean_square += value * value / static_cast<double>(expected.size());
  double worst = 0;
  for (size_t first = 0; first < expected.size(); first += kStretch) {
    // The last stretch overlaps the one before, so that it is no shorter.
    const size_t end = std::min(expected.size(), first + kStretch);
    const size_t count = std::min(end, kStretch);
    double error = 0;
    double size = 0;
    for (size_t i = end - count; i < end; ++i) {
      error += std::pow(double{actual[i]} - expected[i], 2);
      size += std::pow(double{expected[i]}, 2);
    }
    if (!std::isfinite(error)) return INFINITY;
    if (error > 0) worst = std::max(worst, std::sqrt(error / std::max(size, mean_square * static_cast<double>(count))));
  }
  return worst;
}

}  // namespace ferrule::check
