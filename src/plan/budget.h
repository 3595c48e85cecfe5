#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace ferrule {

// --max-memory: "8GiB" for the computing device, or pools by name, as in "0=20GiB,cpu=30GiB". A pool is named
// after its device, as DeviceInfo::memory_pool says.
class MemoryLimits {
 public:
  MemoryLimits() = default;
  explicit MemoryLimits(std::string_view text);

  std::optional<size_t> of(const std::string& pool, bool computes) const;
  std::map<std::string, size_t>& by_pool() { return limits_; }
  // For a device that draws from another's pool: its limit becomes that pool's, unless the pool's own is lower.
  void merge(const std::string& device, const std::string& pool);

  // What a server and its other workers hold of a pool. It comes off the pool's limit.
  void set_aside(const std::string& pool, size_t bytes) { set_aside_[pool] = bytes; }
  size_t set_aside(const std::string& pool) const { return set_aside_.contains(pool) ? set_aside_.at(pool) : 0; }

 private:
  std::map<std::string, size_t> limits_;  // the bare limit has no name
  std::map<std::string, size_t> set_aside_;
};

// A machine of --nodes.
struct DescribedNode {
  size_t budget = 0;
  bool shares_ram = false;  // its GPU does, so the budget also covers what the job holds on the host
};

// "24GiB" is the budget itself. "128GiB:mac" and "128GB:shared" give the RAM of a Mac, or of another machine whose GPU
// shares it.
DescribedNode parse_node(std::string_view text);

// "512MiB", "4.5 GB", "8g" or a count of bytes. GB is 10^9 and GiB 2^30, as in transformers.
size_t parse_bytes(std::string_view text);

}  // namespace ferrule
