#include "generate/kv_cache.h"

#include "core/error.h"

namespace ferrule {

using kernel::kCacheBlockTokens;

KvCache::KvCache(Workspace& workspace, DType dtype, std::span<const int64_t> widths, int64_t tokens)
    : block_count_(ceil_div(tokens, kCacheBlockTokens)) {
  for (const int64_t width : widths) {
    tensors_.push_back(workspace[Region::Cache].take(dtype, block_count_ * kCacheBlockTokens, width));
  }
}

void KvCache::resize(Blocks& sequence, int64_t tokens) {
  const int64_t wanted = ceil_div(tokens, kCacheBlockTokens);
  if (wanted - std::ssize(sequence) > std::ssize(returned_) + block_count_ - never_used_) {
    throw Error("the KV cache of {} tokens has no room for {}", block_count_ * kCacheBlockTokens, tokens);
  }
  for (; std::ssize(sequence) > wanted; sequence.pop_back()) returned_.push_back(sequence.back());
  while (std::ssize(sequence) < wanted) {
    if (returned_.empty()) returned_.push_back(never_used_++);
    sequence.push_back(returned_.back());
    returned_.pop_back();
  }
}

}  // namespace ferrule
