#include "backend/cuda/recurrent/decay.cuh"
#include "backend/cuda/recurrent/ssd.h"

// One token of Mamba-2 for each sequence, in one pass over its state. A block holds a head's state in registers, and
// loads it while earlier kernels still run.
namespace ferrule::cuda {
namespace {

// A thread has kPack rows and kCols columns of the state.
constexpr int kCols = 4;
constexpr int kBands = kTunedStateDim / kPack;

template <class T>
__global__ void __launch_bounds__(kBands* kWideSsdHead / kCols)
    ssd_step_kernel(kernel::SelectiveScan call, int width, int group, bool loads_early) {
  __shared__ alignas(16) float partial[kBands][kWideSsdHead];  // each band's share of S' c
  release_successor();
  if (!loads_early) wait_for_predecessor();
  const kernel::Recurrence& sequences = call.sequences;
  const int heads = static_cast<int>(call.dt.cols);
  const int head = blockIdx.x % heads;
  const int sequence = blockIdx.x / heads;
  const int row = int_at(sequences.offsets, sequence);
  if (int_at(sequences.offsets, sequence + 1) != row + 1) return wait_for_predecessor();

  const int band = threadIdx.x * kCols / width;
  const int col = threadIdx.x * kCols % width;
  const int corner = (head * kTunedStateDim + band * kPack) * width + col;
  const float* source = source_state(sequences, sequence) + corner;
  float* target = target_state(sequences, sequence) + corner;
  const bool has_past = int_at(sequences.positions, row) != 0;
  Floats<kCols> state[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) state[i] = has_past ? read_pack<kCols>(source + i * width) : Floats<kCols>{};
  const DecayRule rule(call, head);
  const float skip = *at<float>(call.skip, 0, head);
  if (loads_early) wait_for_predecessor();

  const int key_col = head / group * kTunedStateDim + band * kPack;
  const auto b = read_pack<kPack>(at<T>(call.b, row, key_col));
  const auto c = read_pack<kPack>(at<T>(call.c, row, key_col));
  const Floats<kCols> x = load<T, kCols>(call.x, row, head * width + col);
  const float step = rule.step(load<T, 1>(call.dt, row, head)[0]);
  const float decay = expf(rule.rate * step);
  Floats<kCols> out;
  for (int j = 0; j < kCols; ++j) out[j] = band == 0 ? skip * x[j] : 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    for (int j = 0; j < kCols; ++j) {
      state[i][j] = fmaf(static_cast<float>(b[i]) * step, x[j], decay * state[i][j]);
      out[j] = fmaf(static_cast<float>(c[i]), state[i][j], out[j]);
    }
    store(target + i * width, state[i]);
  }
  store(&partial[band][col], out);
  __syncthreads();
  if (threadIdx.x >= width) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kBands; ++i) sum += partial[i][threadIdx.x];
  *at<T>(call.out, row, head * width + threadIdx.x) = static_cast<T>(sum);
}

}  // namespace

void enqueue_ssd_step(Context& context, const kernel::SelectiveScan& call) {
  const int width = static_cast<int>(call.head_dim());
  const bool loads_early = may_load_early(context, call.sequences) && context.is_constant(call.a_log) &&
                           context.is_constant(call.dt_bias) && context.is_constant(call.skip);
  const Grid grid{blocks(call.heads() * call.sequences.sources.cols), kBands * width / kCols};
  with_half(call.x.dtype,
            [&]<class T>(T) { launch(context, ssd_step_kernel<T>, grid, call, width, group_of(call), loads_early); });
}

}  // namespace ferrule::cuda
