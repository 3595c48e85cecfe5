#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/recurrent/conv.cuh"
#include "backend/cuda/recurrent/sequences.cuh"

// CausalConv and its backward call. A thread takes N channels of one piece of rows: it loads them all at once, and then
// slides a window over them in registers.
namespace ferrule::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 16;
constexpr int kChannels = 4;
static_assert(kRows >= kernel::kMaxConvTaps - 1, "only a sequence's first piece may need its state");

template <int N, int Taps>
struct Windows {
  float values[N][Taps] = {};

  __device__ void push(const Floats<N>& row, bool starts_sequence = false) {
#pragma unroll
    for (int c = 0; c < N; ++c) {
#pragma unroll
      for (int i = 0; i < Taps - 1; ++i) values[c][i] = starts_sequence ? 0 : values[c][i + 1];
      values[c][Taps - 1] = row[c];
    }
  }
};

template <class T, int N>
__device__ Pack<T, N> row_or_zeros(const Tensor& tensor, int row, int col, bool present) {
  return present ? read_pack<N>(at<T>(tensor, row, col)) : Pack<T, N>{};
}

// Bit i tells whether row first + i starts a sequence. The whole warp must call it.
__device__ uint32_t starts_from(const Tensor& positions, int first) {
  const int row = first + threadIdx.x % kWarp;
  return __ballot_sync(kAllLanes, row < positions.cols && int_at(positions, row) == 0);
}

template <class T, int N, int Taps>
__global__ void __launch_bounds__(kThreads) causal_conv_kernel(kernel::CausalConv call, int taps) {
  begin_kernel();
  const kernel::Recurrence& sequences = call.sequences;
  const Piece piece = piece_at<kRows>(sequences, blockIdx.x);
  if (piece.rows <= 0) return;
  const uint32_t starts = starts_from(sequences.positions, piece.first);
  const int col = (blockIdx.y * kThreads + threadIdx.x) * N;
  if (col >= call.x.cols) return;
  Pack<T, N> x[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) x[i] = row_or_zeros<T, N>(call.x, piece.first + i, col, i < piece.rows);
  Filter<Taps> filters[N];
#pragma unroll
  for (int c = 0; c < N; ++c) filters[c] = Filter<Taps>::template read<T>(call.weight, taps, col + c);

  // Any row from taps - 1 before the piece on, which may lie in the state or before position 0.
  const int position = int_at(sequences.positions, piece.first);
  const auto input = [&](int row) -> Floats<N> {
    if (row < piece.first - min(position, taps - 1)) return {};
    if (row >= piece.begin) return load<T, N>(call.x, row, col);
    return load<N>(source_state(sequences, piece.sequence) + (row - piece.begin + taps - 1) * call.x.cols + col);
  };
  Windows<N, Taps> windows;
#pragma unroll
  for (int i = 1 - Taps; i < 0; ++i) windows.push(input(piece.first + i));

  // The thread that read the old state writes the new one, oldest row first, since both may be the same memory.
  if (has_states(sequences) && piece.first == piece.begin) {
    float* state = target_state(sequences, piece.sequence);
    for (int i = 0; i < taps - 1; ++i) store(state + i * call.x.cols + col, input(piece.end - (taps - 1) + i));
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (i >= piece.rows) break;
    windows.push(widened(x[i]), (starts >> i & 1) != 0);
    Floats<N> y;
#pragma unroll
    for (int c = 0; c < N; ++c) y[c] = silu_for<T>(filters[c].apply(windows.values[c]));
    store<T>(call.y, piece.first + i, col, y);
  }
}

// A row's gradient comes from the Taps - 1 rows after it too. Row blockIdx.x of `parts` gets this piece's share of the
// weight's gradient.
template <class T, int N, int Taps>
__global__ void __launch_bounds__(kThreads)
    causal_conv_backward_kernel(kernel::CausalConvBackward call, int taps, Tensor parts) {
  constexpr int kSeen = kRows + Taps - 1;
  static_assert(kSeen <= kWarp);
  begin_kernel();
  const kernel::CausalConv& forward = call.forward;
  const int first = blockIdx.x * kRows;
  const int rows = static_cast<int>(forward.x.rows) - first;
  const uint32_t starts = starts_from(forward.sequences.positions, first);
  const int col = (blockIdx.y * kThreads + threadIdx.x) * N;
  if (col >= forward.x.cols) return;
  Pack<T, N> x[kSeen];
  Pack<T, N> dy[kSeen];
#pragma unroll
  for (int i = 0; i < kSeen; ++i) {
    x[i] = row_or_zeros<T, N>(forward.x, first + i, col, i < rows);
    dy[i] = row_or_zeros<T, N>(call.dy, first + i, col, i < rows);
  }
  Filter<Taps> filters[N];
#pragma unroll
  for (int c = 0; c < N; ++c) filters[c] = Filter<Taps>::template read<T>(forward.weight, taps, col + c);
  int reach = min(int_at(forward.sequences.positions, first), taps - 1);  // how many earlier rows the current one sees
  Windows<N, Taps> windows;
#pragma unroll
  for (int i = 1 - Taps; i < 0; ++i) windows.push(widened(row_or_zeros<T, N>(forward.x, first + i, col, -i <= reach)));

  Windows<N, Taps> dx;  // of the rows in the window
  float dweight[N][Taps] = {};
#pragma unroll
  for (int i = 0; i < kSeen; ++i) {
    const bool starts_sequence = (starts >> i & 1) != 0;
    if (i > 0) reach = starts_sequence ? 0 : reach + 1;
    windows.push(widened(x[i]), starts_sequence);
    dx.push({});
    Floats<N> finished;
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const float sum = filters[c].apply(windows.values[c]);
      const float sigmoid = sigmoid_for<T>(sum);
      const float dsum = static_cast<float>(dy[i][c]) * sigmoid * (1 + sum * (1 - sigmoid));
#pragma unroll
      for (int tap = 0; tap < Taps; ++tap) {
        if (Taps - 1 - tap <= reach) dx.values[c][tap] += filters[c].weights[tap] * dsum;
        if (i < kRows) dweight[c][tap] += windows.values[c][tap] * dsum;
      }
      finished[c] = dx.values[c][0];
    }
    if (const int row = i - (Taps - 1); row >= 0 && row < rows) store<T>(call.dx, first + row, col, finished);
  }
  if (parts.data == nullptr) return;
#pragma unroll
  for (int c = 0; c < N; ++c) {
#pragma unroll
    for (int i = 0; i < Taps; ++i) {
      if (i >= Taps - taps) *at<float>(parts, blockIdx.x, (col + c) * taps + i - (Taps - taps)) = dweight[c][i];
    }
  }
}

// Calls `body` with a value of the type, the channels of a thread and the taps as constants, and the grid.
template <class Body>
void with_instance(const kernel::CausalConv& call, bool is_packed, Body body) {
  const auto choose = [&]<int N, int Taps>(auto type) {
    const Grid grid{blocks(piece_count<kRows>(call.sequences), ceil_div<int64_t>(call.x.cols, kThreads * N)), kThreads};
    body(type, std::integral_constant<int, N>{}, std::integral_constant<int, Taps>{}, grid);
  };
  if (is_packed && is_half(call.x.dtype) && call.taps() <= kUsualTaps) {
    with_half(call.x.dtype, [&](auto type) { choose.template operator()<kChannels, kUsualTaps>(type); });
  } else {
    with_float(call.x.dtype, [&](auto type) { choose.template operator()<1, kernel::kMaxConvTaps>(type); });
  }
}

}  // namespace

void enqueue(Context& context, const kernel::CausalConv& call) {
  const bool is_packed = packed(call.x, call.y) && has_aligned_states(call.sequences);
  with_instance(call, is_packed, [&]<class T>(T, auto channels, auto taps, const Grid& grid) {
    launch(context, causal_conv_kernel<T, channels(), taps()>, grid, call, static_cast<int>(call.taps()));
  });
}

size_t scratch_bytes(const kernel::CausalConvBackward& call) {
  return call.dweight ? ceil_div<int64_t>(call.dy.rows, kRows) * call.dweight.cols * sizeof(float) : 0;
}

void enqueue(Context& context, const kernel::CausalConvBackward& call) {
  const kernel::CausalConv& forward = call.forward;
  const int64_t pieces = ceil_div<int64_t>(call.dy.rows, kRows);
  const Tensor parts = call.dweight ? Tensor{context.scratch.data()}.reshaped(pieces, call.dweight.cols) : Tensor{};
  with_instance(forward, packed(forward.x, call.dy, call.dx),
                [&]<class T>(T, auto channels, auto taps, const Grid& grid) {
                  launch(context, causal_conv_backward_kernel<T, channels(), taps()>, grid, call,
                         static_cast<int>(forward.taps()), parts);
                });
  if (call.dweight) add_parts(context, parts, call.dweight);
}

}  // namespace ferrule::cuda
