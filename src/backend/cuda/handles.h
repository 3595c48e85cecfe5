#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

namespace ferrule::cuda {

// Throws Error unless the call succeeded. `doing` completes "CUDA failed while ...".
void check(cudaError_t status, const char* doing);

// The current GPU belongs to the calling thread, and a process may open several, so every entry selects its own.
void select_gpu(int index);

// Destructors cannot report, and a fault that makes one fail has been thrown by an earlier call.
template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};

// Owns a handle of one of NVIDIA's C interfaces.
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

Stream make_stream();
Event make_event();

}  // namespace ferrule::cuda
