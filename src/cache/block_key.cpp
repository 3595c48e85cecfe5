#include "cache/block_key.h"

#include <xxhash.h>

#include <array>

#include "core/error.h"

namespace ferrule {

BlockKey BlockKey::then(std::span<const std::byte> bytes) const {
  const XXH128_hash_t own = XXH3_128bits_withSeed(bytes.data(), bytes.size(), low);
  const std::array<uint64_t, 4> both = {high, low, own.high64, own.low64};
  const XXH128_hash_t joined = XXH3_128bits(both.data(), sizeof(both));
  return {joined.high64, joined.low64};
}

std::string BlockKey::hex() const { return format_text("{:016x}{:016x}", high, low); }

}  // namespace ferrule
