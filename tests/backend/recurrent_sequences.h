#pragma once

#include "backend/twins.h"

// What the twins of the recurrent kernels share.
namespace ferrule::testing::recurrent {

using Vector = std::vector<double>;

constexpr int64_t kLongestChunk = 64;

inline double square(double x) { return x * x; }

struct Sequence {
  int64_t first;
  int64_t length;
  Vector state;   // before its first token
  Tensor target;  // absent if the state is not kept, or if several sequences share the slot
};

// Adds an outcome for each slot that several sequences share.
inline std::vector<Sequence> sequences_of(const kernel::Recurrence& call, int64_t state_size, const Reader& read,
                                          Outcomes& outcomes) {
  const Vector positions = read(call.positions).values;
  std::vector<Sequence> sequences;
  if (!call.states) {
    for (int64_t row = 0; row < call.positions.cols; ++row) {
      if (positions[row] == 0) sequences.push_back({row, 0, Vector(state_size), {}});
      ++sequences.back().length;
    }
    return sequences;
  }
  const Vector offsets = read(call.offsets).values;
  const Vector sources = read(call.sources).values;
  const Vector targets = read(call.targets).values;
  const auto slot = [&](double index) { return call.states.row_range(static_cast<int64_t>(index), 1); };
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto first = static_cast<int64_t>(offsets[i]);
    const bool shared = std::ranges::count(targets, targets[i]) > 1;
    if (shared) outcomes.push_back(anything_in(slot(targets[i])));
    sequences.push_back({first, static_cast<int64_t>(offsets[i + 1]) - first,
                         positions[first] == 0 ? Vector(state_size) : read(slot(sources[i])).values,
                         shared ? Tensor() : slot(targets[i])});
  }
  return sequences;
}

// The relative error of a head's decays. They may be products over the whole sequence, or exponentials of differences
// of a chunk's running sums.
inline double decay_error(const Vector& log_decays) {
  const int64_t length = std::ssize(log_decays);
  double steepest = 0;
  for (int64_t t = 0; t < length; ++t) {
    double sum = 0;
    for (int64_t s = t; s < std::min(length, t + kLongestChunk); ++s) sum -= log_decays[s];
    steepest = std::max(steepest, sum);
  }
  return exp_error(2 * steepest) + 4 * roundoff(DType::F32) * static_cast<double>(length);
}

}  // namespace ferrule::testing::recurrent
