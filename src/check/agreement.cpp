#include "check/agreement.h"

#include <algorithm>

#include "backend/cpu/cpu_device.h"
#include "core/error.h"
#include "core/os.h"

namespace ferrule::check {
namespace {

// Returns the first failure, if any.
std::string compare_outputs(const Trial& expected, const Trial& actual, double& largest) {
  std::string failure;
  for (size_t index = 0; index < expected.observed().size(); ++index) {
    const Observed& right = expected.observed()[index];
    const double found = deviation(right.values, actual.observed()[index].values);
    largest = std::max(largest, found);
    if (found <= right.tolerance || !failure.empty()) continue;
    failure = format_text("{} is off by {:.2g}, where {:.2g} is allowed", right.place, found, right.tolerance);
  }
  return failure;
}

}  // namespace

std::unique_ptr<Device> open_reference() {
  return cpu::open({.simd = cpu::simd_targets().back(), .onednn = cpu::OneDnnUse::Never});
}

Finding compare(const Family& family, Device& device, Device& reference, Form form) {
  Finding finding{.family = std::string(family.name)};
  for (const bool large : {false, true}) {
    if (large && form == Form::Short) break;
    for (size_t type = 0; type < kTypes.size(); ++type) {
      if (os::stop_requested()) throw Interrupted("stopped while checking {}", device.info().name);
      Trial expected(reference, kTypes[type], large);
      Trial actual(device, kTypes[type], large);
      std::string failure;
      try {
        family.run(expected);
        family.run(actual);
        failure = compare_outputs(expected, actual, finding.deviations[type]);
      } catch (const MemoryError&) {
        throw;
      } catch (const std::exception& error) {
        failure = error.what();
      }
      if (kTypes[type] == DType::BF16)
        finding.slow_paths.insert(actual.slow_paths().begin(), actual.slow_paths().end());
      if (finding.failure.empty() && !failure.empty())
        finding.failure =
            format_text("in {} at the {} sizes: {}", name_of(kTypes[type]), large ? "large" : "small", failure);
    }
  }
  return finding;
}

std::vector<Finding> compare_all(Device& device, Form form) {
  const std::unique_ptr<Device> reference = open_reference();
  std::vector<Finding> findings;
  for (const Family& family : families()) findings.push_back(compare(family, device, *reference, form));
  return findings;
}

std::string disagreeing(std::span<const Finding> findings) {
  auto left = std::ranges::count_if(findings, [](const Finding& finding) { return !finding.failure.empty(); });
  std::string names;
  for (const Finding& finding : findings) {
    if (finding.failure.empty()) continue;
    --left;
    names += finding.family + (left > 1 ? ", " : left == 1 ? " and " : "");
  }
  return names;
}

}  // namespace ferrule::check
