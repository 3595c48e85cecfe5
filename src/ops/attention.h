#pragma once

#include "ops/batch.h"
#include "ops/context.h"

namespace ferrule::ops {

struct AttentionShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t window = 0;  // 0 for none
  float scale = 0;     // of the scores; 0 for 1 / sqrt(head_dim)
};

// One layer's attention, apart from its projections.
struct AttentionLayer {
  AttentionShape shape;
  Tensor rotation;   // a head's first rotation.cols elements are rotated; absent without RoPE, and then without norms
  size_t state = 0;  // picks the layer's cache
  Weight q_norm;     // both or neither
  Weight k_norm;
  float eps = 0;
  float norm_offset = 0;
  bool norms_values = false;     // without a weight; only with the other two
  bool values_are_keys = false;  // likewise: there is no v, and the values are the keys before their norm
  Weight sinks;                  // optional, float32
};

struct Attended {
  Var out;
  Var keys_values;  // [k | v] as attention saw them, if the values are normed
};

// The cosines and sines that all layers of a pass share.
Tensor rope_table(Context& context, const Batch& batch, const Tensor& frequencies, float magnitude);

// QK-norm, RoPE and causal attention on [q | k | v], which it may overwrite.
Attended self_attention(Context& context, const Var& qkv, const AttentionLayer& layer, const Batch& batch);
// The same, where each query head is followed by a gate of its size, and the output is multiplied by sigmoid(gate).
Attended gated_attention(Context& context, const Var& projected, const AttentionLayer& layer, const Batch& batch);
// As self_attention(), where the norms span all of q and all of k.
Attended wide_norm_attention(Context& context, const Var& qkv, const AttentionLayer& layer, const Batch& batch);
// Of a layer that has only queries, on another's Attended::keys_values.
Var shared_attention(Context& context, const Var& q, const Var& keys_values, const AttentionLayer& layer,
                     const Batch& batch);

// For layers that make their queries and keys in other ways.
Var attention(Context& context, const Var& q, const Var& k, const Var& v, const AttentionShape& shape,
              const Batch& batch, size_t state);
// RoPE on heads that are as wide as the rotation.
Var rotate_heads(Context& context, const Var& x, const Tensor& rotation);

}  // namespace ferrule::ops
