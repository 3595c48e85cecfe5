#include "backend/cuda/latent/latent.cuh"
#include "backend/cuda/slow_paths.h"

// A token's queries, their gradients and its keys do not fit in shared memory together. So the weights and the
// gradients of the scores go to scratch, for a chunk of tokens at a time, and all else is tiles of products. Many
// tokens add to a row of dkeys, in no fixed order.
namespace ferrule::cuda {
namespace latent {
namespace {

constexpr int64_t kChunkBytes = int64_t{96} << 20;
constexpr int64_t kMaxChunkTokens = 1 << 15;
constexpr int kMeanWarps = 8;

// Scratch has a row for each head of each token. A grid's z counts those tokens.
struct Chunk {
  kernel::LatentAttentionBackward call;
  Plan plan;
  int first_token;
  Tensor weights;
  Tensor dscores;
  float* means;  // dout . out
};

template <class T>
struct TokenOperands {
  __device__ explicit TokenOperands(const Chunk& chunk)
      : plan(chunk.plan),
        token(chunk.first_token + blockIdx.z),
        slot(blockIdx.z * plan.heads),
        seen(plan.call.keys, token, plan.call.chosen) {}

  __device__ Operand<T> keys(int cols) const {
    return {at<T>(plan.call.keys.rows, seen.first_token), plan.call.keys.rows.stride, seen.size, cols, seen.chosen};
  }
  __device__ Operand<T> heads(const Tensor& tensor, int cols) const {
    return {at<T>(tensor, token), cols, plan.heads, cols};
  }
  __device__ Operand<T> factors(const Tensor& tensor) const {
    return {at<T>(tensor, slot), tensor.stride, plan.heads, static_cast<int>(tensor.cols)};
  }

  const Plan& plan;
  int token;
  int slot;
  TokenKeys seen;
};

template <class T>
__global__ void latent_means_kernel(const __grid_constant__ Chunk chunk) {
  begin_kernel();
  const Plan& plan = chunk.plan;
  const int head = blockIdx.x * kMeanWarps + warp_index();
  if (head >= plan.heads) return;
  float sum = 0;
  for (int col = lane_index() * kPack; col < plan.values; col += kWarp * kPack) {
    const auto out = load<T, kPack>(plan.call.out, chunk.first_token + blockIdx.z, head * plan.values + col);
    const auto dout = load<T, kPack>(chunk.call.dout, chunk.first_token + blockIdx.z, head * plan.values + col);
    for (int i = 0; i < kPack; ++i) sum += out[i] * dout[i];
  }
  sum = reduce_lanes(sum);
  if (lane_index() == 0) chunk.means[blockIdx.z * plan.heads + head] = sum;
}

template <class T>
using ScoreProduct = TileProduct<T, Depth::AlongRows, Depth::AlongRows>;
template <class T>
using QueryProduct = TileProduct<T, Depth::AlongRows, Depth::DownColumns>;
template <class T>
using KeyProduct = TileProduct<T, Depth::DownColumns, Depth::DownColumns>;

// It writes zeros from the token's last key to the end of its tile.
template <class T>
__global__ void __launch_bounds__(kProductThreads, 2) latent_dscores_kernel(const __grid_constant__ Chunk chunk) {
  begin_kernel();
  const Plan& plan = chunk.plan;
  const TokenOperands<T> own(chunk);
  const int key = blockIdx.x * kProductCols;
  const int head = blockIdx.y * kProductRows;
  if (key >= own.seen.size) return;
  __shared__ float log2_divisors[kProductRows];
  __shared__ float means[kProductRows];
  if (threadIdx.x < kProductRows) {
    const int row = min(head + static_cast<int>(threadIdx.x), plan.heads - 1);
    log2_divisors[threadIdx.x] = *at<float>(plan.call.log_sum_exp, own.token, row) * kLog2E;
    means[threadIdx.x] = chunk.means[own.slot + row];
  }
  const auto write = [&](const ScoreProduct<T>& product, const Tensor& target) {
    product.for_each(plan.heads - head, kProductCols, [&](int row, int col, const Floats<4>& quad) {
      store<T>(target, own.slot + head + row, key + col, quad);
    });
  };
  const float scale = plan.call.scale;
  ScoreProduct<T> weights;
  weights.add(own.heads(plan.call.q, plan.width).from(head, 0), own.keys(plan.width).from(key, 0));
  weights.transform(weights, [&](int row, int col, float score, float) {
    return key + col < own.seen.size ? quick_exp2(score * (scale * kLog2E) - log2_divisors[row]) : 0;
  });
  write(weights, chunk.weights);
  ScoreProduct<T> dscores;
  dscores.add(own.heads(chunk.call.dout, plan.values).from(head, 0), own.keys(plan.values).from(key, 0));
  dscores.transform(weights,
                    [&](int row, int, float dweight, float weight) { return scale * weight * (dweight - means[row]); });
  write(dscores, chunk.dscores);
}

template <class T>
__global__ void __launch_bounds__(kProductThreads, 4) latent_dq_kernel(const __grid_constant__ Chunk chunk) {
  begin_kernel();
  const Plan& plan = chunk.plan;
  const TokenOperands<T> own(chunk);
  const int first_col = blockIdx.x * kProductCols;
  const int head = blockIdx.y * kProductRows;
  QueryProduct<T> dq;
  dq.add(own.factors(chunk.dscores).from(head, 0), own.keys(plan.width).from(0, first_col));
  dq.for_each(plan.heads - head, plan.width - first_col, [&](int row, int col, const Floats<4>& quad) {
    store<T>(chunk.call.dq, own.token, (head + row) * plan.width + first_col + col, quad);
  });
}

__device__ void add_atomically(float* target, const Floats<4>& quad) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(target), float4{quad[0], quad[1], quad[2], quad[3]});
#else
  for (int i = 0; i < 4; ++i) atomicAdd(target + i, quad[i]);
#endif
}

template <class T>
__global__ void __launch_bounds__(kProductThreads, 4) latent_dkeys_kernel(const __grid_constant__ Chunk chunk) {
  begin_kernel();
  const Plan& plan = chunk.plan;
  const TokenOperands<T> own(chunk);
  const int first_col = blockIdx.x % ceil_div(plan.width, kProductCols) * kProductCols;
  const int key = blockIdx.x / ceil_div(plan.width, kProductCols) * kProductRows;
  if (key >= own.seen.size) return;
  // First for the rows as keys, then as values.
  const int steps = ceil_div(plan.heads, kProductDepth);
  KeyProduct<T> dkeys;
  dkeys.add_steps(first_col < plan.values ? 2 * steps : steps, [&](int step) {
    const bool as_keys = step < steps;
    const int head = (as_keys ? step : step - steps) * kProductDepth;
    const Operand<T> heads = as_keys ? own.heads(plan.call.q, plan.width) : own.heads(chunk.call.dout, plan.values);
    return Operands<T>{own.factors(as_keys ? chunk.dscores : chunk.weights).from(head, key),
                       heads.from(head, first_col)};
  });
  dkeys.for_each(own.seen.size - key, plan.width - first_col, [&](int row, int col, const Floats<4>& quad) {
    add_atomically(at<float>(chunk.call.dkeys, own.seen.row(key + row), first_col + col), quad);
  });
}

int64_t cols_of_scores(const Plan& plan) { return round_up(plan.most_keys, kProductCols); }

int64_t bytes_per_token(const Plan& plan) {
  return plan.heads * static_cast<int64_t>(2 * cols_of_scores(plan) * size_of(plan.call.q.dtype) + sizeof(float));
}

template <class T>
void run_chunk(Context& context, const Chunk& chunk, int64_t tokens) {
  const Plan& plan = chunk.plan;
  const int head_tiles = ceil_div(plan.heads, kProductRows);
  const int col_tiles = ceil_div(plan.width, kProductCols);
  launch(context, latent_means_kernel<T>, {blocks(ceil_div(plan.heads, kMeanWarps), 1, tokens), kMeanWarps * kWarp},
         chunk);
  launch(context, latent_dscores_kernel<T>,
         ScoreProduct<T>::grid(blocks(ceil_div(plan.most_keys, kProductCols), head_tiles, tokens)), chunk);
  launch(context, latent_dq_kernel<T>, QueryProduct<T>::grid(blocks(col_tiles, head_tiles, tokens)), chunk);
  launch(context, latent_dkeys_kernel<T>,
         KeyProduct<T>::grid(blocks(col_tiles * ceil_div(plan.most_keys, kProductRows), 1, tokens)), chunk);
}

}  // namespace
}  // namespace latent

size_t scratch_bytes(const kernel::LatentAttentionBackward& call) {
  if (!is_half(call.dq.dtype)) return 0;
  const int64_t each = latent::bytes_per_token(latent::Plan(call.forward));
  return std::min(call.dq.rows * each, std::max(latent::kChunkBytes, each));
}

std::string slow_path(const kernel::LatentAttentionBackward& call) {
  if (latent::has_half_packs(call.forward, call.dout, call.dq, call.dkeys)) return {};
  return "latent attention's backward pass runs without tensor cores, which need sizes that are multiples of 8";
}

void enqueue(Context& context, const kernel::LatentAttentionBackward& call) {
  using namespace latent;
  if (!has_half_packs(call.forward, call.dout, call.dq, call.dkeys)) return attend_plainly(context, call);
  const Plan plan(call.forward);
  const int64_t step = std::clamp<int64_t>(kChunkBytes / bytes_per_token(plan), 1, kMaxChunkTokens);
  for (int64_t first = 0; first < call.dq.rows; first += step) {
    const int64_t tokens = std::min(step, call.dq.rows - first);
    const int64_t rows = tokens * plan.heads;
    const Tensor both = Tensor{context.scratch.data(), call.dq.dtype}.reshaped(2 * rows, cols_of_scores(plan));
    const Chunk chunk{call,
                      plan,
                      static_cast<int>(first),
                      both.row_range(0, rows),
                      both.row_range(rows, rows),
                      both.as<float>(2 * rows)};
    with_half(call.dq.dtype, [&]<class T>(T) { run_chunk<T>(context, chunk, tokens); });
  }
}

}  // namespace ferrule::cuda
