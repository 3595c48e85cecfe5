#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "generate/kv_cache.h"
#include "generate/sampler.h"
#include "models/model.h"

namespace ferrule {

struct GenerationPlan {
  int64_t context = 0;  // prompt and answer together
  int64_t prefill_chunk = 0;
};

struct GenerationRequest {
  std::vector<int32_t> prompt;
  Sampling sampling;
  int64_t max_tokens = 256;
  std::vector<int32_t> stop_ids;
  bool stop_on_repetition = false;
};

struct Generation {
  enum class End : uint8_t { StopToken, MaxTokens, ContextFull, Repetition, Interrupted };

  std::vector<int32_t> tokens;   // with the stop token, if one came
  std::vector<float> log_probs;  // the model's own, before any sampling setting
  End end = End::MaxTokens;
  int64_t prefilled = 0;  // the prompt's tokens that were not in the cache
  double prefill_seconds = 0;
  double decode_seconds = 0;  // for all tokens but the first

  double prefill_speed() const;
  double decode_speed() const;
};

// Generates one sequence at a time. What a prompt shares with the sequence before it is not computed again.
class Generator {
 public:
  Generator(Context& context, const Model& model, DType dtype, GenerationPlan plan);

  // Goes through the largest prefill and every decode graph without running them.
  void rehearse();
  // `on_token` gets each token but the stop token.
  Generation generate(const GenerationRequest& request, const std::function<void(int32_t)>& on_token = {});

 private:
  struct Outputs {
    Tensor logits;
    Tensor best;  // two words: the best token and its log-probability
  };

  Outputs launch(std::span<const int32_t> tokens, int64_t first_position, bool with_logits);
  Outputs append(std::span<const int32_t> tokens, bool with_logits);
  void choose(const Outputs& outputs, Sampler& sampler, Generation& generation);

  Context& context_;
  const Model& model_;
  GenerationPlan plan_;
  KvCache cache_;
  KvCache::Blocks blocks_;
  std::vector<int32_t> cached_;
  std::vector<float> logits_;
};

}  // namespace ferrule
