#pragma once

#include <cstdint>
#include <optional>

#include "cache/prefix_cache.h"
#include "generate/adapter_slots.h"
#include "generate/sampler.h"

namespace ferrule {

// A request inside a scheduler.
struct LiveSequence {
  // Throws InputError if the request can never run.
  LiveSequence(uint64_t request_id, GenerationRequest given, int64_t vocab_size, int64_t context);

  // Adds a token to the answer. Throws InputError if the grammar does not allow it.
  void append(int32_t token);
  // Whether some of the prompt's scores are still to be reported.
  bool scoring() const { return request.score_prompt && request.scored < prompt_length - 1; }
  void count_scores(int64_t count);

  uint64_t id;
  GenerationRequest request;  // without its tokens
  Sampler sampler;
  CachedTokens cached;
  int64_t prompt_length;
  int64_t longest;               // the context
  std::optional<Ending> ending;  // of the answer, which waits for the prompt's scores

  AdapterSlots::Handle adapter;
  std::optional<int64_t> adapter_slot;  // while it runs
  int64_t reused_tokens = 0;            // before it was first preempted
  bool preempted = false;
};

}  // namespace ferrule
