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

// What an MLP applies between its GEMMs.
struct Activation {
  enum class Kind : uint8_t {
    SwiGlu,         // silu(gate) * up
    GeGlu,          // gelu(gate) * up, with the tanh approximation of GELU
    ClampedSwiGlu,  // g * sigmoid(alpha * g) * (u + 1), for g = min(gate, limit) and u = up clamped to +-limit
    SquaredRelu,    // max(up, 0)^2, without a gate
  };

  Kind kind = Kind::SwiGlu;
  float limit = 0;  // a value at the limit still has its gradient, as in PyTorch
  float alpha = 0;
  bool operator==(const Activation&) const = default;

  constexpr bool is_gated() const { return kind != Kind::SquaredRelu; }
  // The inputs for each output.
  constexpr int64_t parts() const { return is_gated() ? 2 : 1; }
};

struct Activate {
  Tensor gate_up;  // [gate | up], or up alone if there is no gate
  Tensor out;
  Activation activation;
  bool operator==(const Activate&) const = default;
};

struct ActivateBackward {
  Tensor gate_up;
  Tensor dout;
  Tensor dgate_up;  // out
  Activation activation;
  bool operator==(const ActivateBackward&) const = default;
};

}  // namespace ferrule::kernel
