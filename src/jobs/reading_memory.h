#pragma once

#include <algorithm>

#include "core/os.h"
#include "plan/runtime.h"

namespace ferrule {

// What reading data may take from now on: the host's free memory, within --max-memory.
inline size_t memory_for_reading(Runtime& runtime) {
  // A limit that is too small for any job is the planner's to refuse, which knows the whole job's figures.
  constexpr size_t kLeastBytes = size_t{32} << 20;
  const size_t limit =
      runtime.options().max_memory.of("cpu", runtime.device().info().uses_host_pool()).value_or(SIZE_MAX);
  const size_t used = os::resident_memory();
  return std::min(os::available_memory(), std::max(limit, used + kLeastBytes) - used);
}

}  // namespace ferrule
