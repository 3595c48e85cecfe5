#include "cache/kv_cache.h"

#include <algorithm>
#include <utility>

namespace ferrule {
namespace {

constexpr int64_t kMostMoves = 128;

}  // namespace

KvCache::KvCache(Context& context, std::span<const MixerState> states, DType dtype, std::vector<StateGroup> groups,
                 bool padded)
    : context_(context), groups_(std::move(groups)), block_rows_(groups_.size()) {
  Arena& arena = context.workspace()[Region::Cache];
  for (const MixerState& state : states) {
    const size_t group = groups_of_states_.emplace_back(group_of(state, groups_));
    const int64_t blocks = groups_[group].blocks + (padded ? 1 : 0);
    const int64_t width = stored_width(state, dtype);
    tensors_.push_back(groups_[group].is_recurrent() ? arena.take(DType::F32, blocks, width).col_range(0, state.width)
                                                     : arena.take(dtype, blocks * kernel::kCacheBlockTokens, width));
    if (const auto bytes = static_cast<int64_t>(block_bytes_of(state, dtype)); bytes > 0)
      block_rows_[group].push_back({tensors_.back().data, DType::U8, blocks, bytes, bytes});
  }
  indices_ = arena.take(DType::I32, 1, 2 * kMostMoves);
}

void KvCache::copy(size_t group, Move move) { move_all(group, std::span(&move, 1), {}, {}); }
void KvCache::store(size_t group, std::span<const Move> moves, const Tensor& host) { move_all(group, moves, {}, host); }
void KvCache::restore(size_t group, std::span<const Move> moves, const Tensor& host) {
  move_all(group, moves, host, {});
}

void KvCache::move_all(size_t group, std::span<const Move> moves, const Tensor& host_source,
                       const Tensor& host_target) {
  for (int64_t first = 0; first < std::ssize(moves); first += kMostMoves) {
    const int64_t count = std::min<int64_t>(kMostMoves, std::ssize(moves) - first);
    std::vector<int32_t> indices(static_cast<size_t>(2 * count));
    for (int64_t i = 0; i < count; ++i) {
      indices[i] = moves[first + i].from;
      indices[count + i] = moves[first + i].to;
    }
    context_.stream().upload(indices_.col_range(0, 2 * count), indices.data());
    int64_t offset = 0;
    for (const Tensor& own : block_rows_[group]) {
      const auto side = [&](const Tensor& host) { return host ? host.col_range(offset, own.cols) : own; };
      context_.launch(kernel::MoveRows{side(host_source), indices_.col_range(0, count), side(host_target),
                                       indices_.col_range(count, count)});
      offset += own.cols;
    }
    context_.stream().flush();
  }
}

}  // namespace ferrule
