#include "backend/cpu/team.h"

#include <omp.h>

#include <exception>

namespace ferrule::cpu {

void Team::run(int64_t count, const void* work, void (*call)(const void*, int64_t, int)) const {
  if (threads == 1 || count <= 1) {
    for (int64_t task = 0; task < count; ++task) call(work, task, 0);
    return;
  }
  std::exception_ptr failure;
  // Always the whole team: libgomp ends and starts threads when its size changes.
#pragma omp parallel num_threads(threads)
#pragma omp for schedule(dynamic) nowait
  for (int64_t task = 0; task < count; ++task) {
    try {
      call(work, task, omp_get_thread_num());
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ferrule::cpu
