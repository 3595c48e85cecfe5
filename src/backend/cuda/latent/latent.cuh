#pragma once

#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/latent/key_rows.cuh"
#include "backend/cuda/matmul/tile_product.cuh"

// What the kernels of latent attention share. On tensor cores, a block has 64 heads of one token, which are the rows of
// its products, and a split of their keys. Rows are padded to these sizes, and each warp sums half of the values.
namespace ferrule::cuda::latent {

constexpr int kWidth = 576;
constexpr int kValues = 512;
constexpr int kBlockHeads = 64;
constexpr int kSplitKeys = 64;  // splits start at multiples of this

using HalfState = Softmax<kValues / 2>;

struct Plan {
  explicit Plan(const kernel::LatentAttention& call)
      : call(call),
        width(static_cast<int>(call.keys.rows.cols)),
        values(static_cast<int>(call.value_dim)),
        heads(static_cast<int>(call.q.cols / width)),
        most_keys(
            static_cast<int>(std::min(call.keys.max_context, call.chosen ? call.chosen.cols : call.keys.max_context))) {
  }

  kernel::LatentAttention call;
  int width;
  int values;
  int heads;
  int most_keys;  // of any token
  int splits = 1;
  // If there are several, each leaves its output and log2 of its divisor, as [tokens][heads][splits].
  float* parts = nullptr;
  float* log2_divisors = nullptr;

  __device__ int part_of(int token, int head, int split) const { return (token * heads + head) * splits + split; }

  // Late splits of a token with few keys get none.
  __device__ int keys_per_split(int keys) const { return round_up(ceil_div(keys, splits), kSplitKeys); }
};

// A block's work. Late tokens come first, since they may have more keys.
struct Piece {
  __device__ explicit Piece(const Plan& plan)
      : token((gridDim.x - 1 - blockIdx.x) / ceil_div(plan.heads, kBlockHeads)),
        first_head(blockIdx.x % ceil_div(plan.heads, kBlockHeads) * kBlockHeads),
        keys(plan.call.keys, token, plan.call.chosen),
        first_key(blockIdx.y * plan.keys_per_split(keys.size)),
        count(min(keys.size - first_key, plan.keys_per_split(keys.size))) {}

  // All heads see the same keys, which are numbered from the first of the split.
  __device__ WarpRanges ranges() const {
    return WarpRanges([&](int) { return KeyRange{0, count - 1}; });
  }

  // Finishes and writes a warp's 16 heads from `row` of the block on, in one half of the values.
  template <class T>
  __device__ void write(const Plan& plan, HalfState& state, int row, int side) const {
    const kernel::LatentAttention& call = plan.call;
    state.finish();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = first_head + row + Sums::row_of_half(half);
      if (head >= plan.heads || side != 0 || lane_index() % 4 != 0) continue;
      if (plan.splits > 1) {
        plan.log2_divisors[plan.part_of(token, head, blockIdx.y)] = state.log2_sum_exp(half);
      } else if (call.log_sum_exp.data != nullptr) {
        *at<float>(call.log_sum_exp, token, head) = state.log2_sum_exp(half) / kLog2E;
      }
    }
#pragma unroll
    for (int d = 0; d < kValues / 2 / kFragment; ++d) {
      for_each_quad(state.out[d], [&](int own_row, int own_col, const Floats<4>& quad) {
        const int head = first_head + row + own_row;
        const int col = side * kValues / 2 + d * kFragment + own_col;
        if (head >= plan.heads || col >= plan.values) return;
        plan.splits > 1 ? store(plan.parts + plan.part_of(token, head, blockIdx.y) * plan.values + col, quad)
                        : store<T>(call.out, token, head * plan.values + col, quad);
      });
    }
  }

  int token;
  int first_head;
  TokenKeys keys;
  int first_key;
  int count;  // of its keys, perhaps none or less
};

// Whether the rows of these, and of each head, are whole packs of a 16-bit type.
template <class... Tensors>
bool has_half_packs(const kernel::LatentAttention& call, const Tensors&... others) {
  return is_half(call.q.dtype) && call.value_dim % kPack == 0 && packed(call.q, call.keys.rows, call.out, others...);
}

// For any type, size and alignment.
void attend_plainly(Context& context, const Plan& plan);
void attend_plainly(Context& context, const kernel::LatentAttentionBackward& call);

void attend_on_hopper(Context& context, const Plan& plan, dim3 grid);

}  // namespace ferrule::cuda::latent
