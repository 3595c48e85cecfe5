#pragma once

#include <array>
#include <functional>

#include "ops/context.h"

namespace ferrule {

// Gate, up and down. Experts without a gate leave the first empty.
using ExpertMatrices = std::array<WeightMatrix, 3>;

// Some of a layer's experts, in memory where a device can multiply by them.
struct ExpertWave {
  ExpertMatrices matrices;
  Tensor slots;           // see kernel::GroupedMatmul
  int64_t first_row = 0;  // their sorted rows lie in this range, perhaps among others
  int64_t rows = 0;
};

// The tensors of one pass through a layer's experts; see kernel::SortChoices.
struct ExpertPass {
  // `take(dtype, rows, cols)` gives the memory.
  template <class Take>
  static ExpertPass lay_out(const Tensor& x, int64_t experts, int64_t chosen, int64_t inner,
                            kernel::Activation activation, Take take) {
    const int64_t rows = x.rows * chosen;
    const int64_t first_token = round_up<int64_t>(experts + 1, 4);
    const Tensor lists = take(DType::I32, 1, first_token + rows);
    return {x,
            lists,
            lists.col_range(0, experts + 1),
            lists.col_range(first_token, rows),
            take(x.dtype, rows, activation.parts() * inner),
            take(x.dtype, rows, inner),
            take(x.dtype, rows, x.cols),
            activation};
  }

  Tensor x;
  Tensor lists;  // holds the next two
  Tensor offsets;
  Tensor tokens;
  // For each sorted row.
  Tensor gate_up;
  Tensor gated;
  Tensor out;
  kernel::Activation activation;
  std::array<Tensor, 3> biases;  // optional, [experts, outputs]: of gate, up and down, for all experts
  Tensor stand_in;               // optional: for each token, what its shared experts gave
};

// Has the frozen experts of a layer that are not all on the computing device.
class ExpertStore {
 public:
  using Visit = std::function<void(const ExpertWave&)>;

  virtual ~ExpertStore() = default;

  // Brings each expert that has rows to the device, in one of some waves. It waits for the routing.
  virtual void for_each_wave(const ExpertPass& pass, const Visit& visit) = 0;
  // Gives pass.out, and may compute rows wherever their experts lie.
  virtual void run(const ExpertPass& pass) = 0;
};

namespace ops {

// Computes the wave's rows of the pass. With `adds_to`, that projection's products are added to what is there.
void run_wave(Context& context, const ExpertPass& pass, const ExpertWave& wave, std::array<bool, 2> adds_to = {});

}  // namespace ops
}  // namespace ferrule
