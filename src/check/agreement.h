#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "check/families.h"

// Compares a device's kernels with the CPU's.
namespace ferrule::check {

// Both cover every family in float32, bfloat16 and float16. The long form does so again at larger sizes.
enum class Form : uint8_t { Short, Long };

struct Finding {
  std::string family;
  std::string failure;                 // the first; empty if the family agrees
  std::array<double, 3> deviations{};  // the largest in each of kTypes
  std::set<std::string> slow_paths;    // as Device::slow_path() words them
};

inline constexpr std::array kTypes = {DType::F32, DType::BF16, DType::F16};

// One thread on the plainest instruction set, so that the CPU's own fast kernels can be checked too.
std::unique_ptr<Device> open_reference();

// An error of the device is a failure of the family. Only MemoryError and Interrupted are thrown.
Finding compare(const Family& family, Device& device, Device& reference, Form form);
std::vector<Finding> compare_all(Device& device, Form form);

// Such as "attention and LoRA"; empty if all agree.
std::string disagreeing(std::span<const Finding> findings);

}  // namespace ferrule::check
