#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backend/device.h"
#include "core/arena.h"

namespace ferrule {

enum class Region : uint8_t { Weights, OffloadSlot, Optimizer, Cache, Activations, EvenBlocks, OddBlocks, Scratch };

// All the memory that a job has on its device. A job first runs its worst case in a workspace that only
// counts; the real one then reserves those peaks, once.
class Workspace {
 public:
  explicit Workspace(Device& device);
  static Workspace reserve(const Workspace& counted);

  Device& device() const { return *device_; }
  bool counting() const { return counting_; }
  Arena& operator[](Region region) { return arenas_.at(static_cast<size_t>(region)); }
  const std::array<Arena, 8>& arenas() const { return arenas_; }

 private:
  Device* device_;
  bool counting_ = true;
  std::array<Arena, 8> arenas_;
  std::vector<DeviceMemory> memory_;
};

}  // namespace ferrule
