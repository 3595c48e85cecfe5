#pragma once

#include "backend/cuda/context.h"

namespace ferrule::cuda {

struct ScoredChunk {
  kernel::ChooseKeys call;
  int first_token;
  Tensor ranks;  // uint32 in the order of the scores, with a row for each token
};

// Writes the ranks of all keys that a token sees, if it sees more than it may choose.
void score_keys(Context& context, const ScoredChunk& chunk);

}  // namespace ferrule::cuda
