#pragma once

#include <algorithm>
#include <limits>

#include "backend/cpu/team.h"

// What the attention kernels do between their matrix products.
namespace ferrule::cpu {

// The key positions that queries at these positions see.
inline Range visible_keys(Range queries, int64_t window) {
  return {window == 0 ? 0 : std::max<int64_t>(0, queries.first + 1 - window), queries.end};
}

// Scores of consecutive queries (rows) with consecutive keys (columns), before scaling.
struct ScoreTile {
  Tensor scores;  // float32, with room for padded(cols) in each row
  int64_t first_query;
  int64_t first_key;
  int64_t window;
  float scale;
};

// A softmax over the keys so far.
struct RunningSoftmax {
  float largest = std::numeric_limits<float>::lowest();
  float divisor = 0;
};

// A head's softmax before its first key: empty, or with its attention sink as the only score.
inline RunningSoftmax initial_softmax(const Tensor& sinks, int64_t head) {
  return sinks ? RunningSoftmax{sinks.as<float>()[head], 1} : RunningSoftmax();
}

// Takes a tile into each row's softmax. Writes exp(score - largest) to `weights` (float32 or bfloat16), with zeros for
// unseen keys and up to the end of the last vector, and rescales the earlier weighted sums (float32, padded) to the new
// largest.
void advance_softmax(const ScoreTile& tile, RunningSoftmax* softmax, const Tensor& weights, const Tensor& sums);

struct SoftmaxGradient {
  Tensor dweights;  // like the scores: dout v'
  Tensor out;
  Tensor dout;
  const float* log_sum_exp;
  Tensor weights;  // out, as is dscores: whole vectors, with zeros for unseen keys and past the tile
  Tensor dscores;
};
void softmax_backward(const ScoreTile& tile, const SoftmaxGradient& gradient);

// The gradient of one head's sink, summed over the rows of that head's `out` and `dout`.
float sink_gradient(float sink, const Tensor& out, const Tensor& dout, const float* log_sum_exp);

}  // namespace ferrule::cpu
