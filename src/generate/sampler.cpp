#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/random.h"

namespace ferrule {
namespace {

constexpr auto kBetter = [](const auto& a, const auto& b) {
  return a.weight > b.weight || (a.weight == b.weight && a.token < b.token);
};

double total_weight(const auto& candidates) {
  double total = 0;
  for (const auto& candidate : candidates) total += candidate.weight;
  return total;
}

}  // namespace

Sampler::Sampler(const Sampling& settings, std::span<const int32_t> prompt)
    : settings_(settings), position_(prompt.size()) {
  if (settings_.temperature == 0) settings_.top_k = 1;
  if (settings_.repetition_penalty == 1) return;
  for (const int32_t token : prompt) times_generated_[token] = 0;
}

bool Sampler::takes_best() const {
  return settings_.top_k == 1 && settings_.repetition_penalty == 1 && settings_.frequency_penalty == 0 &&
         settings_.presence_penalty == 0;
}

int32_t Sampler::draw(std::span<const float> logits) {
  penalized_.assign(logits.begin(), logits.end());
  penalize();
  collect_candidates(penalized_);
  if (candidates_.size() > 1) {
    const double best = std::ranges::min(candidates_, kBetter).weight;
    for (Candidate& candidate : candidates_) {
      candidate.weight = std::exp(static_cast<float>((candidate.weight - best) / settings_.temperature));
    }
    if (settings_.top_p < 1) keep_nucleus();
    std::erase_if(candidates_, [&](const Candidate& c) { return c.weight < settings_.min_p || c.weight == 0; });
  }

  const uint64_t bits = random_bits(random_key(settings_.seed, "sampling"), position_++);
  double left = static_cast<double>(bits >> 11) * 0x1p-53 * total_weight(candidates_);
  size_t chosen = 0;
  while (chosen + 1 < candidates_.size() && left >= candidates_[chosen].weight) left -= candidates_[chosen++].weight;
  ++times_generated_[candidates_[chosen].token];
  return candidates_[chosen].token;
}

void Sampler::penalize() {
  constexpr double kLargest = std::numeric_limits<float>::max();
  for (const auto& [token, times] : times_generated_) {
    double logit = penalized_[token];
    logit = logit < 0 ? logit * settings_.repetition_penalty : logit / settings_.repetition_penalty;
    if (times > 0) logit -= settings_.presence_penalty + settings_.frequency_penalty * static_cast<double>(times);
    penalized_[token] = static_cast<float>(std::clamp(logit, -kLargest, kLargest));
  }
}

void Sampler::collect_candidates(std::span<const float> logits) {
  const size_t kept =
      settings_.top_k > 0 ? std::min(static_cast<size_t>(settings_.top_k), logits.size()) : logits.size();
  candidates_.clear();
  for (size_t token = 0; token < kept; ++token) candidates_.push_back({logits[token], static_cast<int32_t>(token)});
  if (kept == logits.size()) return;
  // A heap with the worst in front: most logits then cost one comparison.
  std::ranges::make_heap(candidates_, kBetter);
  for (size_t token = kept; token < logits.size(); ++token) {
    if (logits[token] <= candidates_.front().weight) continue;
    std::ranges::pop_heap(candidates_, kBetter);
    candidates_.back() = {logits[token], static_cast<int32_t>(token)};
    std::ranges::push_heap(candidates_, kBetter);
  }
}

void Sampler::keep_nucleus() {
  const double total = total_weight(candidates_);
  // Tokens this unlikely cannot fill the dropped share even together, so they need no sorting.
  const double negligible = std::min(1.0, (1 - settings_.top_p) * total / static_cast<double>(candidates_.size()));
  std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.weight < negligible; });
  std::ranges::sort(candidates_, kBetter);
  size_t kept = 1;
  for (double mass = candidates_[0].weight; kept < candidates_.size() && mass < settings_.top_p * total; ++kept) {
    mass += candidates_[kept].weight;
  }
  candidates_.resize(kept);
}

}  // namespace ferrule
