#pragma once

#include <memory>
#include <type_traits>

namespace ferrule::cuda {

// Destructors cannot report, and a fault that makes one fail has been thrown by an earlier call.
template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};

// Owns a handle of one of NVIDIA's C interfaces.
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

}  // namespace ferrule::cuda
