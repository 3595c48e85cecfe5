#pragma once

#include "nn/decoder.h"

namespace ferrule {

struct MixtureSettings {
  int64_t experts = 0;
  int64_t inner = 0;
  ops::RoutingRule rule;
  int64_t shared_inner = 0;       // 0 for no shared MLP
  std::string stored_as = "mlp";  // the block's name in checkpoints
  std::string choice_bias;        // its name within the block, if there is one

  // Chronos's.
  int64_t shared_experts = 0;  // each as wide as the others; their mean is added
  double miss_share = 0;       // in training, of the experts that this mean stands in for
  int64_t passes = 1;
  bool keeps_choices = false;  // later passes go to the experts of the first
};

// The number of experts, their width and how many a token picks, from the keys that this family has for them.
MixtureSettings read_mixture(const Config& config, std::string_view experts_key, std::string_view inner_key);
// n_group and topk_group.
void read_expert_groups(const Config& config, MixtureSettings& settings);

// A router, the experts that it picks from, and perhaps MLPs that every token passes.
class Mixture final : public FeedForward {
 public:
  Mixture(Model& model, size_t layer, const MixtureSettings& settings);

  Var operator()(Context& context, const Var& x) const override;
  // One pass through a looped layer. The first leaves its choices for the others.
  Var pass(Context& context, const Var& x, int64_t index, Tensor& choices) const;

 private:
  Var shared_part(Context& context, const Var& x) const;

  MixtureSettings settings_;
  size_t first_call_;
  const Linear* router_;
  const Parameter* bias_ = nullptr;
  std::vector<std::unique_ptr<FeedForward>> shared_;
  const Experts* experts_;
};

}  // namespace ferrule
