#pragma once

#include "ops/context.h"

namespace ferrule::ops {

// See kernel::Route.
struct RoutingRule {
  int64_t chosen = 0;
  bool sigmoid = false;
  int64_t groups = 1;
  int64_t kept_groups = 1;
  bool normalize = false;
  float scale = 1;
};

// One of an expert's three projections, for all experts: each has an equal share of every matrix's rows.
struct ExpertProjection {
  Weight weight;  // [experts * outputs, inputs]; if frozen, it has one part
  Weight lora_a;  // optional, [experts * rank, inputs]; gate and up may share one
  Weight lora_b;  // [experts * outputs, rank]
  float lora_scale = 1;
  Weight bias;  // optional, [1, experts * outputs]
};

struct ExpertWeights {
  ExpertProjection gate, up, down;  // the first is empty unless the activation is gated
  ExpertStore* store = nullptr;     // if set, it has the frozen matrices, and their parts give only shape and format
  kernel::Activation activation;
};

struct Routed {
  int64_t count = 0;  // of all experts
  Tensor experts;     // int32 [tokens, chosen]
  Var weights;        // float32, likewise
};

// Both tensors are float32, and the bias is optional.
Routed route(Context& context, const Var& logits, const Tensor& bias, const RoutingRule& rule);

// shared + the weighted sum of down(activation(gate x, up x)) over each token's experts. `shared` is optional.
Var apply_experts(Context& context, const Var& x, const Routed& routed, const ExpertWeights& weights,
                  const Var& shared);

}  // namespace ferrule::ops
