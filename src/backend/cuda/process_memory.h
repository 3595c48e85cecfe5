#pragma once

#include <cstddef>
#include <optional>

namespace ferrule::cuda {

// What nvidia-smi shows for this process on CUDA device `index`. Empty where the driver does not tell: without
// NVML, under WSL, or in a container whose process ids it does not translate.
std::optional<size_t> reported_process_bytes(int index);

}  // namespace ferrule::cuda
