#include "backend/cuda/latent/latent.cuh"

// A warp for each head of each token, one key at a time.
namespace ferrule::cuda::latent {
namespace {

constexpr int kWarps = 4;
constexpr int kLaneCols = kernel::kMaxLatentWidth / kWarp;

Grid grid_of(const Plan& plan) { return {blocks(plan.call.q.rows, ceil_div(plan.heads, kWarps)), kWarps * kWarp}; }

__device__ int own_head() { return blockIdx.y * kWarps + warp_index(); }

// Calls body(i, col) for the lane's share of the columns.
template <class Body>
__device__ void for_each_col(int cols, Body body) {
#pragma unroll
  for (int i = 0; i < kLaneCols; ++i) {
    if (const int col = i * kWarp + lane_index(); col < cols) body(i, col);
  }
}

template <class T>
__device__ float dot(const T* a, const T* b, int cols) {
  float sum = 0;
  for (int col = lane_index(); col < cols; col += kWarp) sum += static_cast<float>(a[col]) * static_cast<float>(b[col]);
  return reduce_lanes(sum);
}

template <class T>
__global__ void plain_latent_attention_kernel(Plan plan) {
  begin_kernel();
  const kernel::LatentAttention& call = plan.call;
  const int head = own_head();
  if (head >= plan.heads) return;
  const TokenKeys keys(call.keys, blockIdx.x, call.chosen);
  const T* q = at<T>(call.q, blockIdx.x, head * plan.width);
  float sums[kLaneCols] = {};
  float largest = -FLT_MAX;
  float divisor = 0;
  for (int key = 0; key < keys.size; ++key) {
    const T* row = at<T>(call.keys.rows, keys.row(key));
    const float score = call.scale * dot(q, row, plan.width);
    const float next = fmaxf(largest, score);
    const float fade = expf(largest - next);
    const float weight = expf(score - next);
    for_each_col(plan.values,
                 [&](int i, int col) { sums[i] = sums[i] * fade + weight * static_cast<float>(row[col]); });
    divisor = divisor * fade + weight;
    largest = next;
  }
  T* out = at<T>(call.out, blockIdx.x, head * plan.values);
  for_each_col(plan.values, [&, factor = 1 / divisor](int i, int col) { out[col] = static_cast<T>(sums[i] * factor); });
  if (call.log_sum_exp.data != nullptr && lane_index() == 0) {
    *at<float>(call.log_sum_exp, blockIdx.x, head) = largest + logf(divisor);
  }
}

template <class T>
__global__ void plain_latent_backward_kernel(kernel::LatentAttentionBackward call, Plan plan) {
  begin_kernel();
  const kernel::LatentAttention& forward = call.forward;
  const int head = own_head();
  if (head >= plan.heads) return;
  const TokenKeys keys(forward.keys, blockIdx.x, forward.chosen);
  const T* q = at<T>(forward.q, blockIdx.x, head * plan.width);
  const T* dout = at<T>(call.dout, blockIdx.x, head * plan.values);
  const float mean = dot(dout, at<T>(forward.out, blockIdx.x, head * plan.values), plan.values);
  const float log_divisor = *at<float>(forward.log_sum_exp, blockIdx.x, head);
  float sums[kLaneCols] = {};
  for (int key = 0; key < keys.size; ++key) {
    const T* row = at<T>(forward.keys.rows, keys.row(key));
    float* drow = at<float>(call.dkeys, keys.row(key));
    const float weight = expf(forward.scale * dot(q, row, plan.width) - log_divisor);
    const float dscore = forward.scale * weight * (dot(dout, row, plan.values) - mean);
    for_each_col(plan.width, [&](int i, int col) { sums[i] += dscore * static_cast<float>(row[col]); });
    for (int col = lane_index(); col < plan.width; col += kWarp) {
      const float as_value = col < plan.values ? weight * static_cast<float>(dout[col]) : 0;
      atomicAdd(drow + col, dscore * static_cast<float>(q[col]) + as_value);
    }
  }
  T* dq = at<T>(call.dq, blockIdx.x, head * plan.width);
  for_each_col(plan.width, [&](int i, int col) { dq[col] = static_cast<T>(sums[i]); });
}

}  // namespace

void attend_plainly(Context& context, const Plan& plan) {
  with_float(plan.call.q.dtype,
             [&]<class T>(T) { launch(context, plain_latent_attention_kernel<T>, grid_of(plan), plan); });
}

void attend_plainly(Context& context, const kernel::LatentAttentionBackward& call) {
  const Plan plan(call.forward);
  with_float(call.dq.dtype,
             [&]<class T>(T) { launch(context, plain_latent_backward_kernel<T>, grid_of(plan), call, plan); });
}

}  // namespace ferrule::cuda::latent
