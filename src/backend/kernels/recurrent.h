#pragma once

#include "core/tensor.h"

// Token mixers that keep a state of fixed size for each sequence, where attention keeps a row for each token.
namespace ferrule::kernel {

// Which rows belong to which sequence, and where its state is. A sequence's state is all zeros before position 0.
//
// Without `states` the rows are whole sequences packed end to end: token t's sequence starts at row t - positions[t],
// so one captured graph serves any mix of lengths. With it, sequence s owns rows offsets[s] up to offsets[s + 1], at
// least one, at consecutive positions. It goes on from row sources[s] of `states`, which may hold anything if it starts
// at position 0, and leaves its new state in row targets[s]. A target is the sequence's own source, or no source of
// this call. Only sequences that start at position 0 and whose results nothing reads may share a target.
struct Recurrence {
  Tensor positions;  // int32 [1, tokens]
  Tensor states;     // float32 [slots, the kernel's state size], with a stride that is a multiple of 4
  Tensor offsets;    // int32 [1, sequences + 1]
  Tensor sources;    // int32 [1, sequences], as are the targets
  Tensor targets;
  int64_t max_queries = 0;  // no sequence has more rows; 1 when decoding
  bool operator==(const Recurrence&) const = default;
};

constexpr int64_t kMaxConvTaps = 8;

// Depthwise causal convolution: y[t][c] = silu(bias[c] + sum over i of weight[c * taps + i] * x[t - (taps - 1) +
// i][c]), where x is 0 before the sequence starts. The state has the last taps - 1 rows of x, oldest first: [taps - 1,
// x.cols].
struct CausalConv {
  Recurrence sequences;
  Tensor x;
  Tensor weight;  // [1, x.cols * taps], for 2 to kMaxConvTaps taps
  Tensor y;
  Tensor bias;       // optional, [1, x.cols]
  bool silu = true;  // else there is no activation
  bool operator==(const CausalConv&) const = default;

  constexpr int64_t taps() const { return weight.cols / x.cols; }
};

// For whole sequences. It does not read forward.y.
struct CausalConvBackward {
  CausalConv forward;
  Tensor dy;
  Tensor dx;       // out
  Tensor dweight;  // optional, float32, added to
  Tensor dbias;    // likewise; only with dweight
  bool operator==(const CausalConvBackward&) const = default;
};

constexpr int64_t kMaxDeltaHeadDim = 256;
constexpr float kDeltaNormEps = 1e-6F;

// The gated delta rule of Gated DeltaNet. Value head h reads query and key head h / (value heads / key heads), and has
// a state S [key_dim, value_dim]; a sequence's state is those of its heads, one after the other. For each token:
//
//   q, k <- u / sqrt(sum(u^2) + kDeltaNormEps) for each head u, and q <- q / sqrt(key_dim)
//   S <- exp(-exp(a_log) * softplus(a + dt_bias)) * S
//   S <- S + k (sigmoid(b) * (v - S' k))'
//   out = S' q
//
// For 16-bit types a chunked form may round the operands of its products to that type. S itself stays float32.
struct GatedDelta {
  Recurrence sequences;
  Tensor q;  // [tokens, key heads * key_dim], as is k
  Tensor k;
  Tensor v;  // [tokens, value heads * value_dim]
  Tensor b;  // [tokens, value heads], as is a
  Tensor a;
  Tensor a_log;  // float32 [1, value heads], as is dt_bias
  Tensor dt_bias;
  int64_t key_dim = 0;  // at most kMaxDeltaHeadDim, as is value_dim
  Tensor out;           // like v
  bool operator==(const GatedDelta&) const = default;

  constexpr int64_t key_heads() const { return q.cols / key_dim; }
  constexpr int64_t value_heads() const { return b.cols; }
  constexpr int64_t value_dim() const { return v.cols / b.cols; }
};

// For whole sequences. It computes the states again, in scratch memory.
struct GatedDeltaBackward {
  GatedDelta forward;
  Tensor dout;
  Tensor dq;  // out, as are dk, dv, db and da
  Tensor dk;
  Tensor dv;
  Tensor db;
  Tensor da;
  Tensor da_log;  // both or neither; float32, added to
  Tensor ddt_bias;
  bool operator==(const GatedDeltaBackward&) const = default;
};

constexpr int64_t kMaxScanHeadDim = 256;
constexpr int64_t kMaxScanStateDim = 256;

// The selective scan of Mamba-2. Head h reads group h / (heads / groups) of b and c, and has a state S
// [state_dim, head_dim]; a sequence's state is those of its heads, one after the other. For each token:
//
//   step = softplus(dt + dt_bias)
//   S <- exp(-exp(a_log) * step) * S + step * b x'
//   out = S' c + skip * x
//
// For 16-bit types a chunked form may round the operands of its products to that type. S itself stays float32.
struct SelectiveScan {
  Recurrence sequences;
  Tensor x;  // [tokens, heads * head_dim]
  Tensor b;  // [tokens, groups * state_dim], as is c
  Tensor c;
  Tensor dt;     // [tokens, heads]
  Tensor a_log;  // float32 [1, heads], as are dt_bias and skip
  Tensor dt_bias;
  Tensor skip;
  int64_t state_dim = 0;
  Tensor out;  // like x
  bool operator==(const SelectiveScan&) const = default;

  constexpr int64_t heads() const { return dt.cols; }
  constexpr int64_t head_dim() const { return x.cols / dt.cols; }
  constexpr int64_t groups() const { return b.cols / state_dim; }
};

// For whole sequences. It computes the states again, in scratch memory.
struct SelectiveScanBackward {
  SelectiveScan forward;
  Tensor dout;
  Tensor dx;  // out, as are db, dc and ddt
  Tensor db;
  Tensor dc;
  Tensor ddt;
  Tensor da_log;  // all three or none; float32, added to
  Tensor ddt_bias;
  Tensor dskip;
  bool operator==(const SelectiveScanBackward&) const = default;
};

}  // namespace ferrule::kernel
