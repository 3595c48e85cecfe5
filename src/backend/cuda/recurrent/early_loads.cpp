#include <algorithm>

#include "backend/cuda/recurrent/recurrent.h"

namespace ferrule::cuda {
namespace {

// Whether only one call of the list writes the states. Those of other layers may lie in the gaps between their rows.
bool has_one_writer(const Context& context, const Tensor& states) {
  const auto bytes = [](const Tensor& tensor, int64_t count) {
    return count * static_cast<int64_t>(size_of(tensor.dtype));
  };
  const int64_t pitch = bytes(states, states.stride);
  return 1 == std::ranges::count_if(context.outputs, [&](const Tensor& other) {
           if (!overlap(other, states)) return false;
           if (pitch == 0 || bytes(other, other.stride) != pitch) return true;
           const int64_t shift = ((other.data - states.data) % pitch + pitch) % pitch;
           return shift < bytes(states, states.cols) || shift + bytes(other, other.cols) > pitch;
         });
}

}  // namespace

bool may_load_early(const Context& context, const kernel::Recurrence& sequences) {
  return !sequences.states || (has_one_writer(context, sequences.states) && context.is_constant(sequences.positions) &&
                               context.is_constant(sequences.offsets) && context.is_constant(sequences.sources) &&
                               context.is_constant(sequences.targets));
}

bool may_load_early(const Context& context, const kernel::CausalConv& call) {
  return may_load_early(context, call.sequences) && context.is_constant(call.weight) && context.is_constant(call.bias);
}

}  // namespace ferrule::cuda
