#include "backend/cuda/schedule.h"

#include <algorithm>

#include "backend/cuda/experts/experts.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/matmul/few_rows.h"
#include "backend/cuda/norm.h"
#include "backend/cuda/recurrent/recurrent.h"
#include "backend/outputs.h"
#include "core/error.h"

namespace ferrule::cuda {
namespace {

using Tensors = std::vector<Tensor>;

Tensor as_tensor(std::span<std::byte> bytes) {
  return {bytes.data(), DType::U8, 1, std::ssize(bytes), std::ssize(bytes)};
}

template <class... Kinds>
bool is_one_of(const Kernel& call) {
  return (std::holds_alternative<Kinds>(call) || ...);
}

// Postponed work may follow a call that reads no weight's gradient, and writes nothing that the work uses.
bool may_overtake_postponed(const Context& context, const Kernel& call) {
  if (const auto* add = std::get_if<kernel::Add>(&call)) {
    if (context.is_postponed_operand(add->a) || context.is_postponed_operand(add->b)) return false;
  } else if (!is_one_of<kernel::AddRmsNormBackward, kernel::ActivateBackward, kernel::AttentionBackward,
                        kernel::NormRopeBackward, kernel::GatedRmsNormBackward, kernel::GatedDeltaBackward,
                        kernel::CausalConvBackward, kernel::GatedGroupNormBackward, kernel::SelectiveScanBackward>(
                 call)) {
    return false;
  }
  Tensors written = outputs_of(call);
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
  if (const size_t done = enqueue_sibling_products(context, calls); done > 0) return done;
  if (enqueue_triple<kernel::Matmul, kernel::Lora, kernel::Activate>(context, calls) ||
      enqueue_triple<kernel::CausalConv, kernel::GatedDelta, kernel::GatedRmsNorm>(context, calls) ||
      enqueue_triple<kernel::Map, kernel::CausalConv, kernel::Map>(context, calls) ||
      enqueue_triple<kernel::ActivateBackward, kernel::Matmul, kernel::LoraBackward>(context, calls)) {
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
    const Tensors outputs = outputs_of(call);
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
