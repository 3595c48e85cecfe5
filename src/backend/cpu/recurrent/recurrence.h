#pragma once

#include "backend/cpu/sequences.h"
#include "backend/kernels/recurrent.h"

// Where the recurrent kernels find their sequences and states.
namespace ferrule::cpu {

struct Sequence {
  Range rows;
  int64_t position = 0;           // of its first row
  const float* source = nullptr;  // null stands for a state of zeros
  float* target = nullptr;        // null if its last state is not kept
};

template <class Visit>
void for_each_sequence(const kernel::Recurrence& sequences, const Visit& visit) {
  if (!sequences.states) {
    return for_each_sequence(sequences.positions,
                             [&](int64_t first, int64_t length) { visit(Sequence{{first, first + length}}); });
  }
  const auto* offsets = sequences.offsets.as<int32_t>();
  for (int64_t i = 0; i < sequences.sources.cols; ++i) {
    const int64_t position = sequences.positions.as<int32_t>()[offsets[i]];
    visit(Sequence{{offsets[i], offsets[i + 1]},
                   position,
                   position == 0 ? nullptr : sequences.states.as<float>(sequences.sources.as<int32_t>()[i]),
                   sequences.states.as<float>(sequences.targets.as<int32_t>()[i])});
  }
}

// A call's sequences in scratch memory, so that tasks can index them.
class SequenceList {
 public:
  SequenceList(Carver& carver, const kernel::Recurrence& sequences)
      : list_(carver.take<Sequence>(sequences.states ? sequences.sources.cols : sequences.positions.cols)) {}

  void fill(const kernel::Recurrence& sequences) {
    for_each_sequence(sequences, [&](const Sequence& sequence) { list_[size_++] = sequence; });
  }

  int64_t size() const { return size_; }
  const Sequence& operator[](int64_t index) const { return list_[index]; }

 private:
  Sequence* list_;
  int64_t size_ = 0;
};

}  // namespace ferrule::cpu
