#include "models/chronos/model.h"

#include <numeric>
#include <optional>

#include "models/chronos/attention.h"
#include "models/chronos/loop.h"
#include "nn/lookahead.h"
#include "ops/norm.h"

namespace ferrule::chronos {
namespace {

using ops::Term;

class Chronos final : public Model {
 public:
  explicit Chronos(const Config& config) : Model(config), settings_(read_settings(config)) {
    const LoopSettings& loop = settings_.loop;
    max_context_ = settings_.rope.context;
    frequencies_ = declare_constant("rope.frequencies", settings_.rope.frequencies);
    const auto& [first, second] = settings_.latent_frequencies;
    if (!first.empty()) latent_frequencies_.fill(declare_constant("rope.latent", first));
    if (second != first) latent_frequencies_[1] = declare_constant("rope.latent_second_half", second);

    for (size_t index = 0; index < layer_count_; ++index) {
      MixtureSettings mixture = settings_.mixture;
      mixture.passes = is_looped(index) ? loop.depth : 1;
      layers_.push_back({declare_norm(layer_prefix(index) + "input_layernorm", hidden_size()),
                         declare_norm(layer_prefix(index) + "post_attention_layernorm", hidden_size()),
                         {*this, index, settings_, loop.later_passes == LaterPasses::MakeKeys ? mixture.passes : 1},
                         std::make_unique<Mixture>(*this, index, mixture)});
    }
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
    std::unique_ptr<Mixture> mixture;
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
    return Term{&context, sum} + Term{&context, layer.mixture->pass(context, fed, pass, visit.choices)};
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

}  // namespace
}  // namespace ferrule::chronos

namespace ferrule {

std::unique_ptr<Model> make_chronos(const Config& config, const TensorTest& /*is_stored*/) {
  return std::make_unique<chronos::Chronos>(chronos::completed(config));
}

}  // namespace ferrule
