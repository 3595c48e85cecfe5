#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cache/block_key.h"

namespace ferrule {

// Hands out numbered blocks. One that nobody holds stays findable by its key, until it is the longest unused and
// another is needed. It touches no tensor, and serves the device and host memory alike.
class BlockPool {
 public:
  struct Taken {
    int32_t block = 0;
    std::optional<BlockKey> evicted;  // what it still holds, and is no longer found by
  };
  struct Similar {
    int32_t block = 0;
    int64_t shared_tokens = 0;
  };

  explicit BlockPool(int64_t count) : count_(count) {}

  int64_t count() const { return count_; }
  int64_t available() const { return count_ - held_; }

  // Throws Error if none is available.
  Taken take();
  void hold(int32_t block);
  void release(int32_t block);

  // These two name a held block whose values will not change any more. If another has the name, they do nothing.
  void name(int32_t block, const BlockKey& key);
  // By the key of the block before it and its own tokens, which need not fill it.
  void describe(int32_t block, const BlockKey& parent, std::span<const int32_t> tokens);

  std::optional<int32_t> find(const BlockKey& key) const;
  // The block after `parent` that starts with the most of these tokens.
  Similar find_similar(const BlockKey& parent, std::span<const int32_t> tokens) const;

 private:
  using Descriptions = std::map<std::pair<BlockKey, std::vector<int32_t>>, int32_t>;

  struct Block {
    int64_t holders = 0;
    std::optional<BlockKey> key;
    std::optional<Descriptions::iterator> description;
    std::list<int32_t>::iterator place;  // in unheld_

    bool findable() const { return key || description; }
  };

  int64_t count_;
  int64_t held_ = 0;
  std::vector<Block> blocks_;  // those that were ever taken, so that planning a huge pool costs nothing
  std::list<int32_t> unheld_;  // the next to be taken first
  std::unordered_map<BlockKey, int32_t, BlockKey::Hash> by_key_;
  Descriptions by_tokens_;
};

}  // namespace ferrule
