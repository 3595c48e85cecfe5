#pragma once

#include <array>

#include "core/random.h"
#include "core/tensor.h"

namespace ferrule::kernel {

struct Zero {
  Tensor out;
  bool operator==(const Zero&) const = default;
};

// out = x, between any two float types.
struct Copy {
  Tensor x;
  Tensor out;
  bool operator==(const Copy&) const = default;
};

// Reorders columns: `packed` has the runs of `spread` side by side, in order. With `inverse` the copy goes from
// `packed` to `spread`, which is the backward step. The runs cover each column of both once.
struct PackColumns {
  // `count` pieces of `width` columns, of which piece i starts at first + i * step. An unused run has no pieces.
  struct Run {
    int64_t first = 0;
    int64_t width = 0;
    int64_t count = 0;
    int64_t step = 0;
    bool operator==(const Run&) const = default;
  };
  using Runs = std::array<Run, 4>;

  Tensor spread;
  Runs runs{};
  Tensor packed;
  bool inverse = false;
  bool operator==(const PackColumns&) const = default;
};

// out = a + b. out may be either of them.
struct Add {
  Tensor a;
  Tensor b;
  Tensor out;
  bool operator==(const Add&) const = default;
};

// out = x / (1 - probability) where dropout_keeps(), else 0. It is its own backward step. out may be x.
struct Dropout {
  Tensor x;
  Tensor row_keys;  // int32 [1, x.rows]
  uint32_t site = 0;
  float probability = 0;
  Tensor out;
  bool operator==(const Dropout&) const = default;
};

constexpr bool dropout_keeps(int32_t row_key, uint32_t site, int64_t col, float probability) {
  const uint64_t key = random_bits(static_cast<uint32_t>(row_key), site);
  return random_uniform(key, static_cast<uint64_t>(col)) >= probability;
}

// out = silu(gate) * up, where gate_up = [gate | up].
struct SwiGlu {
  Tensor gate_up;
  Tensor out;
  bool operator==(const SwiGlu&) const = default;
};

struct SwiGluBackward {
  Tensor gate_up;
  Tensor dout;
  Tensor dgate_up;  // out
  bool operator==(const SwiGluBackward&) const = default;
};

}  // namespace ferrule::kernel
