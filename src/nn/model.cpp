#include "nn/model.h"

#include <charconv>
#include <utility>

#include "core/error.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

constexpr size_t kMaxLayers = 4096;

}  // namespace

std::optional<size_t> layer_of(std::string_view name) {
  constexpr std::string_view kLayers = "model.layers.";
  const size_t place = name.find(kLayers);
  if (place == std::string_view::npos) return std::nullopt;
  size_t layer = 0;
  std::from_chars(name.data() + place + kLayers.size(), name.data() + name.size(), layer);
  return layer;
}

size_t read_layer_count(const Config& config) {
  const auto count = static_cast<size_t>(config.size("num_hidden_layers"));
  if (count > kMaxLayers) config.refuse("num_hidden_layers", "but at most 4096 are supported");
  return count;
}

int64_t read_cluster_count(const Config& config, const Routing& routing) {
  const int64_t count = config.count("cluster_locality_clusters", 0);
  if (count > routing.experts) config.refuse("cluster_locality_clusters", "but there are fewer experts");
  return count > 0 ? count : ceil_div(routing.experts, 2 * routing.rule.chosen);
}

Model::Model(const Config& config) : layer_count_(read_layer_count(config)), kept_{0, layer_count_} {
  const auto declare_table = [&](Role role, const char* name) {
    return &parameters_.emplace_back(
        Parameter{.role = role, .slices = {{name, config.size("vocab_size")}}, .width = config.size("hidden_size")});
  };
  embedding_ = declare_table(Role::Embedding, kEmbeddingName);
  head_ = config.flag("tie_word_embeddings", false) ? embedding_ : declare_table(Role::Matrix, kHeadName);
}

Var Model::forward(Context& context, const Batch& batch) const {
  return finish(context, run_layers(context, batch, embed(context, batch), 0, layer_count_));
}

std::vector<BorderPart> Model::border_before(size_t /*layer*/, DType /*dtype*/) const {
  throw InputError("this architecture's layers share weights, so it cannot be split over ranks; run it in one process");
}

bool Model::belongs_to(LayerSpan layers, std::string_view name) const {
  const auto layer = layer_of(name);
  return layer ? layers.first <= *layer && *layer < layers.end : layers.end == layer_count_;
}

bool Model::belongs_to(LayerSpan layers, const Parameter& parameter) const {
  if (parameter.role == Role::Constant || (&parameter == embedding_ && layers.first == 0)) return true;
  // The first stage and the last may share an adapter of the embedding.
  if (parameter.is_adapter() && !layer_of(parameter.slices.front().name)) return true;
  return (&parameter != embedding_ || head_is_tied()) && belongs_to(layers, parameter.slices.front().name);
}

bool Model::belongs_to(LayerSpan layers, const Linear& linear) const {
  return belongs_to(layers, linear.projections().front().module);
}

std::vector<MixerState> Model::states_of(LayerSpan layers) const {
  std::vector<MixerState> states = states_;
  for (MixerState& state : states) {
    if (state.layer < layers.first || state.layer >= layers.end) state.width = 0;
  }
  return states;
}

std::vector<std::string> Model::linear_modules() const {
  std::vector<std::string> modules;
  for (const Linear& linear : linears_) {
    for (const auto& projection : linear.projections()) modules.push_back(projection.module);
  }
  return modules;
}

void Model::add_adapter(const LoraChoice& choose, float dropout, const TableChoices& tables) {
  for (Linear& linear : linears_) linear.add_adapter(parameters_, choose, dropout);
  for (Experts& experts : experts_) experts.add_adapter(parameters_, choose);
  table_adapters_ = {parameters_, tables, vocab_size(), hidden_size(), dropout};
}

Var Model::look_up(Context& context, const Batch& batch, DType dtype) const {
  const Var embedded = ops::embedding(context, batch.ids, embedding_->weight, dtype);
  return ops::adapt_embedding(context, embedded, batch.ids, table_adapters_.embedding());
}

const Linear* Model::declare_linear(std::vector<Linear::Projection> projections, int64_t inputs,
                                    const LinearTraits& traits) {
  return &linears_.emplace_back(parameters_, std::move(projections), inputs, traits, linears_.size());
}

const Parameter* Model::declare_norm(const std::string& module, int64_t width) {
  return &parameters_.emplace_back(Parameter{.role = Role::Norm, .slices = {{module + ".weight", width}}});
}

const Parameter* Model::declare_constant(const std::string& name, std::vector<float> values) {
  const auto size = static_cast<int64_t>(values.size());
  return &parameters_.emplace_back(
      Parameter{.role = Role::Constant, .slices = {{name, size}}, .constant = std::move(values)});
}

size_t Model::declare_state(MixerState state) {
  state.layer = declared_layer_;
  states_.push_back(state);
  return states_.size() - 1;
}

}  // namespace ferrule
