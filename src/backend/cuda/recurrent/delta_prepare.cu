#include "backend/cuda/recurrent/delta_chunks.cuh"

// Computes the ChunkFactors, with a warp for each chunk and value head.
namespace ferrule::cuda {
namespace {

constexpr int kWarps = 4;

// A chunk of one head's queries or keys, straight from global memory. A lane takes whole packs, which permutes the
// columns in a way that the products of rows with rows do not notice.
template <class T>
struct HeadRows {
  Left fragments[kChunkFragments][kDimFragments];

  __device__ HeadRows(const Tensor& tensor, const Piece& piece, int head) {
#pragma unroll
    for (int eighth = 0; eighth < kChunk / 8; ++eighth) {
      const int row = eighth * 8 + lane_index() / 4;
      const auto* packs =
          reinterpret_cast<const uint4*>(at<T>(tensor, piece.first + row, head * kDim)) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < kDimFragments; i += 2) {
        const uint4 pack = row < piece.rows ? packs[2 * i] : uint4{};
        Left* pair = &fragments[eighth / 2][i];
        pair[0].pairs[eighth % 2] = pack.x;
        pair[0].pairs[eighth % 2 + 2] = pack.y;
        pair[1].pairs[eighth % 2] = pack.z;
        pair[1].pairs[eighth % 2 + 2] = pack.w;
      }
    }
  }

  // Fragment (row, col) of this * other'.
  __device__ Sums times(const HeadRows& other, int row, int col) const {
    Sums sums;
#pragma unroll
    for (int i = 0; i < kDimFragments; ++i) multiply_add<T>(sums, fragments[row][i], as_right(other.fragments[col][i]));
    return sums;
  }
};

struct alignas(16) WarpMemory {
  float system[kChunk][kChunk + 4];  // beta * D * K K'
  float key_squares[kChunk];
  float query_squares[kChunk];
};

__device__ void put_diagonal(float* diagonal, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < Sums::kCount; ++i) {
    if (Sums::row(i) == Sums::col(i)) diagonal[Sums::row(i)] = sums[i];
  }
}

// Any factor is right for a row of zeros, and the formula's 1,000 could overflow float16.
__device__ float factor_for(float squares) { return squares == 0 ? 0 : inverse_norm(squares); }

// Forward substitution in float32, with a lane for each column.
template <class T>
__device__ void put_solve(Triangle<true>& solve, const WarpMemory& memory, float beta) {
  const int lane = lane_index();
  float column[kChunk];
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    float value = row == lane ? beta : 0;
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const auto terms = read_pack<4>(&memory.system[row][first]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < row) value -= terms[i] * column[first + i];
      }
    }
    column[row] = value;
  }
#pragma unroll
  for (int row = 0; row < solve.kSide; ++row) {
    const float* part = column + 8 * row;
    if (row < lane / 8) continue;
    solve.lines[solve.quarter(row, lane / 8)][lane % 8] = {pair_of<T>(part[0], part[1]), pair_of<T>(part[2], part[3]),
                                                           pair_of<T>(part[4], part[5]), pair_of<T>(part[6], part[7])};
  }
}

template <class T>
__device__ DecaySum decay_sum(const kernel::GatedDelta& call, int head, int first, int rows) {
  return DecaySum::of(DecayRule(call, head).log_decay(input_of_lane<T>(call.a, head, first, rows)),
                      call.sequences.positions, first, rows);
}

// Block 0 sets up the queue of scans instead.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 4)
    prepare_chunks_kernel(kernel::GatedDelta call, ForwardScratch scratch, SpanDecays* decays, int heads, int group) {
  __shared__ WarpMemory of_warp[kWarps];
  begin_kernel();
  if (blockIdx.x == 0) return scratch.set_up_queue(call.sequences);
  const int index = (blockIdx.x - 1) * kWarps + uniform_warp_index();
  const int head = index % heads;
  if (index / heads >= scratch.chunks) return;
  const Piece piece = piece_at<kChunk>(call.sequences, index / heads);
  if (piece.rows <= 0 || (has_states(call.sequences) && piece.end - piece.begin == 1)) return;
  WarpMemory& memory = of_warp[warp_index()];
  ChunkFactors& factors = scratch.factors[index];
  const int lane = lane_index();

  const HeadRows<T> k(call.k, piece, head / group);
  const float beta = lane < piece.rows ? sigmoid_for<T>(load<T, 1>(call.b, piece.first + lane, head)[0]) : 0;
  const DecaySum decay = decay_sum<T>(call, head, piece.first, piece.rows);
  const HeadRows<T> q(call.q, piece, head / group);
  Sums kk[kChunkFragments][kChunkFragments];
  Sums qk[kChunkFragments][kChunkFragments];
#pragma unroll
  for (int row = 0; row < kChunkFragments; ++row) {
    put_diagonal(memory.query_squares + row * kFragment, q.times(q, row, row));
#pragma unroll
    for (int col = 0; col <= row; ++col) {
      kk[row][col] = k.times(k, row, col);
      qk[row][col] = q.times(k, row, col);
    }
    put_diagonal(memory.key_squares + row * kFragment, kk[row][row]);
  }
  __syncwarp();
  const float key_factor = factor_for(memory.key_squares[lane]);
  const float query_factor = factor_for(memory.query_squares[lane]) * kTunedQueryScale;
  const DecaySum last = decay.of_lane(kWarp - 1);
  factors.key_read[lane] = decay.since_beginning() * key_factor;
  factors.query_read[lane] = decay.since_beginning() * query_factor;
  factors.write[lane] = last.since(lane, decay.log2_decay) * key_factor;
  if (lane == 0) factors.carry = last.since_beginning();

#pragma unroll
  for (int row = 0; row < factors.mix.kSide; ++row) {
    const int token = 8 * row + lane / 4;
    const DecaySum own = decay.of_lane(token);
    const float system_factor = __shfl_sync(kAllLanes, beta * key_factor, token);
    const float mix_factor = __shfl_sync(kAllLanes, query_factor, token);
#pragma unroll
    for (int col = 0; col <= row; ++col) {
      float mix[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int other = 8 * col + lane % 4 * 2 + i;
        const int value = col % 2 * 4 + row % 2 * 2 + i;
        const float between = own.since(other, __shfl_sync(kAllLanes, decay.log2_decay, other)) *
                              __shfl_sync(kAllLanes, key_factor, other);
        memory.system[token][other] = kk[row / 2][col / 2][value] * between * system_factor;
        mix[i] = other <= token ? qk[row / 2][col / 2][value] * between * mix_factor : 0;
      }
      reinterpret_cast<uint32_t*>(factors.mix.lines[factors.mix.quarter(row, col)])[lane] = pair_of<T>(mix[0], mix[1]);
    }
  }
  __syncwarp();
  put_solve<T>(factors.solve, memory, beta);
  if (const int next = piece.first + kChunk; decays != nullptr && piece.first % kSpan == 0) {
    put_span_decays(decays[piece.first / kSpan * heads + head], decay,
                    decay_sum<T>(call, head, next, static_cast<int>(call.v.rows) - next));
  }
}

}  // namespace

void prepare_chunks(Context& context, const kernel::GatedDelta& call, const ForwardScratch& scratch,
                    SpanDecays* decays) {
  const int heads = static_cast<int>(call.value_heads());
  with_half(call.v.dtype, [&]<class T>(T) {
    launch(context, prepare_chunks_kernel<T>,
           {blocks(1 + ceil_div<int64_t>(scratch.chunks * heads, kWarps)), kWarps * kWarp}, call, scratch, decays,
           heads, group_of(call));
  });
}

}  // namespace ferrule::cuda
