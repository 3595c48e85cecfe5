#pragma once

#include "backend/rig.h"
#include "core/random.h"

namespace ferrule::testing {

using Lengths = std::vector<int32_t>;

// One sequence of a call with states.
struct Turn {
  int32_t position;
  int32_t length;
  int32_t source;
  int32_t target;
};

// In place, into another slot, two from one source, fresh over NaN, and at positions off every chunk's edge.
inline const std::vector<Turn> kPrefill = {{0, 65, 3, 3}, {64, 2, 0, 0}, {7, 1, 1, 6},
                                           {7, 63, 1, 2}, {1, 70, 5, 5}, {0, 1, 8, 4}};
inline const std::vector<Turn> kDecode = {{5, 1, 2, 2}, {0, 1, 8, 0}, {64, 1, 4, 7}, {1, 1, 1, 1}};

// Lays out the sequences of a recurrent kernel's call.
class SequencesTest : public KernelTest {
 protected:
  static std::vector<int32_t> positions_of(const Lengths& lengths) {
    std::vector<int32_t> positions;
    for (const int32_t length : lengths) {
      for (int32_t i = 0; i < length; ++i) positions.push_back(i);
    }
    return positions;
  }

  kernel::Recurrence packed(const Lengths& lengths) { return {.positions = integers(positions_of(lengths))}; }

  // Every slot is full of NaN, except those that a sequence goes on from.
  kernel::Recurrence with_states(const std::vector<Turn>& turns, int64_t state_size) {
    constexpr int64_t kSlots = 9;
    const Tensor states =
        dense_output(kSlots, round_up<int64_t>(state_size + 1, 4), DType::F32).col_range(0, state_size);
    std::vector<int32_t> positions;
    std::vector<int32_t> offsets = {0};
    std::vector<int32_t> sources;
    std::vector<int32_t> targets;
    int64_t longest = 0;
    for (const Turn& turn : turns) {
      for (int32_t i = 0; i < turn.length; ++i) positions.push_back(turn.position + i);
      offsets.push_back(offsets.back() + turn.length);
      sources.push_back(turn.source);
      targets.push_back(turn.target);
      longest = std::max<int64_t>(longest, turn.length);
      if (turn.position == 0) continue;
      write(states.row_range(turn.source, 1),
            [&](int64_t, int64_t i) { return random_uniform(turn.source + 7, i) - 0.5; });
    }
    return {integers(positions), states, integers(offsets), integers(sources), integers(targets), longest};
  }

  void fill(const Tensor& tensor, double value) {
    write(tensor, [&](int64_t, int64_t) { return value; });
  }

  Reader reader() const {
    return [this](const Tensor& tensor) { return read(tensor); };
  }
};

}  // namespace ferrule::testing
