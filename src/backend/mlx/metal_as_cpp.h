#pragma once

#include <cmath>
#include <cstdint>
#include <utility>

#include "backend/mlx/own_kernel.h"

// What a .metal file needs to compile as C++. Its includer defines `device` and `constant` around it. Our kernels'
// threads share nothing, so a loop over the grid runs them.
namespace ferrule::mlx {

using uint = uint32_t;

struct uint3 {
  uint x, y, z;
};

namespace metal::precise {
using std::exp;
using std::fabs;
using std::fmax;
using std::log;
using std::sqrt;
}  // namespace metal::precise

template <class Thread>
void for_each_thread(Grid grid, const Thread& thread) {
  for (uint z = 0; z < grid[2]; ++z) {
    for (uint y = 0; y < grid[1]; ++y) {
      for (uint x = 0; x < grid[0]; ++x) thread(uint3{x, y, z});
    }
  }
}

// Converts to whichever pointer a kernel takes.
struct AnyBuffer {
  void* address;

  template <class T>
  operator T*() const {
    return static_cast<T*>(address);
  }
};

// A Launch's on_host.
template <auto Kernel, class Parameters, size_t Buffers>
void run_grid(void* const* buffers, const void* parameters, Grid grid) {
  const Parameters own = *static_cast<const Parameters*>(parameters);
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    const std::array<AnyBuffer, Buffers> bound = {AnyBuffer{buffers[Index]}...};
    for_each_thread(grid, [&](uint3 at) { Kernel(bound[Index]..., own, at); });
  }(std::make_index_sequence<Buffers>());
}

}  // namespace ferrule::mlx
