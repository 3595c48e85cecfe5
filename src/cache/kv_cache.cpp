#include "cache/kv_cache.h"

#include <algorithm>

#include "core/error.h"

namespace ferrule {
namespace {

using kernel::kCacheBlockTokens;

constexpr int64_t kMostMoves = 128;

int64_t cols_of(const MixerState& state, DType dtype) {
  if (dtype == DType::U8 && state.head_dim == 0)
    throw InputError("this architecture caches a compressed latent, which has no 8-bit form; leave out --kv-bits 8");
  return dtype == DType::U8 ? kernel::quantized_cache_cols(state.width, state.head_dim) : state.width;
}

Tensor as_block_rows(const Tensor& cache) {
  const auto bytes = static_cast<int64_t>(cache.row_range(0, kCacheBlockTokens).bytes());
  return {cache.data, DType::U8, cache.rows / kCacheBlockTokens, bytes, bytes};
}

}  // namespace

KvCache::KvCache(Context& context, std::span<const MixerState> states, DType dtype, int64_t blocks)
    : context_(context), block_bytes_(block_bytes(states, dtype)) {
  Arena& arena = context.workspace()[Region::Cache];
  for (const MixerState& state : states)
    tensors_.push_back(arena.take(dtype, blocks * kCacheBlockTokens, cols_of(state, dtype)));
  indices_ = arena.take(DType::I32, 1, 2 * kMostMoves);
}

size_t KvCache::block_bytes(std::span<const MixerState> states, DType dtype) {
  size_t bytes = 0;
  for (const MixerState& state : states) bytes += kCacheBlockTokens * cols_of(state, dtype) * size_of(dtype);
  return bytes;
}

void KvCache::copy(Move move) { move_all(std::span(&move, 1), {}, {}); }
void KvCache::store(std::span<const Move> moves, const Tensor& host) { move_all(moves, {}, host); }
void KvCache::restore(std::span<const Move> moves, const Tensor& host) { move_all(moves, host, {}); }

void KvCache::move_all(std::span<const Move> moves, const Tensor& host_source, const Tensor& host_target) {
  for (int64_t first = 0; first < std::ssize(moves); first += kMostMoves) {
    const int64_t count = std::min(kMostMoves, std::ssize(moves) - first);
    std::vector<int32_t> indices(static_cast<size_t>(2 * count));
    for (int64_t i = 0; i < count; ++i) {
      indices[i] = moves[first + i].from;
      indices[count + i] = moves[first + i].to;
    }
    context_.stream().upload(indices_.col_range(0, 2 * count), indices.data());
    int64_t offset = 0;
    for (const Tensor& tensor : tensors_) {
      if (tensor.cols == 0) continue;
      const Tensor own = as_block_rows(tensor);
      const auto side = [&](const Tensor& host) { return host ? host.col_range(offset, own.cols) : own; };
      context_.launch(kernel::MoveRows{side(host_source), indices_.col_range(0, count), side(host_target),
                                       indices_.col_range(count, count)});
      offset += own.cols;
    }
    context_.stream().flush();
  }
}

}  // namespace ferrule
