#include "nn/experts.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

enum Matrix : uint8_t { kGate, kUp, kDown };

ExpertLayout layout_of(const ExpertsShape& shape, Matrix matrix) {
  const ExpertFiles& files = shape.files;
  const bool down = matrix == kDown;
  const auto kind = static_cast<ExpertMatrix>(matrix);
  const int64_t parts = down ? 1 : shape.activation.parts();
  const char* published = down ? files.fused_down : files.fused_gate_up;
  return {.matrix = kind,
          .experts = shape.count,
          .outputs = down ? shape.hidden : shape.inner,
          .inputs = down ? shape.inner : shape.hidden,
          .fused = shape.block + "experts." + fused_leaf(kind, shape.activation.is_gated()),
          .part = matrix == kUp ? parts - 1 : 0,
          .parts = parts,
          .interleaved = files.interleaved,
          .transposed = files.transposed,
          .published_fused = published != nullptr ? shape.stored_block + published : "",
          .may_be_mxfp4 = files.may_be_mxfp4,
          .prefix = shape.stored_block + "experts.",
          .suffix = std::string(".") + files.matrices.at(matrix) + ".weight"};
}

// These two have the names and shapes of MLX's stacks.
Parameter stack_of(const ExpertsShape& shape, Matrix matrix, Owner owner) {
  const ExpertLayout layout = layout_of(shape, matrix);
  return {.role = Role::Experts,
          .slices = {{shape.stored_block + shape.files.stacks.at(matrix) + ".weight", shape.count * layout.outputs}},
          .width = layout.inputs,
          .stack = {shape.count},
          .experts = shape.count,
          .expert_layout = layout,
          .owner = owner};
}

Parameter biases_of(const ExpertsShape& shape, Matrix matrix, Owner owner) {
  ExpertLayout layout = layout_of(shape, matrix);
  layout.inputs = 1;
  layout.is_bias = true;
  layout.transposed = layout.may_be_mxfp4 = false;
  layout.published_fused = layout.fused += "_bias";
  layout.suffix = std::string(".") + shape.files.matrices.at(matrix) + ".bias";
  return {.role = Role::Bias,
          .slices = {{shape.stored_block + shape.files.stacks.at(matrix) + ".bias", shape.count * layout.outputs}},
          .stack = {shape.count},
          .spared = true,
          .expert_layout = layout,
          .owner = owner};
}

Weight row_range(const Weight& weight, int64_t first, int64_t count) {
  return {weight.value.row_range(first, count), weight.grad ? weight.grad.row_range(first, count) : Tensor{}};
}

}  // namespace

Experts::Experts(Parameters& parameters, const ExpertsShape& shape, Owner owner) : shape_(shape), owner_(owner) {
  const auto declare_each = [&](std::array<const Parameter*, 3>& declared, auto describe) {
    for (const Matrix matrix : {kGate, kUp, kDown}) {
      if (matrix != kGate || has_gate()) declared[matrix] = &parameters.emplace_back(describe(shape, matrix, owner));
    }
  };
  declare_each(matrices_, stack_of);
  if (shape.bias) declare_each(biases_, biases_of);
}

std::array<Experts::Projection, 2> Experts::projections() const {
  const auto describe = [](const ExpertLayout& layout) {
    return Projection{layout.fused, layout.inputs, layout.outputs, layout.parts};
  };
  return {describe(matrices_[kUp]->expert_layout), describe(matrices_[kDown]->expert_layout)};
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
                                          .expert_layout = {.interleaved = shape_.files.interleaved},
                                          .owner = owner_});
    adapters_[i] = {&a, &b, shapes[i]->scale};
  }
}

ops::ExpertWeights Experts::weights() const {
  const auto projection = [&](Matrix matrix) {
    ops::ExpertProjection own;
    const Parameter* base = matrices_[matrix];
    if (base == nullptr) return own;
    own.weight = base->weight;
    if (biases_[matrix] != nullptr) own.bias = biases_[matrix]->weight;
    if (const Adapter& adapter = adapters_[matrix == kDown ? 1 : 0]; adapter.a != nullptr) {
      own.lora_a = adapter.a->weight;
      own.lora_b = row_range(adapter.b->weight, base->expert_layout.part * base->rows(), base->rows());
      own.lora_scale = adapter.scale;
    }
    return own;
  };
  return {projection(kGate), projection(kUp), projection(kDown), matrices_[kDown]->store, shape_.activation};
}

}  // namespace ferrule
