#pragma once

#include "nn/layer.h"

// A sparse mixture of experts (MoE).
namespace ferrule {

// Within a layer. Transformers' classes, and so PEFT, may name a part otherwise than checkpoints do.
struct MixtureNames {
  std::string block = "mlp";  // empty if the layer itself holds the router and the experts
  std::string stored_block = "mlp";
  std::string router = "gate";
  std::string stored_router = "gate";
  std::string choice_bias;  // empty if there is none
  std::string shared = "shared_experts";
  std::string shared_gate;  // if not empty, the shared MLP is multiplied by the sigmoid of this one output
  ExpertFiles experts;
  std::string into_latent = "fc1_latent_proj";
  std::string out_of_latent = "fc2_latent_proj";
};

struct MixtureSettings {
  int64_t experts = 0;
  int64_t inner = 0;
  ops::RoutingRule rule;
  int64_t shared_inner = 0;  // 0 for no shared MLP
  MixtureNames names;
  kernel::Activation activation;  // of the shared MLP too
  int64_t latent = 0;             // if not 0, the routed experts work in this width, between two projections
  bool router_bias = false;
  bool expert_bias = false;
  bool mlp_bias = false;  // on the shared MLP and the latent projections
};

// The number of experts, their width and how many a token picks, from the keys that this family has for them.
MixtureSettings read_mixture(const Config& config, std::string_view experts_key, std::string_view inner_key,
                             std::string_view chosen_key = "num_experts_per_tok");
// Which layers have experts, by decoder_sparse_step and mlp_only_layers.
std::vector<bool> read_sparse_step(const Config& config);
// n_group and topk_group.
void read_expert_groups(const Config& config, MixtureSettings& settings);

// Picks each token's experts, and shows its logits to the router losses.
class Router {
 public:
  // A layer that runs several times calls it once in each of its `passes`.
  Router(Model& model, size_t layer, const MixtureSettings& settings, int64_t passes = 1);

  // Its place among Routing::calls.
  size_t call(int64_t pass) const { return first_call_ + static_cast<size_t>(pass); }
  Var logits(Context& context, const Var& x, int64_t pass = 0) const;
  ops::Routed route(Context& context, const Var& logits) const;

 private:
  ops::RoutingRule rule_;
  size_t first_call_;
  const Linear* linear_;
  const Parameter* bias_ = nullptr;
};

// For a layer that composes its own mixture, with a Router and ops::apply_experts.
const Experts* declare_experts(Model& model, size_t layer, const MixtureSettings& settings);

// A router, the experts that it picks from, and perhaps an MLP that every token passes.
Maker<FeedForward> mixture(const MixtureSettings& settings);

}  // namespace ferrule
