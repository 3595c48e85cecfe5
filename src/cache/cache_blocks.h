#pragma once

#include <cstdint>
#include <span>

#include "cache/state_group.h"

namespace ferrule {

// The numbered blocks of each group of a model's state, wherever they are.
class CacheBlocks {
 public:
  struct Move {
    int32_t from = 0;
    int32_t to = 0;
  };

  virtual ~CacheBlocks() = default;
  virtual std::span<const StateGroup> groups() const = 0;
  // These take their turn among the device's work. `host` is shared memory with a row of bytes for each block.
  virtual void copy(size_t group, Move move) = 0;
  virtual void store(size_t group, std::span<const Move> moves, const Tensor& host) = 0;
  virtual void restore(size_t group, std::span<const Move> moves, const Tensor& host) = 0;
};

}  // namespace ferrule
