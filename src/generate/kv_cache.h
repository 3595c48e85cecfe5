#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/workspace.h"

namespace ferrule {

// The state of a model's token mixers, in blocks of kCacheBlockTokens that sequences take and give back.
// It knows only how wide each mixer's state is.
class KvCache {
 public:
  using Blocks = std::vector<int32_t>;

  KvCache(Workspace& workspace, DType dtype, std::span<const int64_t> widths, int64_t tokens);

  std::span<const Tensor> tensors() const { return tensors_; }
  int64_t block_count() const { return block_count_; }

  // Takes or returns blocks until the sequence has just enough for `tokens`. Throws Error if none are left.
  void resize(Blocks& sequence, int64_t tokens);

 private:
  int64_t block_count_;
  std::vector<Tensor> tensors_;
  Blocks returned_;
  int32_t never_used_ = 0;
};

}  // namespace ferrule
