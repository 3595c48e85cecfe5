#include "backend/cuda/recurrent/delta_chunks.cuh"

// The gradients of a, b, a_log and dt_bias, with a warp for each span and value head, and two tokens in each lane.
namespace ferrule::cuda {
namespace {

constexpr int kWarps = 8;
// db = exp(-b) * dv_u. This keeps the factor finite where dv_u has long been 0.
constexpr float kLargestExponent = 80;

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    gate_gradients_kernel(kernel::GatedDeltaBackward call, BackwardScratch scratch, int heads) {
  begin_kernel();
  const kernel::GatedDelta& forward = call.forward;
  const int index = blockIdx.x * kWarps + uniform_warp_index();
  const int span = index / heads;
  const int head = index % heads;
  if (span >= scratch.spans) return;
  const SpanTerms& terms = scratch.terms[index];
  const SpanDecays& decays = scratch.decays[index];
  const int lane = lane_index();
  const int first = span * kSpan + 2 * lane;
  float net[2];
  float written[2];
  float dv_u[2];
  int start[2];
  float a[2];
  float b[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    net[i] = terms.net[2 * lane + i];
    written[i] = terms.written[2 * lane + i];
    dv_u[i] = terms.dv_u[2 * lane + i];
    start[i] = decays.start[2 * lane + i];
    a[i] = first + i < forward.v.rows ? load<T, 1>(forward.a, first + i, head)[0] : 0;
    b[i] = first + i < forward.v.rows ? load<T, 1>(forward.b, first + i, head)[0] : 0;
  }
  const float carried = terms.carried * decays.read[kSpan - 1];
  const DecayRule rule(forward, head);

  const Floats<2> dlog_decays = log_decay_gradients(net, written, start, carried);

  float da_log = 0;
  float ddt_bias = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (first + i >= forward.v.rows) continue;
    const float dlog_decay = dlog_decays[i];
    const float da = dlog_decay * rule.slope(a[i]);
    da_log += dlog_decay * rule.log_decay(a[i]);
    ddt_bias += da;
    *at<T>(call.da, first + i, head) = static_cast<T>(da);
    *at<T>(call.db, first + i, head) = static_cast<T>(dv_u[i] * __expf(fminf(-b[i], kLargestExponent)));
  }
  scratch.parts.put(span, head, da_log, ddt_bias);
}

}  // namespace

void enqueue_gate_gradients(Context& context, const kernel::GatedDeltaBackward& call, const BackwardScratch& scratch) {
  const int heads = static_cast<int>(call.forward.value_heads());
  const Grid grid{blocks(ceil_div<int64_t>(scratch.spans * heads, kWarps)), kWarps * kWarp};
  with_half(call.dout.dtype,
            [&]<class T>(T) { launch(context, gate_gradients_kernel<T>, grid, call, scratch, heads); });
  scratch.parts.add_to(context, call);
}

}  // namespace ferrule::cuda
