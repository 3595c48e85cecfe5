#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "nn/model.h"
#include "ops/basic.h"

namespace ferrule {

// Terms that shape a mixture's routing, and a looped model's depth. docs/experts.md has the formulas.
struct RouterLossSettings {
  enum Loss : uint8_t {
    kBalance,
    kTemporal,
    kRouterLocality,
    kLookahead,
    kLookaheadTopK,
    kLookaheadUnion,
    kAnchor,
    kClusterLocality,
    kPonder,
    kDrift,
    kCurvature,
    kCount
  };
  // The config's key for each weight.
  static constexpr std::array<std::string_view, kCount> kKeys = {
      "lambda_balance",        "lambda_temporal",        "lambda_router_locality",  "lambda_lookahead",
      "lambda_lookahead_topk", "lambda_lookahead_union", "lambda_router_anchor",    "lambda_cluster_locality",
      "ponder_loss_coef",      "recurrent_distill_coef", "recurrent_stability_coef"};

  // In the metrics.
  static constexpr std::array<std::string_view, kCount> kNames = {
      "balance",        "temporal",          "router_locality",    "lookahead",
      "lookahead_topk", "lookahead_union",   "router_anchor",      "cluster_locality",
      "ponder",         "recurrent_distill", "recurrent_stability"};

  std::array<float, kCount> weights{};
  int64_t micro_tokens = 8192;  // batch statistics cover at most so many tokens
  struct Clusters {
    int64_t count = 0;
    int64_t window = 0;
    bool by_documents = false;
    int64_t budget = 0;  // the clusters that a unit may use; 0 for the mutual information instead
    bool dispatched_mass = true;
    bool trains_router_alone = true;
  } clusters;

  // The config comes with its family's defaults. Throws InputError for a loss that the model cannot have.
  static RouterLossSettings read(const Config& config, const Routing& routing);
  bool any() const;
};

// Every shape follows from the number of tokens, so that a step with these losses is captured whole.
class RouterLosses {
 public:
  struct Inputs {
    Batch batch;
    Tensor places;  // float32 [tokens, 1]: the position, or -1 for padding
    Tensor weight;  // float32 [1, 1]: of this micro-batch in the step's gradient
  };

  RouterLosses(Context& context, const Routing& routing, const RouterLossSettings& settings, int64_t most_tokens);

  const RouterLossSettings& settings() const { return settings_; }
  // Before a forward pass.
  void open_taps(int64_t tokens) const;
  // After one of the starting weights.
  void keep_as_anchor() const;
  // After one with gradients. Returns float32 [1, kCount], the losses without their weights; Context::backward()
  // carries on the gradient of their weighted sum.
  Tensor add(const Inputs& inputs) const;

 private:
  class Pass;

  Context& context_;
  const Routing& routing_;
  RouterLossSettings settings_;
  Tensor membership_;  // float32 [clusters, experts]
  Tensor anchor_;      // float32 [tokens, experts]
};

}  // namespace ferrule
