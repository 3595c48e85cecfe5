#include "backend/mlx/sequences.h"

namespace ferrule::mlx {

std::vector<SequenceGroup> group_sequences(LazyMemory& memory, const Tensor& positions, const Tensor& offsets,
                                           const std::function<size_t(int64_t length)>& bytes_of) {
  const int32_t* position = memory.read_on_host(positions);
  const int32_t* offset = offsets ? memory.read_on_host(offsets) : nullptr;
  std::vector<SequenceGroup> groups;
  for (int64_t sequence = 0, first = 0; first < positions.cols; ++sequence) {
    int64_t end = offset != nullptr ? offset[sequence + 1] : first + 1;
    while (offset == nullptr && end < positions.cols && position[end] != 0) ++end;
    const SequenceGroup next{{sequence, 1}, first, end - first, position[first] == 0};
    first = end;
    if (!groups.empty() && groups.back().length == next.length && groups.back().is_new == next.is_new &&
        groups.back().sequences.count < memory.half_batch(bytes_of(next.length))) {
      ++groups.back().sequences.count;
    } else {
      groups.push_back(next);
    }
  }
  return groups;
}

}  // namespace ferrule::mlx
