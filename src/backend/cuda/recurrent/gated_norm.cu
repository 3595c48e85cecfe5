#include <bit>

#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/recurrent/gated_norm.cuh"

namespace ferrule::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;
// With a gradient for the weight, each block leaves a row of partial sums.
constexpr int64_t kMaxSummingBlocks = 1024;

int lanes_of(const kernel::GatedRmsNorm& call) {
  return static_cast<int>(std::bit_ceil(ceil_div<uint64_t>(call.weight.cols, kPack)));
}

int64_t block_count(const kernel::GatedRmsNorm& call, int64_t limit) {
  return std::min(ceil_div<int64_t>(call.x.count() / call.weight.cols, kThreads / lanes_of(call)), limit);
}

// A thread's columns of one head. Those past the head's end read as zeros.
template <class T, bool Packed>
struct Share {
  int64_t row;
  int64_t col;
  int count;

  __device__ Floats<kPack> read(const Tensor& tensor) const {
    Floats<kPack> values;
    if constexpr (Packed) {
      values = widened(count > 0 ? read_pack<kPack>(at<T>(tensor, row, col)) : Pack<T, kPack>{});
    } else {
      for (int i = 0; i < kPack; ++i) values[i] = i < count ? load<T, 1>(tensor, row, col + i)[0] : 0;
    }
    return values;
  }

  __device__ void write(const Tensor& tensor, const Floats<kPack>& values) const {
    if constexpr (Packed) {
      if (count > 0) store<T>(tensor, row, col, values);
    } else {
      for (int i = 0; i < kPack; ++i) {
        if (i < count) *at<T>(tensor, row, col + i) = static_cast<T>(values[i]);
      }
    }
  }
};

// Shares the heads of all rows among groups of lanes, and calls body(share, weight) in whole warps.
template <class T, bool Packed, class Body>
__device__ void for_each_head(const kernel::GatedRmsNorm& call, int lanes, int heads, Body body) {
  const int width = static_cast<int>(call.weight.cols);
  const int col = threadIdx.x % lanes * kPack;
  const auto weight = Share<T, Packed>{0, col, width - col}.read(call.weight);
  const int64_t groups = kThreads / lanes;
  for (int64_t first = blockIdx.x * groups; first < call.x.rows * heads; first += gridDim.x * groups) {
    const int64_t index = first + threadIdx.x / lanes;
    const int64_t row = index / heads;
    body(Share<T, Packed>{row, (index - row * heads) * width + col, row < call.x.rows ? width - col : 0}, weight);
  }
}

template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads) gated_norm_kernel(kernel::GatedRmsNorm call, int lanes, int heads) {
  begin_kernel();
  for_each_head<T, Packed>(call, lanes, heads, [&](const Share<T, Packed>& share, const Floats<kPack>& weight) {
    share.write(call.y, gated_norm<T>(share.read(call.x), share.read(call.gate), weight, lanes,
                                      static_cast<int>(call.weight.cols), call.eps));
  });
}

template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads)
    gated_norm_backward_kernel(kernel::GatedRmsNormBackward call, int lanes, int heads, Tensor parts) {
  begin_kernel();
  const kernel::GatedRmsNorm& forward = call.forward;
  const int width = static_cast<int>(forward.weight.cols);
  Floats<kPack> dweight{};
  for_each_head<T, Packed>(forward, lanes, heads, [&](const Share<T, Packed>& share, const Floats<kPack>& weight) {
    auto x = share.read(forward.x);
    const auto gate = share.read(forward.gate);
    const auto dy = share.read(call.dy);
    const float factor = inverse_rms(x, lanes, width, forward.eps);
    Floats<kPack> dx;
    Floats<kPack> dgate;
    float dot = 0;
    for (int i = 0; i < kPack; ++i) {
      const float sigmoid = sigmoid_for<T>(gate[i]);
      const float dscaled = dy[i] * gate[i] * sigmoid;
      x[i] *= factor;
      dgate[i] = dy[i] * weight[i] * x[i] * sigmoid * (1 + gate[i] * (1 - sigmoid));
      dx[i] = dscaled * weight[i];
      dot += dx[i] * x[i];
      if (share.count > 0) dweight[i] += dscaled * x[i];
    }
    const float projection = reduce_lanes(dot, lanes) / static_cast<float>(width);
    for (int i = 0; i < kPack; ++i) dx[i] = factor * (dx[i] - x[i] * projection);
    share.write(call.dx, dx);
    share.write(call.dgate, dgate);
  });
  if (parts.data == nullptr) return;
  __shared__ Floats<kPack> of_thread[kThreads];
  of_thread[threadIdx.x] = dweight;
  __syncthreads();
  if (threadIdx.x >= width) return;
  float sum = 0;
  for (int thread = threadIdx.x / kPack; thread < kThreads; thread += lanes)
    sum += of_thread[thread][threadIdx.x % kPack];
  *at<float>(parts, blockIdx.x, threadIdx.x) = sum;
}

int heads_of(const kernel::GatedRmsNorm& call) { return static_cast<int>(call.x.cols / call.weight.cols); }

}  // namespace

void enqueue(Context& context, const kernel::GatedRmsNorm& call) {
  with_packs(call.x.dtype, packed(call.x, call.gate, call.weight, call.y), [&]<class T>(T, auto width) {
    launch(context, gated_norm_kernel<T, width() == kPack>, {blocks(block_count(call, kMaxBlocks)), kThreads}, call,
           lanes_of(call), heads_of(call));
  });
}

size_t scratch_bytes(const kernel::GatedRmsNormBackward& call) {
  return call.dweight ? kMaxSummingBlocks * call.dweight.cols * sizeof(float) : 0;
}

void enqueue(Context& context, const kernel::GatedRmsNormBackward& call) {
  const kernel::GatedRmsNorm& forward = call.forward;
  const int64_t count = block_count(forward, call.dweight ? kMaxSummingBlocks : kMaxBlocks);
  const Tensor parts = call.dweight ? Tensor{context.scratch.data()}.reshaped(count, call.dweight.cols) : Tensor{};
  const bool is_packed = packed(forward.x, forward.gate, forward.weight, call.dy, call.dx, call.dgate);
  with_packs(forward.x.dtype, is_packed, [&]<class T>(T, auto width) {
    launch(context, gated_norm_backward_kernel<T, width() == kPack>, {blocks(count), kThreads}, call, lanes_of(forward),
           heads_of(forward), parts);
  });
  if (call.dweight) add_parts(context, parts, call.dweight);
}

}  // namespace ferrule::cuda
