#pragma once

#include "ops/batch.h"
#include "ops/context.h"

// Gated DeltaNet, a linear attention whose state has a fixed size: a short causal convolution, the gated delta rule,
// and a gated norm. backend/kernels/recurrent.h has the formulas.
namespace ferrule::ops {

struct DeltaNetShape {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = 0;  // of the convolution

  int64_t key_width() const { return key_heads * key_dim; }
  int64_t value_width() const { return value_heads * value_dim; }
  // Of [q | k | v], which pass through the convolution.
  int64_t channels() const { return 2 * key_width() + value_width(); }
  int64_t conv_state_size() const { return (taps - 1) * channels(); }
  int64_t delta_state_size() const { return key_dim * value_width(); }
};

struct DeltaNetWeights {
  Weight conv;
  Weight a_log;  // float32, as is dt_bias
  Weight dt_bias;
  Weight norm;
  float eps = 0;
};

// Indices among the model's states.
struct DeltaNetStates {
  size_t conv = 0;
  size_t delta = 0;
};

// From the projections [q | k | v | z] and [b | a] to the input of the output projection.
Var gated_delta_net(Context& context, const Var& qkvz, const Var& ba, const DeltaNetShape& shape,
                    const DeltaNetWeights& weights, const Batch& batch, DeltaNetStates states);

}  // namespace ferrule::ops
