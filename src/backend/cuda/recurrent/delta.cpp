#include "backend/cuda/recurrent/delta.h"

#include "backend/cuda/kernels.h"
#include "core/error.h"

namespace ferrule::cuda {
namespace {

bool has_tuned_shape(const kernel::GatedDelta& call) {
  return is_half(call.v.dtype) && call.key_dim == kTunedDeltaDim && call.value_dim() == kTunedDeltaDim;
}

bool is_tuned(const kernel::GatedDelta& call) {
  return has_tuned_shape(call) && packed(call.q, call.k, call.v, call.out) &&
         reinterpret_cast<uintptr_t>(call.sequences.states.data) % 16 == 0;
}

bool is_tuned(const kernel::GatedDeltaBackward& call) {
  const kernel::GatedDelta& forward = call.forward;
  return has_tuned_shape(forward) && packed(forward.q, forward.k, forward.v, call.dout, call.dq, call.dk, call.dv);
}

bool is_decoding(const kernel::GatedDelta& call) { return call.sequences.states && call.sequences.max_queries == 1; }

// Whether the step's kernel writes every row, as the calls that it absorbs must.
bool is_whole_step(const kernel::GatedDelta& call) {
  return is_tuned(call) && is_decoding(call) && call.sequences.sources.cols == call.v.rows;
}

std::string why_plain(const kernel::GatedDelta& call) {
  const std::string start = "Gated DeltaNet runs token by token, since its tensor-core kernels need ";
  if (!is_half(call.v.dtype)) return start + "bfloat16 or float16";
  if (has_tuned_shape(call)) return start + "rows that are aligned to 16 bytes";
  return start + format_text("heads of {}, and this model's keys have {} and its values {}", kTunedDeltaDim,
                             call.key_dim, call.value_dim());
}

}  // namespace

std::string slow_path(const kernel::GatedDelta& call) { return is_tuned(call) ? "" : why_plain(call); }
std::string slow_path(const kernel::GatedDeltaBackward& call) { return is_tuned(call) ? "" : why_plain(call.forward); }

size_t scratch_bytes(const kernel::GatedDelta& call) {
  return has_tuned_shape(call) && !is_decoding(call) ? chunked_delta_bytes(call) : 0;
}

size_t scratch_bytes(const kernel::GatedDeltaBackward& call) {
  return is_tuned(call) ? chunked_delta_bytes(call) : plain_delta_bytes(call);
}

// A sequence of one row takes the step's kernel in any batch, so its bits do not depend on the others.
void enqueue(Context& context, const kernel::GatedDelta& call) {
  if (!is_tuned(call)) return enqueue_plain_delta(context, call);
  if (call.sequences.states) enqueue_delta_step(context, {}, call, {});
  if (!is_decoding(call)) enqueue_chunked_delta(context, call);
}

void enqueue(Context& context, const kernel::GatedDeltaBackward& call) {
  is_tuned(call) ? enqueue_chunked_delta(context, call) : enqueue_plain_delta(context, call);
}

bool enqueue_fused(Context& context, const kernel::GatedDelta& first, const kernel::GatedRmsNorm& second) {
  if (!is_whole_step(first) || !step_absorbs(first, second)) return false;
  enqueue_delta_step(context, {}, first, second);
  return true;
}

bool enqueue_fused(Context& context, const kernel::CausalConv& first, const kernel::GatedDelta& second,
                   const kernel::GatedRmsNorm& third) {
  if (!is_whole_step(second) || !step_absorbs(context.gpu, first, second, third)) return false;
  enqueue_delta_step(context, first, second, third);
  return true;
}

}  // namespace ferrule::cuda
