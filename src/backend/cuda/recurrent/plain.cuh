#pragma once

#include "backend/cuda/recurrent/decay.cuh"

// What the token-by-token kernels of Gated DeltaNet and of Mamba-2 share.
//
// The columns of a state do not affect each other, so in the scans a warp keeps a few of them in registers. The
// backward call scans in both directions, and saves the state and its gradient once a chunk. Then the chunks are
// independent.
namespace ferrule::cuda::plain {

constexpr int kScanWarps = 4;
constexpr int kCols = 4;                                     // of the state, for each warp
constexpr int kLaneRows = kernel::kMaxDeltaHeadDim / kWarp;  // of the state, for each lane
static_assert(kernel::kMaxScanStateDim <= kLaneRows * kWarp);
constexpr int kChunk = kWarp;

// One instance serves all types, since these kernels are not the fast ones.
__device__ inline float get(const Tensor& tensor, int64_t row, int64_t col) {
  if (tensor.dtype == DType::F32) return *at<float>(tensor, row, col);
  const uint16_t bits = *at<uint16_t>(tensor, row, col);
  return tensor.dtype == DType::BF16 ? __uint_as_float(uint32_t{bits} << 16) : __half2float(__ushort_as_half(bits));
}

__device__ inline void put(const Tensor& tensor, int64_t row, int64_t col, float value) {
  if (tensor.dtype == DType::F32) {
    *at<float>(tensor, row, col) = value;
  } else {
    *at<uint16_t>(tensor, row, col) = tensor.dtype == DType::BF16 ? __bfloat16_as_ushort(__float2bfloat16(value))
                                                                  : __half_as_ushort(__float2half(value));
  }
}

// A head's state is [key_dim, value_dim].
struct Shape {
  int key_dim;
  int value_dim;
  int heads;
  int group;  // heads that share their keys
};

// What the scans of the backward call leave for its last kernel.
struct SavedStates {
  int64_t chunks;
  float* states;   // before each chunk: [chunks, heads, value_dim, key_dim]
  float* dstates;  // the gradient of the state after each chunk, likewise
  Tensor du;       // the gradient of what each token writes along its key: [tokens, heads * value_dim]
  DecayGradientParts parts;

  SavedStates(ScratchParts& scratch, const Shape& shape, int64_t tokens)
      : chunks(ceil_div<int64_t>(tokens, kChunk)),
        states(scratch.take<float>(offset(shape, chunks, 0, 0))),
        dstates(scratch.take<float>(offset(shape, chunks, 0, 0))),
        du(scratch.take_matrix(tokens, int64_t{shape.heads} * shape.value_dim)),
        parts(scratch, chunks, shape.heads) {}

  __host__ __device__ static int64_t offset(const Shape& shape, int64_t chunk, int head, int col) {
    return ((chunk * shape.heads + head) * shape.value_dim + col) * shape.key_dim;
  }
};

// A vector of key_dim, spread over a warp.
struct KeyVector {
  float values[kLaneRows] = {};

  __device__ static int index(int i) { return i * kWarp + threadIdx.x % kWarp; }

  template <class Source>
  __device__ void fill(int count, Source source) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) values[i] = index(i) < count ? source(index(i)) : 0;
  }

  __device__ void write(float* target, int count, int stride) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if (index(i) < count) target[index(i) * stride] = values[i];
    }
  }

  __device__ float dot(const KeyVector& other) const {
    float sum = 0;
    for (int i = 0; i < kLaneRows; ++i) sum = fmaf(values[i], other.values[i], sum);
    return reduce_lanes(sum);
  }

  __device__ void scale(float factor) {
    for (float& value : values) value *= factor;
  }

  __device__ void add(const KeyVector& other, float factor) {
    for (int i = 0; i < kLaneRows; ++i) values[i] = fmaf(other.values[i], factor, values[i]);
  }
};

// A warp's share of a scan: the rows of sequence blockIdx.x, or of the packed sequences that start in that chunk.
struct Scan {
  int head = blockIdx.y;
  int first_col = (blockIdx.z * kScanWarps + threadIdx.x / kWarp) * kCols;
  int cols;
  int begin;
  int end;

  __device__ Scan(const kernel::Recurrence& sequences, const Shape& shape) : cols(shape.value_dim - first_col) {
    if (has_states(sequences)) {
      begin = int_at(sequences.offsets, blockIdx.x);
      end = int_at(sequences.offsets, blockIdx.x + 1);
      return;
    }
    const int tokens = static_cast<int>(sequences.positions.cols);
    const auto next_start = [&](int row, int limit) {
      for (; row < limit; row += kWarp) {
        const int own = row + threadIdx.x % kWarp;
        const uint32_t starts = __ballot_sync(kAllLanes, own >= limit || int_at(sequences.positions, own) == 0);
        if (starts != 0) return row + __ffs(starts) - 1;
      }
      return limit;
    };
    const int chunk_end = min(static_cast<int>(blockIdx.x + 1) * kChunk, tokens);
    begin = next_start(blockIdx.x * kChunk, chunk_end);
    end = begin < chunk_end ? next_start(chunk_end, tokens) : begin;
  }

  // Calls body(index among the warp's columns, column of the head).
  template <class Body>
  __device__ void for_each_col(Body body) const {
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      if (c < cols) body(c, first_col + c);
    }
  }

  // Leaves the zeros of a sequence that has no past.
  __device__ void read_state(const kernel::Recurrence& sequences, const Shape& shape, KeyVector (&state)[kCols]) const {
    if (!has_states(sequences) || int_at(sequences.positions, begin) == 0) return;
    const float* source = source_state(sequences, blockIdx.x) + head * shape.key_dim * shape.value_dim;
    for_each_col([&](int c, int col) {
      state[c].fill(shape.key_dim, [&](int i) { return source[i * shape.value_dim + col]; });
    });
  }

  __device__ void write_state(const kernel::Recurrence& sequences, const Shape& shape,
                              const KeyVector (&state)[kCols]) const {
    if (!has_states(sequences)) return;
    float* target = target_state(sequences, blockIdx.x) + head * shape.key_dim * shape.value_dim;
    for_each_col([&](int c, int col) { state[c].write(target + col, shape.key_dim, shape.value_dim); });
  }
};

inline Grid scan_grid(const kernel::Recurrence& sequences, const Shape& shape) {
  const int64_t scans =
      has_states(sequences) ? sequences.sources.cols : ceil_div<int64_t>(sequences.positions.cols, kChunk);
  return {blocks(scans, shape.heads, ceil_div(shape.value_dim, kScanWarps * kCols)), kScanWarps * kWarp};
}

// Sums each of the values over the block, and returns sum number threadIdx.x % kWarp.
__device__ inline float reduce_each(const float (&values)[kChunk]) {
  __shared__ float of_warp[kLaneRows][kChunk];
  __syncthreads();
#pragma unroll
  for (int t = 0; t < kChunk; ++t) {
    const float sum = reduce_lanes(values[t]);
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp][t] = sum;
  }
  __syncthreads();
  float sum = 0;
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) sum += of_warp[warp][threadIdx.x % kWarp];
  return sum;
}

}  // namespace ferrule::cuda::plain
