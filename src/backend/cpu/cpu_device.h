#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/device.h"

namespace ferrule::cpu {

enum class OneDnnUse : uint8_t {
  Never,
  WhereFaster,
  Always,  // for every product that it has a kernel for, if the build has it
};

// The defaults are the fastest; the other choices let one machine test what other machines run.
struct Options {
  int threads = 1;
  std::string simd;  // one of simd_targets(), or empty for the best
  OneDnnUse onednn = OneDnnUse::WhereFaster;
};

// The instruction sets that both this build and this processor have, best first.
std::vector<std::string> simd_targets();

std::unique_ptr<Device> open(const Options& options);

}  // namespace ferrule::cpu
