#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/block_pool.h"
#include "cache/disk_cache.h"
#include "cache/kv_cache.h"

namespace ferrule {

struct TierOptions {
  size_t memory_bytes = 0;
  std::filesystem::path disk_folder;  // empty for none
  size_t disk_bytes = 0;
  int threads = 1;  // that read from the disk
};

// The prefix cache below the device. RAM takes blocks as the device drops them. The disk gets each block soon after it
// is computed, so that it outlasts a crash, and both ways pass through RAM.
class LowerTiers {
 public:
  struct Placed {
    BlockKey key;
    int32_t block = 0;  // on the device
  };
  struct Restored {
    int64_t from_memory = 0;
    int64_t from_disk = 0;
    bool more = false;  // it stopped only so that other work gets a turn
  };

  LowerTiers(Device& device, CacheBlocks& cache, const TierOptions& options);
  // The host memory that it takes.
  static size_t host_bytes(const TierOptions& options, size_t block_bytes);

  // For blocks that the device is about to overwrite. They do not push out those that are `needed` next.
  void keep(std::span<const Placed> evicted, std::span<const BlockKey> needed);
  // Fills the first of these blocks, as far as the tiers have them.
  Restored restore(std::span<const Placed> wanted);

  // Asks for the block to be on the disk, as one that was used at that time.
  void want_saved(const BlockKey& key, DiskCache::Time used);
  bool saving() const { return !unsaved_.empty() || writing_ > 0; }
  // Starts to write some, which it finds in RAM or in `on_device`. Unless `idle`, it takes very little time.
  void save_some(const BlockPool& on_device, bool idle);

 private:
  std::optional<int32_t> find_in_memory(const BlockKey& key) const;
  std::span<std::byte> bytes_of(int32_t slot) const { return {memory_.address(slot), cache_.block_bytes()}; }
  int64_t read_from_disk(std::span<const Placed> wanted, std::vector<CacheBlocks::Move>& moves);

  Device& device_;
  CacheBlocks& cache_;
  int threads_;
  bool keeps_;  // else RAM only passes blocks on
  BlockPool slots_;
  DeviceMemory owner_;
  Tensor memory_;

  std::deque<BlockKey> unsaved_;
  std::unordered_map<BlockKey, DiskCache::Time, BlockKey::Hash> unsaved_times_;
  int64_t writing_ = 0;
  std::optional<DiskCache> disk_;  // last, since its thread reads the memory
};

}  // namespace ferrule
