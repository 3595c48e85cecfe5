#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace ferrule {

struct Sampling {
  double temperature = 0.7;  // 0 is greedy
  int64_t top_k = 20;        // 0 keeps all
  double top_p = 0.8;
  double min_p = 0;
  double repetition_penalty = 1;  // on the prompt's tokens too
  double frequency_penalty = 0;   // this and the next on generated tokens only
  double presence_penalty = 0;
  uint64_t seed = 0;
};

// Draws one sequence's tokens. Penalties, temperature, top-k, top-p and min-p apply in that order, as in transformers.
class Sampler {
 public:
  Sampler(const Sampling& settings, std::span<const int32_t> prompt);

  // Whether the answer is always the largest logit, so that the logits can stay on the device.
  bool takes_best() const;
  // The logits must be free of NaN and +infinity.
  int32_t draw(std::span<const float> logits);

 private:
  struct Candidate {
    float weight;  // a logit, later a probability relative to the best
    int32_t token;
  };

  void penalize();
  void collect_candidates(std::span<const float> logits);
  void keep_nucleus();

  Sampling settings_;
  std::unordered_map<int32_t, int64_t> times_generated_;  // 0 for tokens that only the prompt has
  uint64_t position_;
  std::vector<float> penalized_;
  std::vector<Candidate> candidates_;
};

}  // namespace ferrule
