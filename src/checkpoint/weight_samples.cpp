#include "checkpoint/weight_samples.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/rounding.h"

namespace ferrule {
namespace {

constexpr size_t kRun = 16;  // the smallest group of any quantization
// bfloat16 shows an error of 0.001, and 8 bits one of 0.005 or more.
constexpr double kLeastQuantizedError = 0.003;
constexpr double kEightBitError = 0.006;
// The estimate is rough, and half the truth for grids of floats. Unrelated weights differ by 1.4.
constexpr double kErrorMargin = 4;
constexpr double kLargestTolerance = 0.8;

bool is_cast(float from, float to) {
  return from == to || rounded_to(DType::BF16, from) == to || rounded_to(DType::F16, from) == to;
}

// Rounding twice, as from float32 through float16 to bfloat16, moves one value in 16.
bool agree_but_for_type(std::span<const float> a, std::span<const float> b) {
  size_t moved = 0;
  for (size_t i = 0; i < a.size(); ++i) moved += is_cast(a[i], b[i]) || is_cast(b[i], a[i]) ? 0 : 1;
  return moved <= a.size() / 4;
}

double relative_distance(std::span<const float> a, std::span<const float> b) {
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    difference += std::pow(double{a[i]} - b[i], 2);
    size += (std::pow(a[i], 2) + std::pow(b[i], 2)) / 2;
  }
  return size > 0 ? std::sqrt(difference / size) : 0;
}

// Zero unless the model is quantized, or once was.
double quantization_error(const WeightSamples& samples) {
  double sum = 0;
  for (const auto& [name, values] : samples.matrices) sum += rounding_error(values);
  const double mean = sum / static_cast<double>(std::max<size_t>(1, samples.matrices.size()));
  return samples.quantized || mean >= kLeastQuantizedError ? std::max(mean, kEightBitError) : 0;
}

}  // namespace

double rounding_error(std::span<const float> runs) {
  size_t equal = 0;
  size_t pairs = 0;
  for (; runs.size() >= kRun; runs = runs.subspan(kRun)) {
    constexpr size_t kPairs = kRun * (kRun - 1) / 2;
    size_t own = 0;
    for (size_t i = 1; i < kRun; ++i) own += std::ranges::count(runs.first(i), runs[i]);
    if (own == kPairs) continue;  // a dead row says nothing about the grid
    equal += own;
    pairs += kPairs;
  }
  return static_cast<double>(equal) / static_cast<double>(std::max<size_t>(1, pairs));
}

std::optional<WeightDifference> find_difference(const WeightSamples& a, const WeightSamples& b) {
  const double error_of_a = quantization_error(a);
  const double error_of_b = quantization_error(b);
  std::optional<WeightDifference> largest;
  for (const auto kind : {&WeightSamples::norms, &WeightSamples::matrices}) {
    for (const auto& [name, left] : a.*kind) {
      const auto other = (b.*kind).find(name);
      if (other == (b.*kind).end()) continue;
      const std::vector<float>& right = other->second;
      if (left.size() != right.size()) return WeightDifference{name, 1};
      if (agree_but_for_type(left, right)) continue;
      // A checkpoint may mix formats, so a matrix can be coarser than the mean. Norms are never quantized.
      const auto error = [&](double mean, std::span<const float> values) {
        return kind == &WeightSamples::matrices && mean > 0 ? std::max(mean, rounding_error(values)) : 0;
      };
      const double tolerance = kErrorMargin * std::hypot(error(error_of_a, left), error(error_of_b, right));
      const double distance = relative_distance(left, right);
      if (distance > std::min(tolerance, kLargestTolerance) && (!largest || distance > largest->share))
        largest = {name, distance};
    }
  }
  return largest;
}

}  // namespace ferrule
