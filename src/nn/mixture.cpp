#include "nn/mixture.h"

#include <algorithm>

#include "core/error.h"
#include "nn/decoder.h"
#include "nn/mlp.h"
#include "ops/activation.h"
#include "ops/basic.h"

namespace ferrule {
namespace {

// The rows of all experts of a layer are counted in a kernel's 32 bits.
constexpr int64_t kMaxStackRows = int64_t{1} << 30;

std::string block_prefix(size_t layer, const std::string& block) {
  return layer_prefix(layer) + (block.empty() ? "" : block + ".");
}

class Mixture final : public FeedForward {
 public:
  Mixture(Model& model, size_t layer, const MixtureSettings& settings) : router_(model, layer, settings) {
    const MixtureNames& names = settings.names;
    const std::string block = block_prefix(layer, names.block);
    if (settings.shared_inner > 0)
      shared_ =
          make_mlp(model, block + names.shared + ".", {settings.shared_inner, settings.mlp_bias, settings.activation});
    if (shared_ && !names.shared_gate.empty()) {
      shared_gate_ = model.declare_linear({{block + names.shared_gate, 1}}, model.hidden_size(),
                                          {.kind = LinearTraits::Kind::Minor, .scores = true});
    }
    if (settings.latent > 0) {
      into_latent_ = model.declare_linear({{block + names.into_latent, settings.latent}}, model.hidden_size(),
                                          {.bias = settings.mlp_bias});
      out_of_latent_ = model.declare_linear({{block + names.out_of_latent, model.hidden_size()}}, settings.latent,
                                            {.bias = settings.mlp_bias});
    }
    experts_ = declare_experts(model, layer, settings);
  }

  Var operator()(Context& context, const Var& x) const override {
    // The GEMMs that read x are neighbours, so that a device can fuse them.
    const Var logits = router_.logits(context, x);
    const Var gate = shared_gate_ != nullptr ? (*shared_gate_)(context, x) : Var{};
    const Var latent = into_latent_ != nullptr ? (*into_latent_)(context, x) : Var{};
    Var shared = shared_ ? (*shared_)(context, x) : Var{};
    if (gate.value) shared = ops::sigmoid_gate(context, shared, gate);
    const ops::Routed routed = router_.route(context, logits);
    if (!latent.value) return ops::apply_experts(context, x, routed, experts_->weights(), shared);
    ops::Term sum{&context,
                  (*out_of_latent_)(context, ops::apply_experts(context, latent, routed, experts_->weights(), {}))};
    if (shared.value) sum += {&context, shared};
    return sum.var;
  }

 private:
  Router router_;
  std::unique_ptr<FeedForward> shared_;
  const Linear* shared_gate_ = nullptr;
  const Linear *into_latent_ = nullptr, *out_of_latent_ = nullptr;
  const Experts* experts_;
};

}  // namespace

Router::Router(Model& model, size_t layer, const MixtureSettings& settings, int64_t passes)
    : rule_(settings.rule), first_call_(model.routing().calls.size()) {
  const MixtureNames& names = settings.names;
  const std::string block = block_prefix(layer, names.block);
  const std::string stored = block_prefix(layer, names.stored_block);
  const auto kind = is_router(block + names.router) ? LinearTraits::Kind::Router : LinearTraits::Kind::Minor;
  linear_ = model.declare_linear(
      {{block + names.router, settings.experts}}, model.hidden_size(),
      {.kind = kind, .bias = settings.router_bias, .scores = true, .stored_as = stored + names.stored_router});
  if (!names.choice_bias.empty()) {
    bias_ = model.declare(
        {.role = Parameter::Role::Bias,
         .slices = {{.name = stored + names.choice_bias, .size = settings.experts, .alias = block + names.choice_bias}},
         .float32 = true});
  }
  Routing& routing = model.routing();
  routing.experts = settings.experts;
  routing.rule = settings.rule;
  for (int64_t pass = 0; pass < passes; ++pass) routing.calls.push_back({layer, pass, bias_});
}

Var Router::logits(Context& context, const Var& x, int64_t pass) const {
  if (const Tap alone = Taps::at(context.taps.routers_alone, call(pass)); alone.value)
    ops::feed(context, (*linear_)(context, {x.value}), alone);
  Var logits = (*linear_)(context, x);
  ops::feed(context, logits, Taps::at(context.taps.routers, call(pass)));
  return logits;
}

ops::Routed Router::route(Context& context, const Var& logits) const {
  return ops::route(context, logits, bias_ != nullptr ? bias_->weight.value : Tensor{}, rule_);
}

const Experts* declare_experts(Model& model, size_t layer, const MixtureSettings& settings) {
  const MixtureNames& names = settings.names;
  return model.declare_experts({block_prefix(layer, names.block), block_prefix(layer, names.stored_block),
                                names.experts, settings.experts,
                                settings.latent > 0 ? settings.latent : model.hidden_size(), settings.inner,
                                settings.activation, settings.expert_bias});
}

Maker<FeedForward> mixture(const MixtureSettings& settings) {
  return [settings](Decoder& model, size_t layer) { return std::make_unique<Mixture>(model, layer, settings); };
}

MixtureSettings read_mixture(const Config& config, std::string_view experts_key, std::string_view inner_key,
                             std::string_view chosen_key) {
  MixtureSettings settings{config.size(experts_key), config.size(inner_key), {config.size(chosen_key)}};
  if (settings.experts > kernel::kMaxExperts)
    config.refuse(experts_key, format_text("but at most {} are supported", kernel::kMaxExperts));
  if (const int64_t most = std::min(settings.experts, kernel::kMaxChosenExperts); settings.rule.chosen > most)
    config.refuse(chosen_key, format_text("but must be at most {}", most));
  for (const std::string_view key : {inner_key, std::string_view("hidden_size")}) {
    if (const int64_t most = kMaxStackRows / settings.experts; config.size(key) > most)
      config.refuse(key, format_text("but with {} experts at most {} is supported", settings.experts, most));
  }
  return settings;
}

std::vector<bool> read_sparse_step(const Config& config) {
  const auto step = static_cast<size_t>(config.size("decoder_sparse_step", 1));
  const std::vector<int32_t> dense = config.ids("mlp_only_layers");
  std::vector<bool> sparse(read_layer_count(config));
  for (size_t layer = step - 1; layer < sparse.size(); layer += step)
    sparse[layer] = std::ranges::count(dense, static_cast<int32_t>(layer)) == 0;
  return sparse;
}

void read_expert_groups(const Config& config, MixtureSettings& settings) {
  ops::RoutingRule& rule = settings.rule;
  rule.groups = config.size("n_group", 1);
  rule.kept_groups = config.size("topk_group", 1);
  const int64_t size = settings.experts / rule.groups;
  if (settings.experts % rule.groups != 0 || (rule.groups > 1 && size < 2))
    config.refuse("n_group", "but must cut the experts into equal groups of at least 2");
  if (rule.kept_groups > rule.groups) config.refuse("topk_group", "but must be at most n_group");
  if (rule.chosen > rule.kept_groups * size) {
    config.refuse("num_experts_per_tok",
                  format_text("but the groups that topk_group keeps have {} experts", rule.kept_groups * size));
  }
}

}  // namespace ferrule
