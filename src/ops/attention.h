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

struct QkNorm {
  Weight q;  // both or neither
  Weight k;
  float eps = 0;
  float weight_offset = 0;
};

// The cosines and sines that all layers of a pass share.
Tensor rope_table(Context& context, const Batch& batch, const Tensor& frequencies, float magnitude);

// QK-norm, RoPE and causal attention on [q | k | v], which it may overwrite. A head's first rotation.cols elements are
// rotated. `state` picks the layer's cache.
Var self_attention(Context& context, const Var& qkv, const AttentionShape& shape, const QkNorm& norm,
                   const Tensor& rotation, const Batch& batch, size_t state);
// The same, where each query head is followed by a gate of its size, and the output is multiplied by sigmoid(gate).
Var gated_attention(Context& context, const Var& projected, const AttentionShape& shape, const QkNorm& norm,
                    const Tensor& rotation, const Batch& batch, size_t state);
// As self_attention(), where the norms span all of q and all of k.
Var wide_norm_attention(Context& context, const Var& qkv, const AttentionShape& shape, const QkNorm& norm,
                        const Tensor& rotation, const Batch& batch, size_t state);

// For layers that make their queries and keys in other ways.
Var attention(Context& context, const Var& q, const Var& k, const Var& v, const AttentionShape& shape,
              const Batch& batch, size_t state);
// RoPE on heads that are as wide as the rotation.
Var rotate_heads(Context& context, const Var& x, const Tensor& rotation);

}  // namespace ferrule::ops
