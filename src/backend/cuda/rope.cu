#include <bit>

#include "backend/cuda/rope.cuh"

namespace ferrule::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void rope_table_kernel(kernel::RopeTable call, Tensor cosines) {
  begin_kernel();
  for_each_pack<1>(cosines, [&](int64_t row, int64_t col) {
    const float angle = static_cast<float>(int_at(call.positions, row)) * *at<float>(call.frequencies, 0, col);
    float sine = 0;
    float cosine = 0;
    sincosf(angle, &sine, &cosine);
    *at<float>(call.rotation, row, col) = call.magnitude * cosine;
    *at<float>(call.rotation, row, cosines.cols + col) = call.magnitude * sine;
  });
}

// A group of `lanes` neighbouring threads works on each head of each token.
struct HeadLayout {
  int half = 0;  // of a head's size
  unsigned heads = 0;
  unsigned lanes = 0;
};

HeadLayout layout_of(const Tensor& qk, const Tensor& rotation, int width) {
  const auto half = static_cast<unsigned>(rotation.cols / 2);
  return {static_cast<int>(half), static_cast<unsigned>(qk.cols / rotation.cols),
          std::min<unsigned>(std::bit_ceil(half / width), kWarp)};
}

Grid grid_of(const Tensor& qk, const HeadLayout& layout) {
  return {blocks(ceil_div<int64_t>(qk.rows * layout.heads, kThreads / layout.lanes)), kThreads};
}

template <int N>
__device__ HeadShare<N> own_share(const HeadLayout& layout, int64_t rows) {
  const unsigned index = blockIdx.x * (kThreads / layout.lanes) + threadIdx.x / layout.lanes;
  return HeadShare<N>(index / layout.heads, index % layout.heads, layout.half, layout.lanes,
                      index / layout.heads < rows);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) norm_rope_kernel(kernel::NormRope call, HeadLayout layout) {
  begin_kernel();
  norm_rope<T>(call, own_share<N>(layout, call.qk.rows));
}

// To train the weights, shared memory holds the block's sums for [q_weight | k_weight].
template <class T, int N, bool TrainsWeights>
__global__ void __launch_bounds__(kThreads)
    norm_rope_backward_kernel(kernel::NormRopeBackward call, HeadLayout layout) {
  extern __shared__ float weight_sums[];
  begin_kernel();
  const kernel::NormRope& forward = call.forward;
  const auto share = own_share<N>(layout, call.dqk.rows);
  T* dqk = share.template in<T>(call.dqk);
  const auto unrotated = [&](int col) {
    return rotated(share.read(dqk, col), share.read(at<float>(forward.rotation, share.row), col), -1);
  };
  if (forward.q_weight.data == nullptr) {
#pragma unroll 1
    for (int col = share.first; col < share.end; col += share.step) share.write(dqk, col, unrotated(col));
    return;
  }

  const int head_dim = 2 * layout.half;
  const bool is_query = share.head < forward.query_heads;
  const T* weight = norm_weight<T>(forward, share);
  if constexpr (TrainsWeights) {
    for (int i = threadIdx.x; i < 2 * head_dim; i += kThreads) weight_sums[i] = 0;
    __syncthreads();
  }
  struct Part {
    Pairs<N> x;
    Pairs<N> dnormed;
  };
  const auto part_at = [&](int col) {
    return Part{share.read(share.template in<T>(forward.qk), col), times(unrotated(col), share.read(weight, col))};
  };
  Part part = share.first < share.end ? part_at(share.first) : Part{};
  float squares = dot(part.x, part.x);
  float projection = dot(part.x, part.dnormed);
#pragma unroll 1
  for (int col = share.first + share.step; N == 1 && col < share.end; col += share.step) {
    const Part next = part_at(col);
    squares += dot(next.x, next.x);
    projection += dot(next.x, next.dnormed);
  }
  const float factor = rsqrtf(reduce_lanes(squares, layout.lanes) / static_cast<float>(head_dim) + forward.eps);
  projection = reduce_lanes(projection, layout.lanes) / static_cast<float>(head_dim) * factor * factor;
#pragma unroll 1
  for (int col = share.first; col < share.end; col += share.step) {
    if (N == 1 && col != share.first) part = part_at(col);
    if constexpr (TrainsWeights) {
      const auto dweight = scaled(times(unrotated(col), part.x), factor);
      float* sums = weight_sums + (is_query ? 0 : head_dim) + col;
      for (int i = 0; i < N; ++i) {
        atomicAdd(sums + i, dweight.low[i]);
        atomicAdd(sums + layout.half + i, dweight.high[i]);
      }
    }
    for (int i = 0; i < N; ++i) {
      part.dnormed.low[i] -= part.x.low[i] * projection;
      part.dnormed.high[i] -= part.x.high[i] * projection;
    }
    share.write(dqk, col, scaled(part.dnormed, factor));
  }
  if constexpr (TrainsWeights) {
    __syncthreads();
    for (int i = threadIdx.x; i < head_dim; i += kThreads) {
      atomicAdd(at<float>(call.dq_weight, 0, i), weight_sums[i]);
      atomicAdd(at<float>(call.dk_weight, 0, i), weight_sums[head_dim + i]);
    }
  }
}

}  // namespace

void enqueue(Context& context, const kernel::RopeTable& call) {
  const Tensor cosines = call.rotation.col_range(0, call.frequencies.cols);
  launch(context, rope_table_kernel, pack_grid(cosines, 1), call, cosines);
}

void enqueue(Context& context, const kernel::NormRope& call) {
  with_packs(call.qk.dtype, has_packed_halves(call) && packed(call.out), [&]<class T>(T, auto width) {
    const HeadLayout layout = layout_of(call.qk, call.rotation, width);
    launch(context, norm_rope_kernel<T, width()>, grid_of(call.qk, layout), call, layout);
  });
}

void enqueue(Context& context, const kernel::NormRopeBackward& call) {
  with_packs(call.dqk.dtype, has_packed_halves(call.forward) && packed(call.dqk), [&]<class T>(T, auto width) {
    const HeadLayout layout = layout_of(call.dqk, call.forward.rotation, width);
    Grid grid = grid_of(call.dqk, layout);
    grid.shared_bytes = 2 * call.dq_weight.bytes();
    launch(context,
           call.dq_weight ? norm_rope_backward_kernel<T, width(), true> : norm_rope_backward_kernel<T, width(), false>,
           grid, call, layout);
  });
}

}  // namespace ferrule::cuda
