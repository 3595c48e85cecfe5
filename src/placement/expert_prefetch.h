#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "nn/model.h"

namespace ferrule {

// The experts that a layer is likely to choose next, likeliest first. Layers count only those that have experts.
// It is asked while the layer before runs, and a wrong answer costs only time.
using ExpertPredictor = std::function<std::vector<int32_t>(size_t layer)>;

// Tries decoding with and without prefetch by turns, and then keeps to the faster for a while.
class PrefetchTrial {
 public:
  static constexpr int kTrialTokens = 16;
  static constexpr int kKeptTokens = 512;

  bool prefetches() const;
  // How long the last token took.
  void record(double seconds);

 private:
  int token_ = 0;
  std::array<double, 2> seconds_{};  // without, and with
};

// Predicts from a model's lookahead head: what it said at one token is used at the next.
class LookaheadPredictor {
 public:
  explicit LookaheadPredictor(const Routing& routing) : routing_(routing) {}

  void observe(Stream& stream, const Tensor& logits);
  // As an ExpertPredictor.
  std::vector<int32_t> operator()(size_t layer) const;

 private:
  const Routing& routing_;
  std::vector<float> for_this_token_;
  std::vector<float> for_next_token_;
};

}  // namespace ferrule
