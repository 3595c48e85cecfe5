#pragma once

#include <cstddef>
#include <functional>

namespace ferrule {

// Runs task(0) to task(count - 1) on up to `threads` threads, for coarse host work such as loading.
// After a failure no further task starts, and the error of the lowest index is rethrown.
void parallel_tasks(size_t count, int threads, const std::function<void(size_t)>& task);

}  // namespace ferrule
