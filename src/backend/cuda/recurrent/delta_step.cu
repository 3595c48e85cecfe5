#include "backend/cuda/recurrent/conv.cuh"
#include "backend/cuda/recurrent/delta.cuh"
#include "backend/cuda/recurrent/gated_norm.cuh"
#include "backend/cuda/tiles.cuh"

// One token of Gated DeltaNet for each sequence, in one pass over its state. A block holds a head's state in registers,
// so it can also do the convolution before it and the norm after it, and it loads the state while earlier kernels still
// run.
namespace ferrule::cuda {
namespace {

constexpr int kDim = kTunedDeltaDim;
constexpr int kWarps = 8;
constexpr int kRows = kDim / kWarps;  // of the state, for each warp
constexpr int kCols = kDim / kWarp;   // for each lane
constexpr int kInputs = 2;            // elements of q, k or v, for each thread that has any
constexpr int kInputThreads = kDim / kInputs;
constexpr int kMaxCluster = 8;

struct Step {
  kernel::CausalConv conv;  // optional, as is the norm
  kernel::GatedDelta delta;
  kernel::GatedRmsNorm norm;
  int group = 0;
  int taps = 0;
  bool loads_early = false;  // no other call of the list writes the states, the weights or the sequences' tables
};

// The value heads of a key head form a cluster. All read the convolution's state of its q and k before one replaces it.
__device__ void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

__device__ void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 2) delta_step_kernel(Step step) {
  __shared__ alignas(16) float inputs[3][kDim];        // q, k and v
  __shared__ Floats<kCols> partial[2][kWarps][kWarp];  // each warp's share of S' q and S' k
  __shared__ alignas(16) T out[kDim];
  release_successor();
  if (!step.loads_early) wait_for_predecessor();
  const kernel::GatedDelta& delta = step.delta;
  const kernel::Recurrence& sequences = delta.sequences;
  const int heads = static_cast<int>(delta.b.cols);
  const int head = blockIdx.x % heads;
  const int sequence = blockIdx.x / heads;
  const int lane = lane_index();
  const int row = int_at(sequences.offsets, sequence);
  if (int_at(sequences.offsets, sequence + 1) != row + 1) return wait_for_predecessor();

  const int corner = (head * kDim + warp_index() * kRows) * kDim + lane * kCols;
  const float* source = source_state(sequences, sequence) + corner;
  float* target = target_state(sequences, sequence) + corner;
  const bool has_past = int_at(sequences.positions, row) != 0;
  Floats<kCols> state[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) state[i] = has_past ? read_pack<kCols>(source + i * kDim) : Floats<kCols>{};

  const int part = threadIdx.x / kInputThreads;
  const int element = threadIdx.x % kInputThreads * kInputs;
  const bool has_input = part < 3;
  const bool owns_input = part == 2 || (has_input && head % step.group == 0);
  const int key_col = head / step.group * kDim + element;
  T* input = part == 0   ? at<T>(delta.q, row, key_col)
             : part == 1 ? at<T>(delta.k, row, key_col)
                         : at<T>(delta.v, row, head * kDim + element);
  const bool convolves = step.conv.x.data != nullptr;
  const int channel = convolves ? static_cast<int>(input - at<T>(step.conv.y, row)) : 0;
  ConvStep<T, kInputs> convolution;
  if (convolves && has_input) convolution.read(step.conv, step.taps, sequence, channel, has_past);
  float* conv_target = convolves ? target_state(step.conv.sequences, sequence) + channel : nullptr;
  const bool in_cluster = convolves && step.group > 1;
  if (in_cluster) arrive_in_cluster();
  const bool norms = step.norm.x.data != nullptr && warp_index() == 0;
  const int norm_col = lane % (kDim / kPack) * kPack;
  const auto weight = norms ? read_pack<kPack>(at<T>(step.norm.weight, 0, norm_col)) : Pack<T, kPack>{};
  const DecayRule rule(delta, head);
  if (step.loads_early) wait_for_predecessor();

  const T a = *at<T>(delta.a, row, head);
  const T b = *at<T>(delta.b, row, head);
  const auto gate = norms ? read_pack<kPack>(at<T>(step.norm.gate, row, head * kDim + norm_col)) : Pack<T, kPack>{};
  if (has_input) {
    const auto values = convolves ? convolution.apply(step.conv, load<T, kInputs>(step.conv.x, row, channel))
                                  : read_pack<kInputs>(input);
    if (convolves && owns_input) *reinterpret_cast<Pack<T, kInputs>*>(input) = values;
    store(&inputs[part][element], widened(values));
  }
  const float decay = expf(rule.log_decay(static_cast<float>(a)));
  const float beta = sigmoid_for<T>(static_cast<float>(b));
  __syncthreads();

  const float* own_q = &inputs[0][warp_index() * kRows];
  const float* own_k = &inputs[1][warp_index() * kRows];
  Floats<kCols> by_q{};
  Floats<kCols> by_k{};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    for (int c = 0; c < kCols; ++c) {
      by_q[c] += state[i][c] * own_q[i];
      by_k[c] += state[i][c] * own_k[i];
    }
  }
  partial[0][warp_index()][lane] = by_q;
  partial[1][warp_index()][lane] = by_k;
  const auto dot = [&](int first, int second) {
    const auto left = read_pack<kCols>(&inputs[first][lane * kCols]);
    const auto right = read_pack<kCols>(&inputs[second][lane * kCols]);
    float sum = 0;
    for (int c = 0; c < kCols; ++c) sum += left[c] * right[c];
    return reduce_lanes(sum);
  };
  const float query_factor = inverse_norm(dot(0, 0)) * kTunedQueryScale;
  const float key_factor = inverse_norm(dot(1, 1));
  const float q_k = dot(0, 1);
  __syncthreads();

  const auto total = [&](int which) {
    Floats<kCols> sum{};
    for (int warp = 0; warp < kWarps; ++warp) {
      const Floats<kCols> term = partial[which][warp][lane];
      for (int c = 0; c < kCols; ++c) sum[c] += term[c];
    }
    return sum;
  };
  Floats<kCols> u = total(1);  // times the key's factor
  for (int c = 0; c < kCols; ++c) u[c] = beta * key_factor * (inputs[2][lane * kCols + c] - decay * key_factor * u[c]);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    for (int c = 0; c < kCols; ++c) state[i][c] = decay * state[i][c] + own_k[i] * u[c];
    store(target + i * kDim, state[i]);
  }
  if (warp_index() == 0) {
    Floats<kCols> result = total(0);
    for (int c = 0; c < kCols; ++c) result[c] = query_factor * (decay * result[c] + q_k * u[c]);
    store<T>(delta.out, row, head * kDim + lane * kCols, result);
    store(out + lane * kCols, result);
    __syncwarp();
  }
  if (norms) {
    const auto y =
        gated_norm<T>(load<kPack>(out + norm_col), widened(gate), widened(weight), kDim / kPack, kDim, step.norm.eps);
    if (lane < kDim / kPack) store<T>(step.norm.y, row, head * kDim + norm_col, y);
  }
  if (in_cluster) wait_for_cluster();
  if (convolves && owns_input) convolution.write(step.conv, step.taps, conv_target);
}

bool reads_all_of(const kernel::GatedDelta& delta, const Tensor& y) {
  const int64_t keys = delta.q.cols;
  return y.cols == 2 * keys + delta.v.cols && delta.q == y.col_range(0, keys) && delta.k == y.col_range(keys, keys) &&
         delta.v == y.col_range(2 * keys, delta.v.cols);
}

}  // namespace

bool step_absorbs(const kernel::GatedDelta& delta, const kernel::GatedRmsNorm& norm) {
  return norm.x == delta.out && norm.weight.cols == kDim && packed(norm.gate, norm.weight, norm.y) &&
         !overlap(delta.out, norm.gate) &&
         std::ranges::none_of(std::array{delta.q, delta.k, delta.v, delta.a, delta.b},
                              [&](const Tensor& input) { return overlap(norm.y, input); });
}

bool step_absorbs(const Gpu& gpu, const kernel::CausalConv& conv, const kernel::GatedDelta& delta,
                  const kernel::GatedRmsNorm& norm) {
  const bool has_clusters = gpu.hopper && gpu.overlaps_launches;
  // With more blocks than these, memory is the limit, and the convolution's own kernel is a tenth faster.
  const bool is_small = delta.b.count() <= 4 * gpu.multiprocessors;
  return is_small && step_absorbs(delta, norm) && group_of(delta) <= (has_clusters ? kMaxCluster : 1) &&
         conv.taps() <= kUsualTaps && has_states(conv.sequences) && has_aligned_states(conv.sequences) &&
         packed(conv.x, conv.weight) && reads_all_of(delta, conv.y) &&
         conv.sequences.positions == delta.sequences.positions && conv.sequences.offsets == delta.sequences.offsets &&
         !overlap(delta.out, conv.x) && !overlap(norm.y, conv.x) && !overlap(conv.y, norm.gate) &&
         !overlap(conv.y, delta.a) && !overlap(conv.y, delta.b);
}

void enqueue_delta_step(Context& context, const kernel::CausalConv& conv, const kernel::GatedDelta& delta,
                        const kernel::GatedRmsNorm& norm) {
  const Step step{.conv = conv,
                  .delta = delta,
                  .norm = norm,
                  .group = group_of(delta),
                  .taps = conv.x ? static_cast<int>(conv.taps()) : 0,
                  .loads_early = may_load_early(context, delta.sequences) && may_load_early(context, conv) &&
                                 context.is_constant(norm.weight) && context.is_constant(delta.a_log) &&
                                 context.is_constant(delta.dt_bias)};
  const Grid grid{.blocks = blocks(delta.value_heads() * delta.sequences.sources.cols),
                  .threads = kWarps * kWarp,
                  .cluster = conv.x && step.group > 1 ? step.group : 0};
  with_half(delta.v.dtype, [&]<class T>(T) { launch(context, delta_step_kernel<T>, grid, step); });
}

}  // namespace ferrule::cuda
