#include "backend/cuda/schedule.h"

#include <algorithm>

#include "backend/cuda/kernels.h"
#include "core/error.h"

namespace ferrule::cuda {
namespace {

using Tensors = std::vector<Tensor>;

Tensors outputs_of(const kernel::Matmul& call) { return {call.c}; }
Tensors outputs_of(const kernel::Lora& call) { return {call.low, call.y}; }
Tensors outputs_of(const kernel::LoraBackward& call) {
  Tensors outputs = {call.dx, call.weights.da};
  for (const kernel::LoraSlice& slice : call.weights.slices) outputs.push_back(slice.db);
  return outputs;
}
Tensors outputs_of(const kernel::Zero& call) { return {call.out}; }
Tensors outputs_of(const kernel::Copy& call) { return {call.out}; }
Tensors outputs_of(const kernel::Add& call) { return {call.out}; }
Tensors outputs_of(const kernel::Dropout& call) { return {call.out}; }
Tensors outputs_of(const kernel::SwiGlu& call) { return {call.out}; }
Tensors outputs_of(const kernel::SwiGluBackward& call) { return {call.dgate_up}; }
Tensors outputs_of(const kernel::GatherRows& call) { return {call.out}; }
Tensors outputs_of(const kernel::ScatterAddRows& call) { return {call.table}; }
Tensors outputs_of(const kernel::SumRows& call) { return {call.total}; }
Tensors outputs_of(const kernel::MoveRows& call) { return {call.target}; }
Tensors outputs_of(const kernel::AddRmsNorm& call) { return {call.sum, call.y}; }
Tensors outputs_of(const kernel::AddRmsNormBackward& call) { return {call.dx, call.dweight}; }
Tensors outputs_of(const kernel::RopeTable& call) { return {call.rotation}; }
Tensors outputs_of(const kernel::NormRope& call) { return {call.out}; }
Tensors outputs_of(const kernel::NormRopeBackward& call) { return {call.dqk, call.dq_weight, call.dk_weight}; }
Tensors outputs_of(const kernel::Attention& call) { return {call.out, call.log_sum_exp}; }
Tensors outputs_of(const kernel::AttentionBackward& call) { return {call.dq, call.dk, call.dv}; }
Tensors outputs_of(const kernel::PagedAttention& call) { return {call.cache, call.out}; }
Tensors outputs_of(const kernel::RotateHeads& call) { return {call.x}; }
Tensors outputs_of(const kernel::LayerNorm& call) { return {call.y}; }
Tensors outputs_of(const kernel::HeadMatmul& call) { return {call.c}; }
Tensors outputs_of(const kernel::StoreKeyRows& call) { return {call.cache.rows}; }
Tensors outputs_of(const kernel::ChooseKeys& call) { return {call.chosen}; }
Tensors outputs_of(const kernel::LatentAttention& call) { return {call.out, call.log_sum_exp}; }
Tensors outputs_of(const kernel::LatentAttentionBackward& call) { return {call.dq, call.dkeys}; }
Tensors outputs_of(const kernel::Route& call) { return {call.experts, call.weights}; }
Tensors outputs_of(const kernel::RouteBackward& call) { return {call.dlogits}; }
Tensors outputs_of(const kernel::SortChoices& call) { return {call.offsets, call.tokens, call.places}; }
Tensors outputs_of(const kernel::GroupedMatmul& call) { return {call.c}; }
Tensors outputs_of(const kernel::GroupedOuterProduct& call) { return {call.dw}; }
Tensors outputs_of(const kernel::CombineChoices& call) { return {call.out}; }
Tensors outputs_of(const kernel::CombineChoicesBackward& call) { return {call.dsorted, call.dweights}; }
Tensors outputs_of(const kernel::TokenLogProbs& call) { return {call.logits, call.log_probs}; }
Tensors outputs_of(const kernel::Map& call) { return {call.out}; }
Tensors outputs_of(const kernel::SumColumns& call) { return {call.sums}; }
Tensors outputs_of(const kernel::Softmax& call) { return {call.out}; }
Tensors outputs_of(const kernel::MarkColumns& call) { return {call.out}; }
Tensors outputs_of(const kernel::NumberUnits& call) { return {call.units}; }
Tensors outputs_of(const kernel::DistilledScores& call) { return outputs_of(call.student); }
Tensors outputs_of(const kernel::SampleTokens& call) {
  return {call.tokens, call.log_probs, call.top_tokens, call.top_log_probs};
}
Tensors outputs_of(const kernel::SumSquares& call) { return {call.total}; }
Tensors outputs_of(const kernel::AdamW& call) { return {call.master, call.gradient, call.m, call.v, call.working}; }

Tensors outputs_of(const kernel::PackColumns& call) { return {call.inverse ? call.spread : call.packed}; }
Tensors outputs_of(const kernel::GatedRmsNorm& call) { return {call.y}; }
Tensors outputs_of(const kernel::GatedRmsNormBackward& call) { return {call.dx, call.dgate, call.dweight}; }
Tensors outputs_of(const kernel::CausalConv& call) { return {call.y, call.sequences.states}; }
Tensors outputs_of(const kernel::CausalConvBackward& call) { return {call.dx, call.dweight}; }
Tensors outputs_of(const kernel::GatedDelta& call) { return {call.out, call.sequences.states}; }
Tensors outputs_of(const kernel::GatedDeltaBackward& call) {
  return {call.dq, call.dk, call.dv, call.db, call.da, call.da_log, call.ddt_bias};
}

Tensors outputs_of_any(const Kernel& call) {
  return std::visit([](const auto& one) { return outputs_of(one); }, call);
}

Tensor as_tensor(std::span<std::byte> bytes) {
  return {bytes.data(), DType::U8, 1, std::ssize(bytes), std::ssize(bytes)};
}

template <class... Kinds>
bool is_one_of(const Kernel& call) {
  return (std::holds_alternative<Kinds>(call) || ...);
}

// Postponed work may follow a call that reads no weight's gradient, and writes nothing that the work uses.
bool may_overtake_postponed(const Context& context, const Kernel& call) {
  if (!is_one_of<kernel::AddRmsNormBackward, kernel::SwiGluBackward, kernel::AttentionBackward,
                 kernel::NormRopeBackward>(call)) {
    return false;
  }
  Tensors written = outputs_of_any(call);
  written.push_back(as_tensor(context.scratch.first(scratch_bytes_of(call))));
  return std::ranges::none_of(written, [&](const Tensor& tensor) { return context.is_postponed_operand(tensor); });
}

bool enqueue_pair(Context& context, const Kernel& first, const Kernel& second) {
  return std::visit(
      [&](const auto& one, const auto& other) {
        if constexpr (requires { enqueue_fused(context, one, other); }) {
          return enqueue_fused(context, one, other);
        } else {
          return false;
        }
      },
      first, second);
}

template <class First, class Second, class Third>
bool enqueue_triple(Context& context, std::span<const Kernel> calls) {
  return calls.size() >= 3 && is_one_of<First>(calls[0]) && is_one_of<Second>(calls[1]) && is_one_of<Third>(calls[2]) &&
         enqueue_fused(context, std::get<First>(calls[0]), std::get<Second>(calls[1]), std::get<Third>(calls[2]));
}

// Does the first few calls in one go if it can, and returns how many.
size_t enqueue_together(Context& context, std::span<const Kernel> calls) {
  if (enqueue_triple<kernel::Matmul, kernel::Lora, kernel::SwiGlu>(context, calls) ||
      enqueue_triple<kernel::SwiGluBackward, kernel::Matmul, kernel::LoraBackward>(context, calls)) {
    return 3;
  }
  return calls.size() >= 2 && enqueue_pair(context, calls[0], calls[1]) ? 2 : 0;
}

}  // namespace

size_t scratch_bytes_of(const Kernel& call) {
  return std::visit(
      [](const auto& one) -> size_t {
        if constexpr (requires { scratch_bytes(one); }) {
          return scratch_bytes(one);
        } else {
          return 0;
        }
      },
      call);
}

void enqueue_all(Context context, std::span<const Kernel> calls) {
  context.outputs.push_back(as_tensor(context.scratch));
  for (const Kernel& call : calls) {
    if (const size_t needed = scratch_bytes_of(call); needed > context.scratch.size()) {
      throw Error("a kernel needs {} of scratch memory, but was given {}", format_bytes(needed),
                  format_bytes(context.scratch.size()));
    }
    const Tensors outputs = outputs_of_any(call);
    context.outputs.insert(context.outputs.end(), outputs.begin(), outputs.end());
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    // A fused backward product looks after postponed work by itself.
    const bool may_postpone = i + 1 < calls.size() && is_one_of<kernel::LoraBackward>(calls[i + 1]);
    if (!may_postpone && !may_overtake_postponed(context, calls[i])) enqueue_postponed(context);
    if (const size_t done = enqueue_together(context, calls.subspan(i)); done > 0) {
      i += done - 1;
      continue;
    }
    if (may_postpone) enqueue_postponed(context);
    std::visit([&](const auto& call) { enqueue(context, call); }, calls[i]);
  }
  enqueue_postponed(context);
}

}  // namespace ferrule::cuda
