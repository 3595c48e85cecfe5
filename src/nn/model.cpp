#include "nn/model.h"

#include <utility>

#include "core/error.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

constexpr size_t kMaxLayers = 4096;

}  // namespace

std::string layer_prefix(size_t layer) { return format_text("model.layers.{}.", layer); }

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

Model::Model(const Config& config, const StoredForm& stored)
    : layer_count_(read_layer_count(config)), kept_{0, layer_count_} {
  const auto declare_table = [&](Role role, const char* name, Owner::Part part) {
    return &parameters_.emplace_back(Parameter{.role = role,
                                               .slices = {{name, config.size("vocab_size")}},
                                               .width = config.size("hidden_size"),
                                               .owner = {part}});
  };
  embedding_ = declare_table(Role::Embedding, kEmbeddingName, Owner::Part::Embedding);
  if (!stored.has_head) return;
  head_ = config.flag("tie_word_embeddings", false) ? embedding_
                                                    : declare_table(Role::Matrix, kHeadName, Owner::Part::Head);
}

ops::OutputHead Model::head() const {
  if (head_ == nullptr) throw InputError("this model has no output head, so it only gives embeddings");
  return {head_->weight, table_adapters_.head(), logit_soft_cap_};
}

Var Model::forward(Context& context, const Batch& batch) const {
  return finish(context, run_layers(context, batch, embed(context, batch), 0, layer_count_));
}

std::vector<BorderPart> Model::border_before(size_t /*layer*/, DType /*dtype*/) const {
  throw InputError("this architecture's layers share weights, so it cannot be split over ranks; run it in one process");
}

bool Model::belongs_to(LayerSpan layers, Owner owner) const {
  if (owner.part == Owner::Part::Embedding) return layers.first == 0;
  if (owner.part == Owner::Part::Head) return layers.end == layer_count_;
  return owner.part == Owner::Part::Shared || (layers.first <= owner.layer && owner.layer < layers.end);
}

bool Model::belongs_to(LayerSpan layers, const Parameter& parameter) const {
  return belongs_to(layers, parameter.owner) || (&parameter == head_ && layers.end == layer_count_);
}

std::vector<MixerState> Model::states_of(LayerSpan layers) const {
  std::vector<MixerState> states = states_;
  for (MixerState& state : states) {
    if (state.last_layer < layers.first || state.layer >= layers.end) state.width = 0;
  }
  return states;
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

const Parameter* Model::declare(Parameter parameter) {
  parameter.owner = declaring_;
  return &parameters_.emplace_back(std::move(parameter));
}

const Linear* Model::declare_linear(std::vector<Linear::Projection> projections, int64_t inputs,
                                    const LinearTraits& traits) {
  return &linears_.emplace_back(parameters_, std::move(projections), inputs, traits, linears_.size(), declaring_);
}

const Experts* Model::declare_experts(const ExpertsShape& shape) {
  return &experts_.emplace_back(parameters_, shape, declaring_);
}

const Parameter* Model::declare_norm(const std::string& module, int64_t width, float offset) {
  return declare({.role = Role::Norm, .slices = {{module + ".weight", width}}, .offset = offset});
}

const Parameter* Model::declare_constant(const std::string& name, std::vector<float> values) {
  const auto size = static_cast<int64_t>(values.size());
  return &parameters_.emplace_back(
      Parameter{.role = Role::Constant, .slices = {{name, size}}, .constant = std::move(values)});
}

size_t Model::declare_state(MixerState state, const std::string& shared_name) {
  const size_t index =
      shared_name.empty() ? states_.size() : shared_states_.try_emplace(shared_name, states_.size()).first->second;
  state.layer = declaring_.layer;
  if (index == states_.size()) states_.push_back(state);
  states_[index].last_layer = declaring_.layer;
  return index;
}

}  // namespace ferrule
