#pragma once

#include <cstdint>
#include <string_view>

// Every draw is a function of a key and a position, so work can be repeated, split or resumed without
// carrying a generator's state. All of it is constexpr, so CUDA kernels share it.
namespace ferrule {

// SplitMix64's output at `position` of the stream `key`. The result can serve as another key.
constexpr uint64_t random_bits(uint64_t key, uint64_t position) {
  uint64_t bits = key + (position + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// In [0, 1).
constexpr float random_uniform(uint64_t key, uint64_t position) {
  return static_cast<float>(random_bits(key, position) >> 40) * 0x1p-24F;
}

// The key of the stream called `name` under `seed`.
constexpr uint64_t random_key(uint64_t seed, std::string_view name) {
  uint64_t key = random_bits(seed, name.size());
  for (const char letter : name) key = random_bits(key, static_cast<unsigned char>(letter));
  return key;
}

}  // namespace ferrule
