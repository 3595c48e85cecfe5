#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cache/cache_stats.h"

namespace ferrule {

class Grammar;

// Bias, penalties, temperature, top-k, top-p and min-p apply in that order, as in transformers.
struct Sampling {
  double temperature = 0.7;  // 0 is greedy
  int64_t top_k = 20;        // 0 keeps all
  double top_p = 0.8;
  double min_p = 0;
  double repetition_penalty = 1;  // on the prompt's tokens too
  double frequency_penalty = 0;   // this and the next on generated tokens only
  double presence_penalty = 0;
  uint64_t seed = 0;
  std::vector<std::pair<int32_t, float>> bias;  // added to these tokens' logits
};

struct GenerationRequest {
  static constexpr size_t kMaxBiases = 1024;
  static constexpr int kMaxAlternatives = 20;

  std::vector<int32_t> prompt;
  Sampling sampling;
  int64_t max_tokens = 256;
  std::vector<int32_t> stop_ids;
  bool stop_on_repetition = false;
  // The start of the answer, which counts towards max_tokens. The rest is what an unbroken run would give.
  std::vector<int32_t> generated;
  int alternatives = 0;  // the likeliest tokens to report at each place
  std::string adapter;   // its folder, or empty for none
  bool embed = false;    // give the last token's hidden state, scaled to length 1, in place of an answer
  std::shared_ptr<const Grammar> grammar;
  // Requests of one group, such as all choices of one call, share what a single request would get of the running
  // places and of prefill. 0 is a group of its own.
  uint64_t group = 0;
  // Report the log-probability of each of the prompt's tokens but the first, even if max_tokens is 0.
  bool score_prompt = false;
  int64_t scored = 0;  // the scores that the caller has already, which are not reported again
  // How many of the prompt's first tokens other requests are likely to start with, such as a system prompt. Layers that
  // keep no row for each token can only resume where that was foreseen. 0 means up to the first of the stop_ids.
  int64_t shared_length = 0;
};

enum class Ending : uint8_t {
  StopToken,
  MaxTokens,
  ContextFull,
  Repetition,
  Embedded,
  Refused,  // the request was at fault
  Failed,   // the model or the machine was
};

struct ScoredToken {
  int32_t id = 0;
  float log_prob = 0;  // the model's own, before any sampling setting
};

struct PromptScore {
  ScoredToken token;
  std::vector<ScoredToken> alternatives;

  void fields(auto& io) { io(token, alternatives); }
};

// What one step did for one request: a token, its end, or both. A stop token is reported like any other. The prompt's
// scores come before these, in updates of their own.
struct Update {
  uint64_t request = 0;
  std::optional<ScoredToken> token;
  std::vector<ScoredToken> alternatives;
  int64_t cached_tokens = 0;  // of the prompt, which were not computed
  std::optional<Ending> ending;
  std::string error;  // if it was refused or failed
  std::vector<float> embedding;
  std::vector<PromptScore> prompt_scores;  // the next few, in order
};

// Counts are since the scheduler was made.
struct SchedulerStats : CacheStats {
  int64_t waiting = 0;
  int64_t running = 0;
  int64_t prefilled_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
};

}  // namespace ferrule
