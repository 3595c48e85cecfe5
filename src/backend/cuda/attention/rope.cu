#include <bit>

#include "backend/cuda/attention/rope.cuh"
#include "backend/cuda/column_sums.cuh"

namespace ferrule::cuda {
namespace {

constexpr int kThreads = 256;
constexpr unsigned kTrainingBlocks = 512;  // each leaves a row of partial sums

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
  unsigned heads = 0;
  unsigned lanes = 0;
};

HeadLayout layout_of(const Tensor& qk, const Tensor& v, int64_t head_dim, int width) {
  return {static_cast<unsigned>((qk.cols + v.cols) / head_dim),
          std::min<unsigned>(std::bit_ceil(static_cast<unsigned>(head_dim / 2 / width)), kWarp)};
}

Grid grid_of(const Tensor& qk, const HeadLayout& layout) {
  return {blocks(ceil_div<int64_t>(qk.rows * layout.heads, kThreads / layout.lanes)), kThreads};
}

template <int N>
__device__ HeadShare<N> own_share(const kernel::NormRope& call, const HeadLayout& layout, int64_t rows,
                                  unsigned block = blockIdx.x) {
  const unsigned index = block * (kThreads / layout.lanes) + threadIdx.x / layout.lanes;
  return HeadShare<N>(call, index / layout.heads, index % layout.heads, layout.lanes, index / layout.heads < rows);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) norm_rope_kernel(kernel::NormRope call, HeadLayout layout) {
  begin_kernel();
  norm_rope<T>(call, own_share<N>(call, layout, call.qk.rows));
}

// Calls add(col, dweight) for each of the share's packs, if its head has weights.
template <class T, int N, class Add>
__device__ void norm_rope_backward(const kernel::NormRopeBackward& call, const HeadShare<N>& share, Add add) {
  const kernel::NormRope& forward = call.forward;
  T* dqk = share.template in<T>(call.dqk, call.dv);
  const auto unrotated = [&](int col) { return Rotation<N>(forward, share, col).applied_to(share.read(dqk, col), -1); };
  if (forward.q_weight.data == nullptr && forward.v.data == nullptr) {
#pragma unroll 1
    for (int col = share.first; col < share.end; col += share.step) share.write(dqk, col, unrotated(col));
    return;
  }

  struct Part {
    Pairs<N> x;
    Pairs<N> dnormed;
  };
  // A head that lacks a norm or weights reads a stand-in, since branches would keep the loads from overlapping.
  const T* x = share.is_normed() ? share.template in<T>(forward.qk, forward.v) : dqk;
  const T* weight = share.is_weighted ? norm_weight<T>(forward, share) : x;
  const auto part_at = [&](int col) {
    Pairs<N> weights = norm_weights_at(forward, share, weight, col);
    for (int i = 0; i < N; ++i) {
      weights.low[i] = share.is_weighted ? weights.low[i] : 1;
      weights.high[i] = share.is_weighted ? weights.high[i] : 1;
    }
    return Part{share.read(x, col), times(unrotated(col), weights)};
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
  const float mean = reduce_lanes(squares, share.lanes) / static_cast<float>(share.dim);
  const float factor = share.is_normed() ? rsqrtf(mean + forward.eps) : 1;
  projection = reduce_lanes(projection, share.lanes) / static_cast<float>(share.dim) * factor * factor;
  if (!share.is_normed()) projection = 0;
#pragma unroll 1
  for (int col = share.first; col < share.end; col += share.step) {
    if (N == 1 && col != share.first) part = part_at(col);
    if (share.is_weighted) add(col, scaled(times(unrotated(col), part.x), factor));
    for (int i = 0; i < N; ++i) {
      part.dnormed.low[i] -= part.x.low[i] * projection;
      part.dnormed.high[i] -= part.x.high[i] * projection;
    }
    share.write(dqk, col, scaled(part.dnormed, factor));
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    norm_rope_backward_kernel(kernel::NormRopeBackward call, HeadLayout layout) {
  begin_kernel();
  norm_rope_backward<T>(call, own_share<N>(call.forward, layout, call.dqk.rows), [](int, const Pairs<N>&) {});
}

// The blocks take turns for `all_blocks` of the kernel above. Each group of threads has a row of sums for
// [q_weight | k_weight] in shared memory, and the block leaves their total in `parts`.
template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    norm_rope_training_kernel(kernel::NormRopeBackward call, HeadLayout layout, unsigned all_blocks, Tensor parts) {
  extern __shared__ Floats<4> weight_sums[];
  begin_kernel();
  const int cols = static_cast<int>(parts.cols);
  const int groups = kThreads / layout.lanes;
  float* table = weight_sums[0].values;
  for (int i = threadIdx.x; i < groups * cols; i += kThreads) table[i] = 0;
  __syncthreads();
  for (unsigned block = blockIdx.x; block < all_blocks; block += gridDim.x) {
    const auto share = own_share<N>(call.forward, layout, call.dqk.rows, block);
    float* sums = table + threadIdx.x / layout.lanes * cols + (share.head < call.forward.query_heads ? 0 : cols / 2);
    norm_rope_backward<T>(call, share, [&](int col, const Pairs<N>& dweight) {
      Pairs<N> sum = share.read(sums, col);
      for (int i = 0; i < N; ++i) {
        sum.low[i] += dweight.low[i];
        sum.high[i] += dweight.high[i];
      }
      share.write(sums, col, sum);
    });
  }
  __syncthreads();
  for (int col = threadIdx.x; col < cols; col += kThreads) {
    float total = 0;
    for (int group = 0; group < groups; ++group) total += table[group * cols + col];
    *at<float>(parts, blockIdx.x, col) = total;
  }
}

}  // namespace

void enqueue(Context& context, const kernel::RopeTable& call) {
  const Tensor cosines = call.rotation.col_range(0, call.frequencies.cols);
  launch(context, rope_table_kernel, pack_grid(cosines, 1), call, cosines);
}

void enqueue(Context& context, const kernel::NormRope& call) {
  with_packs(call.qk.dtype, has_packed_halves(call) && packed(call.out, call.v_out), [&]<class T>(T, auto width) {
    const HeadLayout layout = layout_of(call.qk, call.v, call.head_dim(), width);
    launch(context, norm_rope_kernel<T, width()>, grid_of(call.qk, layout), call, layout);
  });
}

size_t scratch_bytes(const kernel::NormRopeBackward& call) {
  return kTrainingBlocks * 2 * std::max(call.dq_weight.bytes(), call.dk_weight.bytes());
}

void enqueue(Context& context, const kernel::NormRopeBackward& call) {
  with_packs(call.dqk.dtype, has_packed_halves(call.forward) && packed(call.dqk, call.dv), [&]<class T>(T, auto width) {
    const HeadLayout layout = layout_of(call.dqk, call.forward.v, call.forward.head_dim(), width);
    const Grid grid = grid_of(call.dqk, layout);
    if (!call.dq_weight && !call.dk_weight)
      return launch(context, norm_rope_backward_kernel<T, width()>, grid, call, layout);
    const int64_t dim = call.forward.head_dim();
    const Tensor parts = Tensor{context.scratch.data()}.reshaped(std::min(grid.blocks.x, +kTrainingBlocks), 2 * dim);
    launch(context, norm_rope_training_kernel<T, width()>,
           {blocks(parts.rows), kThreads, kThreads / layout.lanes * parts.cols * sizeof(float)}, call, layout,
           grid.blocks.x, parts);
    if (call.dq_weight) add_parts(context, parts.col_range(0, dim), call.dq_weight);
    if (call.dk_weight) add_parts(context, parts.col_range(dim, dim), call.dk_weight);
  });
}

}  // namespace ferrule::cuda
