#pragma once

#include <array>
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

// Hands out numbered blocks. One that nobody holds stays findable by its key, until another is needed and it is the
// least recently used of those with the least worth. It touches no tensor, and serves the device and host memory alike.
class BlockPool {
 public:
  enum class Worth : uint8_t { Nothing, Little, Full };

  struct Taken {
    int32_t block = 0;
    std::optional<BlockKey> evicted;  // what it still holds, and is no longer found by
    Worth worth = Worth::Nothing;
  };
  struct Similar {
    int32_t block = 0;
    int64_t shared_tokens = 0;
  };

  explicit BlockPool(int64_t count) : count_(count) {}
  BlockPool(BlockPool&&) = default;

  int64_t count() const { return count_; }
  int64_t available() const { return count_ - held_; }

  // Throws Error if none is available.
  Taken take();
  void hold(int32_t block);
  // A block that can be found has the greatest worth that any holder gave it.
  void release(int32_t block, Worth worth = Worth::Full);
  // Marks it as just used.
  void touch(int32_t block);
  bool is_held(int32_t block) const { return blocks_[block].holders > 0; }
  // Whether take() would drop a block of full worth.
  bool only_full_worth_left() const;

  // These two name a held block whose values will not change any more. If it has a name, or another block has
  // this one, they do nothing.
  bool name(int32_t block, const BlockKey& key);
  // By the key of the block before it and its own tokens, which need not fill it.
  void describe(int32_t block, const BlockKey& parent, std::span<const int32_t> tokens);
  // Undoes both, so that its values may change again.
  void forget(int32_t block);
  void forget_all();

  std::optional<int32_t> find(const BlockKey& key) const;
  // The block after `parent` that starts with the most of these tokens.
  Similar find_similar(const BlockKey& parent, std::span<const int32_t> tokens) const;

 private:
  using Descriptions = std::map<std::pair<BlockKey, std::vector<int32_t>>, int32_t>;

  struct Block {
    int64_t holders = 0;
    Worth worth = Worth::Nothing;
    std::optional<BlockKey> key;
    std::optional<Descriptions::iterator> description;
    std::list<int32_t>::iterator place;  // in unheld_

    bool findable() const { return key || description; }
  };

  std::list<int32_t>& unheld(Worth worth) { return unheld_[static_cast<size_t>(worth)]; }

  int64_t count_;
  int64_t held_ = 0;
  std::vector<Block> blocks_;                 // those that were ever taken, so that planning a huge pool costs nothing
  std::array<std::list<int32_t>, 3> unheld_;  // by worth, the next to be taken first
  std::unordered_map<BlockKey, int32_t, BlockKey::Hash> by_key_;
  Descriptions by_tokens_;
};

}  // namespace ferrule
