#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <numeric>
#include <optional>

#include "models/chronos/attention.h"
#include "models/chronos/loop.h"
#include "models/chronos/mixture.h"
#include "models/family.h"
#include "nn/lookahead.h"
#include "ops/norm.h"

namespace ferrule::chronos {
namespace {

using ops::Term;

class Chronos final : public Model {
 public:
  Chronos(const Config& config, const StoredForm& stored) : Model(config, stored), settings_(read_settings(config)) {
    const LoopSettings& loop = settings_.loop;
    max_context_ = settings_.rope.context;
    frequencies_ = declare_constant("rope.frequencies", settings_.rope.frequencies);
    const auto& [first, second] = settings_.latent_frequencies;
    if (!first.empty()) latent_frequencies_.fill(declare_constant("rope.latent", first));
    if (second != first) latent_frequencies_[1] = declare_constant("rope.latent_second_half", second);

    for (size_t index = 0; index < layer_count_; ++index) {
      set_owner(Owner::of_layer(index));
      const int64_t passes = is_looped(index) ? loop.depth : 1;
      layers_.push_back({declare_norm(layer_prefix(index) + "input_layernorm", hidden_size()),
                         declare_norm(layer_prefix(index) + "post_attention_layernorm", hidden_size()),
                         {*this, index, settings_, loop.later_passes == LaterPasses::MakeKeys ? passes : 1},
                         {*this, index, settings_.mixture, passes}});
    }
    set_owner({Owner::Part::Head});
    declare_set_aside(std::string(LoopController::kPrefix));  // stored also where nothing loops
    final_norm_ = declare_norm("model.norm", hidden_size());
    if (loop.depth > 1) {
      controller_.emplace(*this, loop, settings_.eps);
      routing().loops = loop.together ? 1 : loop.end - loop.first;
    }
    std::vector<size_t> middle(loop.end - loop.first);
    std::iota(middle.begin(), middle.end(), loop.first);
    if (config.count("lookahead_steps") > 0) lookahead_.emplace(*this, config, middle);
  }

  Bundle embed(Context& context, const Batch& batch) const override {
    return {look_up(context, batch, final_norm_->weight.value.dtype)};
  }

  // Layers that loop together run with the first of them.
  Bundle run_layers(Context& context, const Batch& batch, Bundle state, size_t first, size_t last) const override {
    const auto table = [&](const Parameter* frequencies) {
      return ops::rope_table(context, batch, frequencies->weight.value, settings_.rope.magnitude);
    };
    Positions positions{batch, table(frequencies_)};
    if (latent_frequencies_[0] != nullptr) positions.latent_rotations.fill(table(latent_frequencies_[0]));
    if (latent_frequencies_[1] != latent_frequencies_[0]) positions.latent_rotations[1] = table(latent_frequencies_[1]);

    for (size_t index = first; index < last; ++index) {
      if (is_looped(index) && settings_.loop.together && index > settings_.loop.first) continue;
      state = context.block(state, [this, &context, positions, index](const Bundle& in) {
        look_ahead_before(index, context, in[0], positions.batch);
        const Term x{&context, in[0]};
        Visit only;
        return Bundle{(is_looped(index) ? run_loop(x, index, positions) : run_layer(x, index, 0, only, positions)).var};
      });
    }
    return state;
  }

  Var finish(Context& context, const Bundle& state) const override {
    look_ahead_before(layer_count_, context, state[0], {});
    return ops::add_rms_norm(context, state[0], {}, final_norm_->weight, settings_.eps).normed;
  }

 private:
  struct Layer {
    const Parameter *attention_norm, *mixture_norm;
    Attention attention;
    Mixture mixture;
  };
  // What a layer's first pass leaves for the others.
  struct Visit {
    Attention::Keys keys;
    Tensor choices;
  };

  bool is_looped(size_t layer) const {
    return settings_.loop.depth > 1 && layer >= settings_.loop.first && layer < settings_.loop.end;
  }

  void look_ahead_before(size_t layer, Context& context, const Var& x, const Batch& batch) const {
    if (lookahead_ && layer == (controller_ ? settings_.loop.first : 1)) (*lookahead_)(context, x, batch);
  }

  Term run_layer(const Term& x, size_t index, int64_t pass, Visit& visit, const Positions& positions) const {
    Context& context = *x.context;
    const Layer& layer = layers_[index];
    const LaterPasses later = settings_.loop.later_passes;
    Var attended;
    if (pass == 0 || later != LaterPasses::SkipAttention) {
      const Var normed = ops::add_rms_norm(context, x.var, {}, layer.attention_norm->weight, settings_.eps).normed;
      const bool own_keys = pass == 0 || later == LaterPasses::MakeKeys;
      if (own_keys) visit.keys = layer.attention.keys(context, normed, positions);
      attended = layer.attention(context, normed, visit.keys, positions, own_keys ? pass : 0);
    }
    const auto [sum, fed] = ops::add_rms_norm(context, x.var, attended, layer.mixture_norm->weight, settings_.eps);
    return Term{&context, sum} + Term{&context, layer.mixture(context, fed, pass, visit.choices)};
  }

  Term run_loop(Term state, size_t first, const Positions& positions) const {
    const LoopSettings& loop = settings_.loop;
    std::vector<Visit> visits(loop.together ? loop.end - first : 1);
    std::vector<Term> states;
    for (int64_t pass = 0; pass < loop.depth; ++pass) {
      for (size_t layer = first; layer < first + visits.size(); ++layer) {
        const Term input = controller_->conditioned(state, layer, pass);
        state = controller_->stepped(state, run_layer(input, layer, pass, visits[layer - first], positions), layer);
      }
      states.push_back(state);
    }
    return controller_->result(states, Taps::at(state.context->taps.loops, first - loop.first));
  }

  Settings settings_;
  const Parameter* frequencies_;
  std::array<const Parameter*, 2> latent_frequencies_{};
  const Parameter* final_norm_;
  std::vector<Layer> layers_;
  std::optional<LoopController> controller_;
  std::optional<LookaheadHead> lookahead_;
};

std::unique_ptr<Model> make(const Config& config, const StoredForm& stored) {
  return std::make_unique<Chronos>(config, stored);
}

void complete(const Config& config, Json& completed) {
  const auto usual = 64 * std::ceil(std::numbers::pi * static_cast<double>(config.size("hidden_size")) / 64);
  if (!config.has("moe_intermediate_size"))
    completed["moe_intermediate_size"] = config.size("intermediate_size", static_cast<int64_t>(usual));
  // Its configs give this loss a weight whether or not there is a head for it.
  if (config.count("lookahead_steps", 0) == 0) completed["lambda_lookahead"] = 0;
}

constexpr std::array kFamilies = {Family{
    .model_type = "chronos",
    .make = make,
    .defaults = R"({"hidden_size": 768, "num_hidden_layers": 8, "vocab_size": 6400, "num_attention_heads": 8,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 1000000,
        "tie_word_embeddings": true, "num_experts": 4, "num_experts_per_tok": 1, "lookahead_steps": 2,
        "fallback_mask_prob": 0.08, "lambda_balance": 5e-4, "lambda_temporal": 3e-3,
        "lambda_router_locality": 0.02, "lambda_lookahead": 0.1, "lambda_lookahead_topk": 0.15,
        "lambda_lookahead_union": 0.05, "ponder_loss_coef": 0.01, "recurrent_distill_coef": 0.05,
        "recurrent_stability_coef": 1e-3})",
    .complete = complete,
    .optional_keys =
        " head_dim intermediate_size moe_intermediate_size num_shared_experts norm_topk_prob use_hybrid_attention"
        " rope_dim rope_layout kv_latent_dim sliding_window_size dropout prelude_layers coda_layers recurrent_depth"
        " recurrent_order recurrent_attention_mode recurrent_dt_param recurrent_dt_init recurrent_dt_min"
        " recurrent_dt_max router_scope min_recurrent_depth adaptive_halting halting_threshold depth_schedule"
        " depth_schedule_warmup_fraction ",
    .untrainable_keys = " dropout recurrent_depth_jitter recurrent_contraction_coef draft_exit_kl_coef"
                        " lambda_iteration_cluster temporal_grad_span "}};

}  // namespace
}  // namespace ferrule::chronos

namespace ferrule {

std::span<const Family> chronos_families() { return chronos::kFamilies; }

}  // namespace ferrule
