#pragma once

#include <cstdint>

namespace ferrule {

struct CacheStats {
  int64_t blocks = 0;  // of the KV cache
  int64_t used_blocks = 0;
  // Tokens that were not computed, by the tier of the prefix cache that had them.
  int64_t device_hits = 0;
  int64_t memory_hits = 0;
  int64_t disk_hits = 0;
};

}  // namespace ferrule
