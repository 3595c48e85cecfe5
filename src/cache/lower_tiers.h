#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "backend/device.h"
#include "cache/block_pool.h"
#include "cache/cache_blocks.h"
#include "cache/disk_cache.h"

namespace ferrule {

struct TierOptions {
  size_t memory_bytes = 0;
  std::filesystem::path disk_folder;  // empty for none
  size_t disk_bytes = 0;
  int threads = 1;  // that read from the disk
};

// The prefix cache below the device. RAM takes blocks as the device drops them. The disk gets each block soon after it
// is computed, so that it outlasts a crash, and both ways pass through RAM. Each group has its own part of the RAM.
class LowerTiers {
 public:
  struct Placed {
    BlockKey key;
    int32_t block = 0;  // on the device
    BlockPool::Worth worth = BlockPool::Worth::Full;
  };
  struct Restored {
    int64_t blocks = 0;
    bool from_disk = false;
  };

  LowerTiers(Device& device, CacheBlocks& cache, const TierOptions& options);
  // The host memory that it takes.
  static size_t host_bytes(const TierOptions& options, std::span<const StateGroup> groups);

  bool in_memory(size_t group, const BlockKey& key) const { return find_in_memory(group, key).has_value(); }
  bool on_disk(size_t group, const BlockKey& key) const { return disk_ && disk_->contains(disk_key(group, key)); }

  // For blocks that the device is about to overwrite. They do not push out those that are `needed` next.
  void keep(size_t group, std::span<const Placed> evicted, std::span<const BlockKey> needed);
  // Fills the first of these blocks from one tier. From the disk it reads only a few, so that other work gets a turn.
  Restored restore(size_t group, std::span<const Placed> wanted);

  // Asks for the block to be on the disk, as one that was used at that time.
  void want_saved(size_t group, const BlockKey& key, DiskCache::Time used);
  bool saving() const;
  // Starts to write some, which it finds in RAM or in the groups' pools on the device. Unless `idle`, it takes very
  // little time.
  void save_some(std::span<const BlockPool> on_device, bool idle);

 private:
  // One group's part of the RAM.
  struct Part {
    BlockPool slots;
    bool keeps = false;  // else it only passes blocks on
    DeviceMemory owner;
    Tensor memory;
    int64_t writing = 0;

    std::span<std::byte> bytes_of(int32_t slot) const { return {memory.address(slot), memory.row_range(0, 1).bytes()}; }
  };
  using Name = std::pair<size_t, BlockKey>;  // with the group

  BlockKey disk_key(size_t group, const BlockKey& key) const;
  std::optional<int32_t> find_in_memory(size_t group, const BlockKey& key) const;
  std::vector<CacheBlocks::Move> read_from_disk(size_t group, std::span<const Placed> wanted);
  bool can_start_write() const;

  Device& device_;
  CacheBlocks& cache_;
  int threads_;
  std::vector<Part> parts_;

  std::deque<Name> unsaved_;
  std::map<Name, DiskCache::Time> unsaved_times_;
  std::optional<DiskCache> disk_;  // last, since its thread reads the memory
};

}  // namespace ferrule
