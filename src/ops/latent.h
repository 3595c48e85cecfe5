#pragma once

#include "ops/attention.h"
#include "ops/linear.h"

// Latent attention in its absorbed form, for training, prefill and decoding alike: queries are carried into the space
// of the cached rows and results out of it, so that no head's keys or values are ever made.
namespace ferrule::ops {

struct LatentShape {
  int64_t heads = 0;
  int64_t plain = 0;    // a query head is [plain | rotated]
  int64_t rotated = 0;  // and a cached row [latent | rotated]
  int64_t latent = 0;
  int64_t value = 0;  // a head's output
  bool interleaved = true;
  float scale = 1;
};

struct LatentWeights {
  Weight norm;
  float eps = 0;
  // [heads * (plain + value), latent]: each head's map to its keys, then that to its values.
  LinearWeights expansion;
  // If present, these stand in for the expansion's matrix: [heads * latent, plain] and [heads * value, latent].
  Weight transposed_keys;
  Weight values;
};

// `low_keys` are [latent | rotated] before their norm and rotation. `chosen_keys` is optional.
Var latent_attention(Context& context, const Var& queries, const Var& low_keys, const LatentShape& shape,
                     const LatentWeights& weights, const Tensor& rotation, const Batch& batch, size_t state,
                     const Tensor& chosen_keys);

struct IndexerShape {
  int64_t heads = 0;
  int64_t head_dim = 0;
  bool interleaved = false;
};

// It lasts for the pass, and is absent if no token of the batch sees more than `count` keys.
Tensor room_for_chosen_keys(Context& context, const Batch& batch, int64_t count);

// Norms, rotates and, when generating, caches the indexer's keys. Returns the rows that choose_keys() scores.
Tensor index_keys(Context& context, const Tensor& keys, const Tensor& norm, const Tensor& norm_bias,
                  const IndexerShape& shape, const Tensor& rotation, const Batch& batch, size_t state);

// See kernel::ChooseKeys. It rotates the queries in place.
void choose_keys(Context& context, const Tensor& queries, const Tensor& weights, const Tensor& keys,
                 const IndexerShape& shape, const Tensor& rotation, const Batch& batch, size_t state,
                 const Tensor& chosen_keys);

}  // namespace ferrule::ops
