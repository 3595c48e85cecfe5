#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/recurrent/conv.cuh"
#include "backend/cuda/recurrent/recurrent.h"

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

// `Count` rows from `first` on, of which those from `rows` on are zeros.
template <class T, int N, int Count>
__device__ void read_rows(Words<T, N> (&target)[Count], const Tensor& tensor, int first, int col, int rows) {
  const T* source = at<T>(tensor, first, col);
#pragma unroll
  for (int i = 0; i < Count; ++i, source += tensor.stride) target[i] = Words<T, N>::read(source, i < rows);
}

// Calls body(whether to watch for sequence starts and the last row, as a constant). Most pieces have neither, and the
// tuned instances have a copy of the code for those.
template <int N, class Body>
__device__ void with_edges(bool has_edges, Body body) {
  N == 1 || has_edges ? body(std::true_type{}) : body(std::false_type{});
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
  Words<T, N> x[kRows];
  read_rows(x, call.x, piece.first, col, piece.rows);
  Filter<Taps> filters[N];
#pragma unroll
  for (int c = 0; c < N; ++c) filters[c] = Filter<Taps>::template read<T>(call, taps, col + c);

  // Any row from taps - 1 before the piece on, which may lie in the state or before position 0.
  const int position = int_at(sequences.positions, piece.first);
  const int reach = has_states(sequences) && position > 0 ? taps - 1 : min(position, taps - 1);
  const auto input = [&](int row) -> Floats<N> {
    if (row < piece.first - reach) return {};
    if (row >= piece.begin) return Words<T, N>::read(at<T>(call.x, row, col)).floats();
    return load<N>(source_state(sequences, piece.sequence) + (row - piece.begin + taps - 1) * call.x.cols + col);
  };
  Windows<N, Taps> windows;
#pragma unroll
  for (int i = 1 - Taps; i < 0; ++i) windows.push(input(piece.first + i));

  // The thread that read the old state writes the new one, since both may be the same memory.
  if (has_states(sequences) && piece.first == piece.begin) {
    float* state = target_state(sequences, piece.sequence) + col;
    Floats<N> last[Taps - 1];
#pragma unroll
    for (int i = 0; i < Taps - 1; ++i) last[i] = i < taps - 1 ? input(piece.end - (taps - 1) + i) : Floats<N>{};
#pragma unroll
    for (int i = 0; i < Taps - 1; ++i) {
      if (i < taps - 1) store(state + i * call.x.cols, last[i]);
    }
  }
  with_edges<N>(starts % (1U << kRows) != 0 || piece.rows < kRows, [&](auto has_edges) {
    T* target = at<T>(call.y, piece.first, col);
#pragma unroll
    for (int i = 0; i < kRows; ++i, target += call.y.stride) {
      if (has_edges && i >= piece.rows) break;
      windows.push(x[i].floats(), has_edges && (starts >> i & 1) != 0);
      Floats<N> y;
#pragma unroll
      for (int c = 0; c < N; ++c) {
        const float sum = filters[c].apply(windows.values[c]);
        y[c] = sum * activation_factor<T>(call, sum);
      }
      store(target, y);
    }
  });
}

// A row's gradient comes from the Taps - 1 rows after it too. Row blockIdx.x of `parts` gets this piece's share of the
// gradients of the weight and then of the bias.
template <class T, int N, int Taps, bool MayTrain>
__global__ void __launch_bounds__(kThreads, MayTrain ? 3 : 4)
    causal_conv_backward_kernel(kernel::CausalConvBackward call, int taps, Tensor parts) {
  constexpr int kSeen = kRows + Taps - 1;
  static_assert(kSeen < kWarp);
  begin_kernel();
  const kernel::CausalConv& forward = call.forward;
  const int first = blockIdx.x * kRows;
  const int rows = static_cast<int>(forward.x.rows) - first;
  const uint32_t starts = starts_from(forward.sequences.positions, first);
  const int col = (blockIdx.y * kThreads + threadIdx.x) * N;
  if (col >= forward.x.cols) return;
  Words<T, N> x[kSeen];
  Words<T, N> dy[kSeen];
  read_rows(x, forward.x, first, col, rows);
  read_rows(dy, call.dy, first, col, rows);
  Filter<Taps> filters[N];
#pragma unroll
  for (int c = 0; c < N; ++c) filters[c] = Filter<Taps>::template read<T>(forward, taps, col + c);
  int reach = min(int_at(forward.sequences.positions, first), taps - 1);  // how many earlier rows the current one sees
  Windows<N, Taps> windows;
#pragma unroll
  for (int i = 1 - Taps; i < 0; ++i)
    windows.push(Words<T, N>::read(at<T>(forward.x, first + i, col), -i <= reach).floats());

  float dweight[N][Taps] = {};
  float dbias[N] = {};
  with_edges<N>(starts % (1U << kSeen) != 0 || rows < kSeen, [&](auto has_edges) {
    Windows<N, Taps> dx;  // of the rows in the window
    T* target = at<T>(call.dx, first, col);
#pragma unroll
    for (int i = 0; i < kSeen; ++i) {
      const bool starts_sequence = has_edges && (starts >> i & 1) != 0;
      if (i > 0) reach = starts_sequence ? 0 : reach + 1;
      windows.push(x[i].floats(), starts_sequence);
      dx.push({});
      const Floats<N> gradients = dy[i].floats();
      Floats<N> finished;
#pragma unroll
      for (int c = 0; c < N; ++c) {
        const float sum = filters[c].apply(windows.values[c]);
        const float factor = activation_factor<T>(forward, sum);
        const float dsum = gradients[c] * factor * (1 + sum * (1 - factor));
        if (MayTrain && i < kRows) dbias[c] += dsum;
#pragma unroll
        for (int tap = 0; tap < Taps; ++tap) {
          if (!has_edges || Taps - 1 - tap <= reach) dx.values[c][tap] += filters[c].weights[tap] * dsum;
          if (MayTrain && i < kRows) dweight[c][tap] += windows.values[c][tap] * dsum;
        }
        finished[c] = dx.values[c][0];
      }
      if (const int row = i - (Taps - 1); row >= 0 && (!has_edges || row < rows)) {
        store(target, finished);
        target += call.dx.stride;
      }
    }
  });
  if (parts.data == nullptr) return;
#pragma unroll
  for (int c = 0; c < N; ++c) {
#pragma unroll
    for (int i = 0; i < Taps; ++i) {
      if (MayTrain && i >= Taps - taps)
        *at<float>(parts, blockIdx.x, (col + c) * taps + i - (Taps - taps)) = dweight[c][i];
    }
    if (MayTrain && call.dbias.data != nullptr) *at<float>(parts, blockIdx.x, call.dweight.cols + col + c) = dbias[c];
  }
}

// One token of each sequence, perhaps between two products with gates.
struct Step {
  kernel::Map before;  // optional; its result is the convolution's input
  kernel::CausalConv conv;
  kernel::Map after;  // with `before`; its first factor is the convolution's result
  int taps = 0;
  bool loads_early = false;
};

template <class T>
__device__ Floats<kChannels> put_product(const kernel::Map& call, int row, int col, const Floats<kChannels>& a,
                                         const Floats<kChannels>& b) {
  Pack<T, kChannels> product;
  for (int c = 0; c < kChannels; ++c) product[c] = static_cast<T>(a[c] * b[c]);
  *reinterpret_cast<Pack<T, kChannels>*>(at<T>(call.out, row, col)) = product;
  return widened(product);
}

// Decoding waits mostly for chains of loads, so this reads its weights and state while earlier kernels still run.
template <class T>
__global__ void __launch_bounds__(kThreads) conv_step_kernel(Step step) {
  release_successor();
  if (!step.loads_early) wait_for_predecessor();
  const kernel::CausalConv& call = step.conv;
  const int row = blockIdx.x;
  const int col = (blockIdx.y * kThreads + threadIdx.x) * kChannels;
  if (col >= call.x.cols) return wait_for_predecessor();
  ConvStep<T, kChannels> convolution;
  convolution.read(call, step.taps, row, col, int_at(call.sequences.positions, row) != 0);
  float* target = target_state(call.sequences, row) + col;
  if (step.loads_early) wait_for_predecessor();

  const auto own = [&](const Tensor& tensor) { return load<T, kChannels>(tensor, row, col); };
  const bool is_gated = step.before.out.data != nullptr;
  const Floats<kChannels> gate = is_gated ? own(step.after.b) : Floats<kChannels>{};
  const auto y = convolution.apply(
      call, is_gated ? put_product<T>(step.before, row, col, own(step.before.a), own(step.before.b)) : own(call.x));
  *reinterpret_cast<Pack<T, kChannels>*>(at<T>(call.y, row, col)) = y;
  if (is_gated) put_product<T>(step.after, row, col, widened(y), gate);
  convolution.write(call, step.taps, target);
}

bool is_tuned(const kernel::CausalConv& call) {
  return is_half(call.x.dtype) && call.taps() <= kUsualTaps && packed(call.x, call.weight, call.y) &&
         has_aligned_states(call.sequences);
}

// Whether row i is the one token of sequence i.
bool is_step(const kernel::CausalConv& call) {
  const kernel::Recurrence& sequences = call.sequences;
  return is_tuned(call) && sequences.states && sequences.max_queries == 1 && sequences.sources.cols == call.x.rows;
}

bool is_plain_product(const kernel::Map& call, const Tensor& like) {
  const auto fits = [&](const Tensor& tensor) {
    return tensor && tensor.dtype == like.dtype && tensor.rows == like.rows && tensor.cols == like.cols &&
           packed(tensor);
  };
  return call.function == kernel::Map::Function::Product && call.alpha == 1 && fits(call.a) && fits(call.b) &&
         fits(call.out);
}

void enqueue_step(Context& context, const kernel::Map& before, const kernel::CausalConv& call,
                  const kernel::Map& after) {
  const Step step{before, call, after, static_cast<int>(call.taps()), may_load_early(context, call)};
  const Grid grid{blocks(call.x.rows, ceil_div<int64_t>(call.x.cols, kThreads * kChannels)), kThreads};
  with_half(call.x.dtype, [&]<class T>(T) { launch(context, conv_step_kernel<T>, grid, step); });
}

// Calls `body` with a value of the type, the channels of a thread and the taps as constants, and the grid.
template <class Body>
void with_instance(const kernel::CausalConv& call, bool tuned, Body body) {
  const auto choose = [&]<int N, int Taps>(auto type) {
    const Grid grid{blocks(piece_count<kRows>(call.sequences), ceil_div<int64_t>(call.x.cols, kThreads * N)), kThreads};
    body(type, std::integral_constant<int, N>{}, std::integral_constant<int, Taps>{}, grid);
  };
  if (tuned) {
    with_half(call.x.dtype, [&](auto type) { choose.template operator()<kChannels, kUsualTaps>(type); });
  } else {
    with_float(call.x.dtype, [&](auto type) { choose.template operator()<1, kernel::kMaxConvTaps>(type); });
  }
}

}  // namespace

std::string slow_path(const kernel::CausalConv& call) {
  static_assert(kUsualTaps == 4 && kPack == 8);
  return is_tuned(call) ? ""
                        : "the causal convolution takes a plain kernel, since its tuned one needs a 16-bit type, at "
                          "most 4 taps and a multiple of 8 channels";
}

void enqueue(Context& context, const kernel::CausalConv& call) {
  if (is_step(call)) return enqueue_step(context, {}, call, {});
  with_instance(call, is_tuned(call), [&]<class T>(T, auto channels, auto taps, const Grid& grid) {
    launch(context, causal_conv_kernel<T, channels(), taps()>, grid, call, static_cast<int>(call.taps()));
  });
}

bool enqueue_fused(Context& context, const kernel::Map& first, const kernel::CausalConv& second,
                   const kernel::Map& third) {
  if (!is_step(second) || !is_plain_product(first, second.x) || !is_plain_product(third, second.x) ||
      first.out != second.x || third.a != second.y) {
    return false;
  }
  for (const Tensor& input : {first.a, first.b, third.b}) {
    if (overlap(input, first.out) || overlap(input, second.y) || overlap(input, third.out)) return false;
  }
  enqueue_step(context, first, second, third);
  return true;
}

size_t scratch_bytes(const kernel::CausalConvBackward& call) {
  return ceil_div<int64_t>(call.dy.rows, kRows) * (call.dweight.cols + call.dbias.cols) * sizeof(float);
}

void enqueue(Context& context, const kernel::CausalConvBackward& call) {
  const kernel::CausalConv& forward = call.forward;
  const int64_t pieces = ceil_div<int64_t>(call.dy.rows, kRows);
  const int64_t weights = call.dweight.cols;
  const Tensor parts =
      call.dweight ? Tensor{context.scratch.data()}.reshaped(pieces, weights + call.dbias.cols) : Tensor{};
  with_instance(forward, is_tuned(forward) && packed(call.dy, call.dx),
                [&]<class T>(T, auto channels, auto taps, const Grid& grid) {
                  const auto function = call.dweight
                                            ? causal_conv_backward_kernel<T, channels(), taps(), true>
                                            : causal_conv_backward_kernel<T, channels(), taps(), channels() == 1>;
                  launch(context, function, grid, call, static_cast<int>(forward.taps()), parts);
                });
  if (call.dweight) add_parts(context, parts.col_range(0, weights), call.dweight);
  if (call.dbias) add_parts(context, parts.col_range(weights, call.dbias.cols), call.dbias);
}

}  // namespace ferrule::cuda
