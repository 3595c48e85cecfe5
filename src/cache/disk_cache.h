#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "cache/block_key.h"

namespace ferrule {

// Blocks as files in a folder that several processes may share, within one size cap. The files that were used longest
// ago go first. It never throws: a block that cannot be read or written is a miss.
class DiskCache {
 public:
  using Time = std::filesystem::file_time_type;

  DiskCache(std::filesystem::path folder, size_t capacity);
  ~DiskCache();

  bool contains(const BlockKey& key) const;
  // Marks the block as used at that time. False if there is none.
  bool touch(const BlockKey& key, Time used) const;
  // False unless the file is whole and is this block's. Several threads may read at once.
  bool read(const BlockKey& key, std::span<std::byte> target) const;

  // Writes on a thread of its own. The bytes must stay until finished_writes() has returned the tag.
  void write(const BlockKey& key, Time used, std::span<const std::byte> bytes, int32_t tag);
  // With `wait`, it waits a few milliseconds for one.
  std::vector<int32_t> finished_writes(bool wait);

 private:
  struct Write {
    BlockKey key;
    Time used;
    std::span<const std::byte> bytes;
    int32_t tag = 0;
  };

  std::filesystem::path path_of(const BlockKey& key) const;
  void work();
  // Both hold the folder's lock.
  void store(const Write& write) const;
  size_t trim(size_t limit) const;
  template <class Change>
  void change_folder(const Change& change);

  std::filesystem::path folder_;
  size_t capacity_;
  bool complained_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Write> writes_;
  std::vector<int32_t> finished_;
  bool stopping_ = false;
  std::thread writer_;
};

}  // namespace ferrule
