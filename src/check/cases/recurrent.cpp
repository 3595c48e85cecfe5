// Each mixer runs on whole sequences with its backward call, then as prefill that keeps states, and then as decoding.
#include <array>

#include "check/families.h"

namespace ferrule::check {
namespace {

constexpr int64_t kHeads = 4;

std::array<kernel::Recurrence, 3> stages(Trial& trial, int64_t state_size) {
  const Tensor states = trial.random_f32(4, state_size);
  const Tensor slots = trial.ints({2, 0, 3});
  const std::vector<int32_t> lengths = trial.lengths();
  return {{{.positions = trial.positions()},
           {trial.positions(), states, trial.offsets(lengths), slots, slots, lengths.front()},
           {trial.ints(lengths), states, trial.offsets({1, 1, 1}), slots, trial.ints({2, 1, 3}), 1}}};
}

}  // namespace

void convolution(Trial& trial) {
  const int64_t width = trial.width();
  for (const int64_t taps : {3, 4}) {
    for (const kernel::Recurrence& sequences : stages(trial, (taps - 1) * width)) {
      const Tensor x = trial.sliced(sequences.positions.cols, width);
      const Tensor bias = taps == 4 ? trial.random(1, width) : Tensor();
      const kernel::CausalConv forward{sequences, x, trial.random(1, width * taps), trial.like(x), bias, taps == 4};
      trial.run(forward);
      if (sequences.states) continue;
      trial.run(kernel::CausalConvBackward{forward, trial.like(x), trial.like(x), trial.random_f32(1, width * taps),
                                           bias ? trial.random_f32(1, width) : Tensor()});
    }
  }
}

void delta_rule(Trial& trial) {
  const int64_t size = trial.large ? 128 : 32;
  for (const kernel::Recurrence& sequences : stages(trial, kHeads * size * size)) {
    const int64_t tokens = sequences.positions.cols;
    const kernel::GatedDelta forward{.sequences = sequences,
                                     .q = trial.sliced(tokens, 2 * size),
                                     .k = trial.sliced(tokens, 2 * size),
                                     .v = trial.sliced(tokens, kHeads * size),
                                     .b = trial.random(tokens, kHeads, 2),
                                     .a = trial.random(tokens, kHeads, 3),
                                     .a_log = trial.random_f32(1, kHeads),
                                     .dt_bias = trial.random_f32(1, kHeads),
                                     .key_dim = size,
                                     .out = trial.random(tokens, kHeads * size)};
    trial.run(forward);
    if (sequences.states) continue;
    trial.run(kernel::GatedDeltaBackward{forward, trial.like(forward.out), trial.like(forward.q), trial.like(forward.k),
                                         trial.like(forward.v), trial.like(forward.b), trial.like(forward.a),
                                         trial.like(forward.a_log), trial.like(forward.dt_bias)});
  }
}

void selective_scan(Trial& trial) {
  constexpr int64_t kHeadDim = 64;
  const int64_t state_dim = trial.large ? 128 : 32;
  for (const kernel::Recurrence& sequences : stages(trial, kHeads * state_dim * kHeadDim)) {
    const int64_t tokens = sequences.positions.cols;
    const kernel::SelectiveScan forward{.sequences = sequences,
                                        .x = trial.sliced(tokens, kHeads * kHeadDim),
                                        .b = trial.sliced(tokens, 2 * state_dim),
                                        .c = trial.sliced(tokens, 2 * state_dim),
                                        .dt = trial.random(tokens, kHeads, 3),
                                        .a_log = trial.random_f32(1, kHeads),
                                        .dt_bias = trial.random_f32(1, kHeads),
                                        .skip = trial.random_f32(1, kHeads),
                                        .state_dim = state_dim,
                                        .out = trial.random(tokens, kHeads * kHeadDim)};
    trial.run(forward);
    if (sequences.states) continue;
    trial.run(kernel::SelectiveScanBackward{
        forward, trial.like(forward.out), trial.like(forward.x), trial.like(forward.b), trial.like(forward.c),
        trial.like(forward.dt), trial.like(forward.a_log), trial.like(forward.dt_bias), trial.like(forward.skip)});
  }
}

}  // namespace ferrule::check
