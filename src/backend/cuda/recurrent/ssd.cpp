#include "backend/cuda/recurrent/ssd.h"

#include "backend/cuda/kernels.h"
#include "core/error.h"

namespace ferrule::cuda {
namespace {

bool has_tuned_shape(const kernel::SelectiveScan& call) {
  return is_half(call.x.dtype) && call.state_dim == kTunedStateDim &&
         (call.head_dim() == kNarrowSsdHead || call.head_dim() == kWideSsdHead);
}

bool is_tuned(const kernel::SelectiveScan& call) {
  return has_tuned_shape(call) && packed(call.x, call.b, call.c, call.out) &&
         reinterpret_cast<uintptr_t>(call.sequences.states.data) % 16 == 0;
}

bool is_tuned(const kernel::SelectiveScanBackward& call) {
  const kernel::SelectiveScan& forward = call.forward;
  return has_tuned_shape(forward) && packed(forward.x, forward.b, forward.c, call.dout, call.dx, call.db, call.dc);
}

bool is_decoding(const kernel::SelectiveScan& call) { return call.sequences.states && call.sequences.max_queries == 1; }

std::string why_plain(const kernel::SelectiveScan& call) {
  const std::string start = "Mamba-2 runs token by token, since its tensor-core kernels need ";
  if (!is_half(call.x.dtype)) return start + "bfloat16 or float16";
  if (has_tuned_shape(call)) return start + "rows that are aligned to 16 bytes";
  return start + format_text("heads of {} or {} and a state of {}, and this model has {} and {}", kNarrowSsdHead,
                             kWideSsdHead, kTunedStateDim, call.head_dim(), call.state_dim);
}

}  // namespace

std::string slow_path(const kernel::SelectiveScan& call) { return is_tuned(call) ? "" : why_plain(call); }
std::string slow_path(const kernel::SelectiveScanBackward& call) {
  return is_tuned(call) ? "" : why_plain(call.forward);
}

size_t scratch_bytes(const kernel::SelectiveScan& call) {
  return has_tuned_shape(call) && !is_decoding(call) ? chunked_ssd_bytes(call) : 0;
}

size_t scratch_bytes(const kernel::SelectiveScanBackward& call) {
  return is_tuned(call) ? chunked_ssd_bytes(call) : plain_ssd_bytes(call);
}

// A sequence of one row takes the step's kernel in any batch, so its bits do not depend on the others.
void enqueue(Context& context, const kernel::SelectiveScan& call) {
  if (!is_tuned(call)) return enqueue_plain_ssd(context, call);
  if (call.sequences.states) enqueue_ssd_step(context, call);
  if (!is_decoding(call)) enqueue_chunked_ssd(context, call);
}

void enqueue(Context& context, const kernel::SelectiveScanBackward& call) {
  is_tuned(call) ? enqueue_chunked_ssd(context, call) : enqueue_plain_ssd(context, call);
}

}  // namespace ferrule::cuda
