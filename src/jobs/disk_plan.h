#pragma once

#include <cstdint>
#include <string>

#include "jobs/train_options.h"

namespace ferrule {

// What a run needs of the disk that holds its output. The result must fit; checkpoints are saved while there is room.
struct DiskPlan {
  std::string folder;
  uint64_t result_bytes = 0;
  uint64_t checkpoint_bytes = 0;  // of one
  int64_t checkpoints = 0;        // the most that there are at once, beside those that a resumed run has
  uint64_t available_bytes = 0;   // with what --overwrite will free

  uint64_t wanted_bytes() const { return result_bytes + checkpoint_bytes * checkpoints; }
  bool fits() const { return result_bytes <= available_bytes; }
  uint64_t missing_bytes() const { return fits() ? 0 : result_bytes - available_bytes; }
  // Empty if all checkpoints have room too.
  std::string shortage() const;
  // Throws MemoryError with the figures unless the result fits.
  void require_fit() const;
};

// `steps` are those that are left to take.
DiskPlan plan_disk(Runtime& runtime, const TrainOptions& options, int64_t steps, bool evaluates);

}  // namespace ferrule
