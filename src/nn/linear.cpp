#include "nn/linear.h"

#include <utility>

namespace ferrule {
namespace {

using Role = Parameter::Role;

Parameter* declare_joined(Parameters& parameters, Role role, const std::vector<Linear::Projection>& projections,
                          const char* suffix, int64_t width, Owner owner) {
  Parameter& parameter = parameters.emplace_back(Parameter{.role = role, .width = width, .owner = owner});
  for (const auto& [module, outputs] : projections) parameter.slices.push_back({module + suffix, outputs});
  return &parameter;
}

}  // namespace

std::string lora_a_name(const std::string& module) { return "base_model.model." + module + ".lora_A.weight"; }
std::string lora_b_name(const std::string& module) { return "base_model.model." + module + ".lora_B.weight"; }

Linear::Linear(Parameters& parameters, std::vector<Projection> projections, int64_t inputs, const LinearTraits& traits,
               size_t index, Owner owner)
    : projections_(std::move(projections)),
      inputs_(inputs),
      kind_(traits.kind),
      owner_(owner),
      scores_(traits.scores),
      dropout_site_(static_cast<uint32_t>(random_key(0, projections_.front().module))),
      index_(index) {
  if (traits.weightless) return;
  Parameter* weight = declare_joined(parameters, Role::Matrix, projections_, ".weight", inputs, owner);
  weight->spared = traits.scores || traits.spared;
  weight->decays = kind_ != LinearTraits::Kind::Frozen;
  weight->optional = kind_ == LinearTraits::Kind::Auxiliary;
  if (Parameter::Slice& slice = weight->slices.front(); !traits.stored_as.empty())
    slice.alias = std::exchange(slice.name, traits.stored_as + ".weight");
  weight_ = weight;
  if (traits.bias) bias_ = declare_joined(parameters, Role::Bias, projections_, ".bias", 1, owner);
}

void Linear::add_adapter(Parameters& parameters, const LoraChoice& choose, float dropout) {
  Parameter a{.role = Role::LoraA, .width = inputs_, .owner = owner_};
  int64_t first_output = 0;
  for (const auto& [module, outputs] : projections_) {
    if (const auto shape = choose(module)) {
      a.slices.push_back({lora_a_name(module), shape->rank, {}, module});
      parameters.push_back({.role = Role::LoraB,
                            .slices = {{lora_b_name(module), outputs, {}, module}},
                            .width = shape->rank,
                            .owner = owner_});
      adapted_.push_back({first_output, shape->scale, &parameters.back()});
    }
    first_output += outputs;
  }
  if (!adapted_.empty()) lora_a_ = &parameters.emplace_back(std::move(a));
  dropout_ = dropout;
}

ops::LinearWeights Linear::weights() const {
  ops::LinearWeights weights{
      .lora_dropout = dropout_, .dropout_site = dropout_site_, .index = index_, .float32_output = scores_};
  if (weight_ != nullptr) weights.weight = weight_->weight;
  if (bias_ != nullptr) weights.bias = bias_->weight;
  if (lora_a_ != nullptr) {
    kernel::LoraWeights& lora = weights.lora;
    lora.a = lora_a_->weight.value;
    lora.da = lora_a_->weight.grad;
    int64_t first_rank = 0;
    for (const auto& [first_output, scale, b] : adapted_) {
      lora.slices.at(lora.slice_count++) = {first_output, first_rank, scale, b->weight.value, b->weight.grad};
      first_rank += b->width;
    }
  }
  return weights;
}

}  // namespace ferrule
