#pragma once

#include "backend/cpu/matmul/lookahead.h"
#include "backend/cpu/sequences.h"

// The two products of one token's attention, in all heads, over a few rows of the cache where they lie.
namespace ferrule::cpu {

// Few enough rows that their values are still cached when the weights are ready.
constexpr int64_t kStepKeys = 16;
static_assert(kernel::kCacheBlockTokens % kStepKeys == 0);

// scores [heads, kStepKeys] = q k'. `q` has a row of words for each head, which are pairs if the cache's type makes
// them.
void score_keys(const Heads& heads, const Tensor& q, const Tensor& cached, const Tensor& scores,
                const Lookahead& ahead);

// sums [heads, padded size] += weights v. It may overwrite the weights.
void weigh_values(const Heads& heads, const Tensor& weights, const Tensor& cached, const Tensor& sums,
                  const Lookahead& ahead);

}  // namespace ferrule::cpu
