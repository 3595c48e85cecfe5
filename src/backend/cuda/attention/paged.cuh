#pragma once

#include "backend/cuda/attention/cache.cuh"
#include "backend/cuda/attention/splits.cuh"

// What prefill and decode share.
namespace ferrule::cuda {

static_assert(kFlashTile == kernel::kCacheBlockTokens, "no stage of keys may span two blocks of the cache");

__host__ __device__ inline int64_t sequences_of(const kernel::PagedAttention& call) { return call.offsets.cols - 1; }

__device__ inline KeyRange range_at(const kernel::AttentionInputs& in, int position) {
  return {position - reach(in, position), position};
}

// No kernel reads a key before the start of its window's first block: such blocks may have been freed.
__device__ inline int block_start(int position) { return position / kFlashTile * kFlashTile; }

// The most tiles of keys that so many consecutive queries read.
inline int64_t most_key_tiles(const kernel::PagedAttention& call, int64_t tile_keys, int64_t queries) {
  const int64_t in_window = call.in.window + std::min(queries, call.max_queries) - 1 + (kFlashTile - 1);
  return ceil_div(call.in.window > 0 ? std::min(in_window, call.max_context) : call.max_context, tile_keys);
}

// The rows of a stage from position `key` on that lie in a range of positions.
struct WantedRows {
  __device__ WantedRows(int key, const KeyRange& keys) : first(keys.first - key), count(keys.last + 1 - keys.first) {}
  __device__ bool holds(int row) const { return static_cast<unsigned>(row - first) < count; }

  int first;
  unsigned count;
};

// Stands in for KeyStages where the cache is quantized.
template <class T, int Dim>
struct CodeStages {
  static constexpr int kKeys = stage_keys(Dim);

  // Of the keys, and of the values.
  struct alignas(16) Codes {
    int8_t codes[kKeys][Dim];
    float scales[kKeys];
  };

  KeyStage<T, Dim> decoded;
  Codes stages[2][2];

  __device__ KeyStage<T, Dim>& spare() { return decoded; }

  template <int Threads>
  __device__ const KeyStage<T, Dim>& open(int stage) {
    constexpr int kRowPacks = Dim / kPack;
    const int col = threadIdx.x % kRowPacks * kPack;
#pragma unroll
    for (int first = 0; first < 2 * kKeys; first += Threads / kRowPacks) {
      const Codes& source = stages[stage][first / kKeys];
      const int row = first % kKeys + threadIdx.x / kRowPacks;
      *reinterpret_cast<uint4*>(&(first < kKeys ? decoded.k : decoded.v).values[row][col]) =
          decoded_pack<T>(*reinterpret_cast<const uint2*>(&source.codes[row][col]), source.scales[row]);
    }
    __syncthreads();
    return decoded;
  }

  // Starts to read the wanted rows of one head from cache row `first` on, and makes the rest zeros.
  template <int Threads, int Bytes>
  __device__ static void fetch(Codes& target, const kernel::PagedAttention& call, int64_t first, WantedRows rows,
                               int head) {
    constexpr int kRowPieces = Dim / Bytes;
    const int col = threadIdx.x % kRowPieces * Bytes;
#pragma unroll
    for (int pass = 0; pass < kKeys; pass += Threads / kRowPieces) {
      const int row = pass + threadIdx.x / kRowPieces;
      fetch_pack<Bytes>(shared_address(&target.codes[row][col]), codes_at(call, first + row, head) + col,
                        rows.holds(row) && col < call.in.head_dim);
    }
    if (const int row = threadIdx.x; row < kKeys) {
      fetch_pack<sizeof(float)>(shared_address(&target.scales[row]), scale_at(call, first + row, head),
                                rows.holds(row));
    }
  }
};

// These read the stage of keys that starts at position `key`, as far as it lies within `keys`, and make the rest zeros.
template <int Threads, class T, int Dim>
__device__ void fetch_block(KeyStages<T, Dim>& target, int stage, const kernel::PagedAttention& call,
                            const Heads& heads, int sequence, int key_head, int key, const KeyRange& keys) {
  constexpr int kRowPacks = Dim / kPack;
  const int own = threadIdx.x / kRowPacks;
  const int col = threadIdx.x % kRowPacks * kPack;
  const WantedRows rows(key, keys);
  const T* source =
      at<T>(call.cache, (key <= keys.last ? cache_row(call, sequence, key) : 0) + own, key_head * heads.dim + col);
  KeyStage<T, Dim>& tiles = target.stages[stage];
#pragma unroll
  for (int pass = 0; pass < stage_keys(Dim); pass += Threads / kRowPacks) {
    const bool present = rows.holds(pass + own) && col < heads.dim;
    const T* pack = source + pass * call.cache.stride;
    fetch_pack(shared_address(&tiles.k.values[pass + own][col]), pack, present);
    fetch_pack(shared_address(&tiles.v.values[pass + own][col]), pack + call.in.k.cols, present);
  }
}

template <int Threads, class T, int Dim>
__device__ void fetch_block(CodeStages<T, Dim>& target, int stage, const kernel::PagedAttention& call,
                            const Heads& heads, int sequence, int key_head, int key, const KeyRange& keys) {
  const int64_t row = key <= keys.last ? cache_row(call, sequence, key) : 0;
  for (int half = 0; half < 2; ++half) {
    auto& codes = target.stages[stage][half];
    const int head = half * heads.keys + key_head;
    (heads.dim | call.cache.stride) % 16 == 0
        ? target.template fetch<Threads, 16>(codes, call, row, {key, keys}, head)
        : target.template fetch<Threads, kPack>(codes, call, row, {key, keys}, head);
  }
}

// Calls `body` with a value of the type, the padded head size as a constant, and the type of the cache's stages.
template <class Body>
void with_stages(const kernel::PagedAttention& call, Body body) {
  with_head_size(call.in, [&]<class T, class Dim>(T type, Dim dim) {
    is_quantized(call.cache) ? body(type, dim, std::type_identity<CodeStages<T, Dim::value>>{})
                             : body(type, dim, std::type_identity<KeyStages<T, Dim::value>>{});
  });
}

// For calls that fit the tensor cores, with at most one new token in each sequence.
void enqueue_decode(Context& context, const kernel::PagedAttention& call);

}  // namespace ferrule::cuda
