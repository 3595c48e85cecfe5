#pragma once

#include "ops/batch.h"
#include "ops/context.h"

// Mamba-2, a state space model: a short causal convolution, the selective scan, and a gated norm.
// backend/kernels/recurrent.h has the formulas.
namespace ferrule::ops {

struct MambaShape {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t groups = 0;  // of heads that share B and C, and a norm
  int64_t state_dim = 0;
  int64_t taps = 0;  // of the convolution

  int64_t width() const { return heads * head_dim; }
  // Of [x | B | C], which pass through the convolution.
  int64_t channels() const { return width() + 2 * groups * state_dim; }
  // Of [z | x | B | C | dt].
  int64_t projected() const { return width() + channels() + heads; }
  int64_t conv_state_size() const { return (taps - 1) * channels(); }
  int64_t scan_state_size() const { return state_dim * width(); }
};

struct MambaWeights {
  Weight conv;
  Weight conv_bias;  // optional
  Weight a_log;      // float32, as are dt_bias and skip
  Weight dt_bias;
  Weight skip;
  Weight norm;
  float eps = 0;
};

// Indices among the model's states.
struct MambaStates {
  size_t conv = 0;
  size_t scan = 0;
};

// From the projection [z | x | B | C | dt] to the input of the output projection.
Var mamba(Context& context, const Var& projected, const MambaShape& shape, const MambaWeights& weights,
          const Batch& batch, MambaStates states);

}  // namespace ferrule::ops
