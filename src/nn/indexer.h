#pragma once

#include "nn/decoder.h"
#include "ops/latent.h"

namespace ferrule {

// `rotated_dims` are those of the attention that it serves.
ops::IndexerShape read_indexer(const Config& config, int64_t rotated_dims, bool interleaved);

// Picks the keys that each token attends to. No gradient flows through it.
class Indexer {
 public:
  Indexer(Model& model, const std::string& prefix, const ops::IndexerShape& shape, int64_t query_rank);

  // `low_queries` are attention's, before they are projected to its heads. `chosen_keys` is absent while no
  // token sees enough keys to need a choice.
  void choose(Context& context, const Tensor& x, const Tensor& low_queries, const Tensor& rotation, const Batch& batch,
              const Tensor& chosen_keys) const;

 private:
  ops::IndexerShape shape_;
  size_t state_;
  const Parameter *norm_, *norm_bias_;
  const Linear *queries_, *key_, *weights_;
};

}  // namespace ferrule
