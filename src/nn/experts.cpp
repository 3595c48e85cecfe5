#include "nn/experts.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

enum Matrix : uint8_t { kGate, kUp, kDown };

ExpertLayout layout_of(const ExpertsShape& shape, Matrix matrix) {
  const bool down = matrix == kDown;
  const char* published = down ? shape.files.fused_down : shape.files.fused_gate_up;
  return {.fused = shape.block + (down ? "experts.down_proj" : "experts.gate_up_proj"),
          .part = matrix == kUp ? 1 : 0,
          .parts = down ? 1 : 2,
          .published_fused = published != nullptr ? shape.stored_block + published : "",
          .prefix = shape.stored_block + "experts.",
          .suffix = std::string(".") + shape.files.matrices.at(matrix) + ".weight"};
}

// It has the name and shape of MLX's stack.
const Parameter* declare_stack(Parameters& parameters, const ExpertsShape& shape, Matrix matrix, Owner owner) {
  const std::string name = shape.stored_block + "switch_mlp." + ExpertFiles().matrices.at(matrix) + ".weight";
  return &parameters.emplace_back(
      Parameter{.role = Role::Experts,
                .slices = {{name, shape.count * (matrix == kDown ? shape.hidden : shape.inner)}},
                .width = matrix == kDown ? shape.inner : shape.hidden,
                .stack = {shape.count},
                .experts = shape.count,
                .expert_layout = layout_of(shape, matrix),
                .owner = owner});
}

Weight row_range(const Weight& weight, int64_t first, int64_t count) {
  return {weight.value.row_range(first, count), weight.grad ? weight.grad.row_range(first, count) : Tensor{}};
}

}  // namespace

Experts::Experts(Parameters& parameters, const ExpertsShape& shape, Owner owner)
    : shape_(shape),
      owner_(owner),
      gate_(declare_stack(parameters, shape, kGate, owner)),
      up_(declare_stack(parameters, shape, kUp, owner)),
      down_(declare_stack(parameters, shape, kDown, owner)) {}

std::array<Experts::Projection, 2> Experts::projections() const {
  return {Projection{gate_->expert_layout.fused, shape_.hidden, shape_.inner, 2},
          Projection{down_->expert_layout.fused, shape_.inner, shape_.hidden, 1}};
}

void Experts::add_adapter(Parameters& parameters, const LoraChoice& choose) {
  const std::array both = projections();
  const std::array shapes = {choose(both[0].module), choose(both[1].module)};
  for (size_t i = 0; i < both.size(); ++i) {
    if (!shapes[i]) continue;
    const auto& [module, inputs, outputs, parts] = both[i];
    const int64_t rank = shapes[i]->rank;
    // PEFT wraps the experts once for each adapted projection, and names the tensors after the wrappers.
    const std::string wrapper = shape_.block + (i == 0 && shapes[1] ? "experts.base_layer" : "experts");
    const Parameter& a =
        parameters.emplace_back(Parameter{.role = Role::LoraA,
                                          .slices = {{lora_a_name(wrapper), count() * rank, {}, module}},
                                          .width = inputs,
                                          .owner = owner_});
    const Parameter& b =
        parameters.emplace_back(Parameter{.role = Role::LoraB,
                                          .slices = {{lora_b_name(wrapper), parts * count() * outputs, {}, module}},
                                          .width = rank,
                                          .stack = {parts, count()},
                                          .owner = owner_});
    adapters_[i] = {&a, &b, shapes[i]->scale};
  }
}

ops::ExpertWeights Experts::weights() const {
  const auto adapted = [](const Parameter& base, const Adapter& adapter, int64_t part) -> ops::ExpertProjection {
    if (adapter.a == nullptr) return {base.weight};
    return {base.weight, adapter.a->weight, row_range(adapter.b->weight, part * base.rows(), base.rows()),
            adapter.scale};
  };
  return {adapted(*gate_, adapters_[0], 0), adapted(*up_, adapters_[0], 1), adapted(*down_, adapters_[1], 0),
          gate_->store};
}

}  // namespace ferrule
