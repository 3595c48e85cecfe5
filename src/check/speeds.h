#pragma once

#include <string>
#include <vector>

#include "backend/device.h"

namespace ferrule::check {

struct Speed {
  std::string name;
  double value = 0;
  std::string unit;
  std::string failure;  // why there is no value
};

// Of the kernels that decide a model's speed, in bfloat16. Each grows until it is long enough to time, within 512 MiB.
std::vector<Speed> measure_speeds(Device& device);

}  // namespace ferrule::check
