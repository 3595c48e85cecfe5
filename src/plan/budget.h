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

 private:
  std::map<std::string, size_t> limits_;  // the bare limit has no name
};

// "512MiB", "4.5 GB", "8g" or a count of bytes. GB is 10^9 and GiB 2^30, as in transformers.
size_t parse_bytes(std::string_view text);

}  // namespace ferrule
