#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/recurrent/quick_math.cuh"

// GatedGroupNorm and its backward call. A block takes one group of some rows, with a thread for each pack of N columns.
// In a group too wide for that, a thread keeps its first pack in registers and reads its others twice.
namespace ferrule::cuda {
namespace {

constexpr int64_t kMaxThreads = 512;
constexpr int64_t kMaxRowSlices = 4096;
// With a gradient for the weight, each slice of the rows leaves a row of partial sums.
constexpr int64_t kMaxSummingSlices = 256;

// The gated input of one pack.
template <class T, int N>
struct Gated {
  Floats<N> x{};
  Floats<N> gate{};
  Floats<N> sigmoid{};

  Gated() = default;
  __device__ Gated(const kernel::GatedGroupNorm& call, int64_t row, int64_t col)
      : x(load<T, N>(call.x, row, col)), gate(load<T, N>(call.gate, row, col)) {
    for (int i = 0; i < N; ++i) sigmoid[i] = quick_sigmoid_for<T>(gate[i]);
  }

  __device__ float operator[](int i) const { return x[i] * (gate[i] * sigmoid[i]); }
};

// Calls measure(read(col)) for this thread's packs of a row, then reduce(), and then finish(read(col), col).
template <int N, class Read, class Measure, class Reduce, class Finish>
__device__ void in_two_passes(int64_t group_size, Read read, Measure measure, Reduce reduce, Finish finish) {
  const int64_t first = blockIdx.x * group_size + threadIdx.x * N;
  const int64_t end = (blockIdx.x + 1) * group_size;
  const int step = blockDim.x * N;
  decltype(read(first)) kept;
  if (first < end) {
    kept = read(first);
    measure(kept);
  }
#pragma unroll 1
  for (int64_t col = first + step; col < end; col += step) measure(read(col));
  reduce();
  if (first < end) finish(kept, first);
#pragma unroll 1
  for (int64_t col = first + step; col < end; col += step) finish(read(col), col);
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads) gated_group_norm_kernel(kernel::GatedGroupNorm call) {
  struct Input {
    Gated<T, N> gated;
    Pack<T, N> weight;
  };
  begin_kernel();
  const auto size = static_cast<float>(call.group_size);
  for (int64_t row = blockIdx.y; row < call.x.rows; row += gridDim.y) {
    float squares = 0;
    float factor = 0;
    in_two_passes<N>(
        call.group_size, [&](int64_t col) { return Input{{call, row, col}, read_pack<N>(at<T>(call.weight, 0, col))}; },
        [&](const Input& in) {
          for (int i = 0; i < N; ++i) squares = fmaf(in.gated[i], in.gated[i], squares);
        },
        [&] { factor = rsqrtf(reduce_block(squares) / size + call.eps); },
        [&](const Input& in, int64_t col) {
          Floats<N> y = widened(in.weight);
          for (int i = 0; i < N; ++i) y[i] *= in.gated[i] * factor;
          store<T>(call.y, row, col, y);
        });
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    gated_group_norm_backward_kernel(kernel::GatedGroupNormBackward call, Tensor parts) {
  struct Input {
    Gated<T, N> gated;
    Floats<N> weight;
    Floats<N> dy;
  };
  begin_kernel();
  const kernel::GatedGroupNorm& forward = call.forward;
  const auto size = static_cast<float>(forward.group_size);
  for (int64_t row = blockIdx.y; row < call.dy.rows; row += gridDim.y) {
    float squares = 0;
    float overlap = 0;
    float factor = 0;
    in_two_passes<N>(
        forward.group_size,
        [&](int64_t col) {
          return Input{{forward, row, col}, load<T, N>(forward.weight, 0, col), load<T, N>(call.dy, row, col)};
        },
        [&](const Input& in) {
          for (int i = 0; i < N; ++i) {
            squares = fmaf(in.gated[i], in.gated[i], squares);
            overlap = fmaf(in.dy[i] * in.weight[i], in.gated[i], overlap);
          }
        },
        [&] {
          factor = rsqrtf(reduce_block(squares) / size + forward.eps);
          overlap = reduce_block(overlap) * factor / size;
        },
        [&](const Input& in, int64_t col) {
          const auto& [x, gate, sigmoid] = in.gated;
          Floats<N> dx;
          Floats<N> dgate;
          for (int i = 0; i < N; ++i) {
            const float dgated = factor * (in.dy[i] * in.weight[i] - in.gated[i] * factor * overlap);
            dx[i] = dgated * gate[i] * sigmoid[i];
            dgate[i] = dgated * x[i] * sigmoid[i] * (1 + gate[i] * (1 - sigmoid[i]));
          }
          store<T>(call.dx, row, col, dx);
          store<T>(call.dgate, row, col, dgate);
          if (parts.data == nullptr) return;
          Floats<N> dweight = row == blockIdx.y ? Floats<N>{} : load<float, N>(parts, blockIdx.y, col);
          for (int i = 0; i < N; ++i) dweight[i] += in.dy[i] * in.gated[i] * factor;
          store<float>(parts, blockIdx.y, col, dweight);
        });
  }
}

Grid grid_of(const kernel::GatedGroupNorm& call, int width, int64_t slices) {
  const int64_t threads = std::min(kMaxThreads, round_up<int64_t>(call.group_size / width, kWarp));
  return {blocks(call.x.cols / call.group_size, slices), static_cast<int>(threads)};
}

}  // namespace

void enqueue(Context& context, const kernel::GatedGroupNorm& call) {
  const bool is_packed = call.group_size % kPack == 0 && packed(call.x, call.gate, call.weight, call.y);
  with_packs(call.x.dtype, is_packed, [&]<class T>(T, auto width) {
    launch(context, gated_group_norm_kernel<T, width()>, grid_of(call, width, std::min(call.x.rows, kMaxRowSlices)),
           call);
  });
}

size_t scratch_bytes(const kernel::GatedGroupNormBackward& call) {
  return std::min(call.dy.rows, kMaxSummingSlices) * call.dweight.cols * sizeof(float);
}

void enqueue(Context& context, const kernel::GatedGroupNormBackward& call) {
  const kernel::GatedGroupNorm& forward = call.forward;
  const int64_t slices = std::min(call.dy.rows, call.dweight ? kMaxSummingSlices : kMaxRowSlices);
  const Tensor parts = call.dweight ? Tensor{context.scratch.data()}.reshaped(slices, call.dweight.cols) : Tensor{};
  const bool is_packed =
      forward.group_size % kPack == 0 && packed(forward.x, forward.gate, forward.weight, call.dy, call.dx, call.dgate);
  with_packs(forward.x.dtype, is_packed, [&]<class T>(T, auto width) {
    launch(context, gated_group_norm_backward_kernel<T, width()>, grid_of(forward, width, slices), call, parts);
  });
  if (call.dweight) add_parts(context, parts, call.dweight);
}

}  // namespace ferrule::cuda
