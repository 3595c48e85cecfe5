#pragma once

#include <cstddef>

// What this process's resource limits leave it. Both counts are SIZE_MAX where there is no limit.
namespace ferrule::os {

size_t spare_descriptors();
// Within the limits on threads, and on the address space that their stacks take.
size_t spare_threads();

// Under a limit on the address space, has all threads share one heap. glibc reserves 64 MiB for each further one.
void fit_heap_to_limits();

}  // namespace ferrule::os
