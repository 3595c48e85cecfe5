#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/cache_blocks.h"
#include "ops/context.h"

namespace ferrule {

// The state of a model's token mixers on the device: a tensor for each, with the blocks of its group.
class KvCache final : public CacheBlocks {
 public:
  // `padded` gives each group one more block, past those that it counts, for the padding rows of a graph.
  KvCache(Context& context, std::span<const MixerState> states, DType dtype, std::vector<StateGroup> groups,
          bool padded);

  std::span<const Tensor> tensors() const { return tensors_; }
  std::span<const size_t> groups_of_states() const { return groups_of_states_; }

  std::span<const StateGroup> groups() const override { return groups_; }
  void copy(size_t group, Move move) override;
  void store(size_t group, std::span<const Move> moves, const Tensor& host) override;
  void restore(size_t group, std::span<const Move> moves, const Tensor& host) override;

 private:
  void move_all(size_t group, std::span<const Move> moves, const Tensor& host_source, const Tensor& host_target);

  Context& context_;
  std::vector<StateGroup> groups_;
  std::vector<size_t> groups_of_states_;
  std::vector<Tensor> tensors_;
  std::vector<std::vector<Tensor>> block_rows_;  // each group's tensors as bytes, with a row for each block
  Tensor indices_;
};

}  // namespace ferrule
