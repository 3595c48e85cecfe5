#include "nn/experts.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

const Parameter* declare_stack(Parameters& parameters, const ExpertsShape& shape, const char* name, int64_t inputs,
                               int64_t outputs) {
  return &parameters.emplace_back(Parameter{.role = Role::Experts,
                                            .slices = {{shape.stored_as + name, shape.count * outputs}},
                                            .width = inputs,
                                            .stack = {shape.count},
                                            .experts = shape.count});
}

Weight row_range(const Weight& weight, int64_t first, int64_t count) {
  return {weight.value.row_range(first, count), weight.grad ? weight.grad.row_range(first, count) : Tensor{}};
}

}  // namespace

Experts::Experts(Parameters& parameters, const ExpertsShape& shape)
    : shape_(shape),
      gate_(declare_stack(parameters, shape, ".gate_proj.weight", shape.hidden, shape.inner)),
      up_(declare_stack(parameters, shape, ".up_proj.weight", shape.hidden, shape.inner)),
      down_(declare_stack(parameters, shape, ".down_proj.weight", shape.inner, shape.hidden)) {}

std::array<Experts::Projection, 2> Experts::projections() const {
  return {Projection{shape_.module + ".gate_up_proj", shape_.hidden, shape_.inner, 2},
          Projection{shape_.module + ".down_proj", shape_.inner, shape_.hidden, 1}};
}

void Experts::add_adapter(Parameters& parameters, const LoraChoice& choose) {
  const std::array both = projections();
  const std::array shapes = {choose(both[0].module), choose(both[1].module)};
  for (size_t i = 0; i < both.size(); ++i) {
    if (!shapes[i]) continue;
    const auto& [module, inputs, outputs, parts] = both[i];
    const int64_t rank = shapes[i]->rank;
    // PEFT wraps the experts once for each adapted projection, and names the tensors after the wrappers.
    const std::string wrapper = shape_.module + (i == 0 && shapes[1] ? ".base_layer" : "");
    const Parameter& a = parameters.emplace_back(Parameter{
        .role = Role::LoraA, .slices = {{lora_a_name(wrapper), count() * rank, {}, module}}, .width = inputs});
    const Parameter& b =
        parameters.emplace_back(Parameter{.role = Role::LoraB,
                                          .slices = {{lora_b_name(wrapper), parts * count() * outputs, {}, module}},
                                          .width = rank,
                                          .stack = {parts, count()}});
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
