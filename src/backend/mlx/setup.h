#pragma once

#include <mlx/stream.h>

#include "backend/device.h"
#include "backend/mlx/options.h"

// What the device finds on this machine, and MLX's settings for the whole process.
namespace ferrule::mlx {

struct Setup {
  Options options;
  DeviceInfo info;
  ::mlx::core::Stream stream;  // any thread may use it, one at a time
};

// Throws InputError.
Setup set_up(int index, bool needs_gpu, const DeviceInfo& cpu);

}  // namespace ferrule::mlx
