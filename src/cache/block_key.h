#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace ferrule {

// Names a block of the KV cache by a hash of all that its values depend on.
struct BlockKey {
  uint64_t high = 0;
  uint64_t low = 0;

  // The key that depends on this one and on the bytes.
  BlockKey then(std::span<const std::byte> bytes) const;
  BlockKey then(std::span<const int32_t> tokens) const { return then(std::as_bytes(tokens)); }
  BlockKey then_text(std::string_view text) const { return then(std::as_bytes(std::span(text))); }

  std::string hex() const;
  auto operator<=>(const BlockKey&) const = default;

  struct Hash {
    size_t operator()(const BlockKey& key) const { return key.low; }
  };
};

}  // namespace ferrule
