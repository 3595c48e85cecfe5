#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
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

  // The most that the device holds for itself during any call so far. A plan adds it to the arenas.
  size_t temporary_bytes() const { return temporary_bytes_; }
  void count_temporary_bytes(size_t bytes);
  // Says which arena is larger than the device can allocate in one piece, if any. reserve() refuses such a workspace.
  std::optional<std::string> oversized() const;

 private:
  Device* device_;
  bool counting_ = true;
  size_t temporary_bytes_ = 0;
  std::array<Arena, 8> arenas_;
  std::vector<DeviceMemory> memory_;
};

}  // namespace ferrule
