#include "backend/cpu/cpu_device.h"

#include <hwy/highway.h>

#include <cstring>

#include "backend/cpu/kernels.h"
#include "backend/cpu/matmul/integer_tile.h"
#include "backend/cpu/matmul/onednn.h"
#include "backend/open_device.h"
#include "core/error.h"
#include "core/os.h"
#include "core/os_arm.h"
#include "core/progress.h"

namespace ferrule {
namespace cpu {
namespace {

struct Target {
  std::string name;
  int64_t bits;  // Highway's, with those of all lesser targets, since a file need not have every one
  IntegerUnit integer_unit = IntegerUnit::None;
};

// Highway has no targets for the integer instructions alone, and some builds of its library do not detect bfloat16. So
// we ask the system.
std::vector<Target> arm_targets() {
  constexpr int64_t kPlain = HWY_TARGETS & ~HWY_NEON_BF16;
  const os::ArmFeatures features = os::arm_features();
  std::vector<Target> targets = {{"NEON", kPlain}};
  if (features.dotprod) {
    targets.push_back({"NEON+dotprod", kPlain, IntegerUnit::DotProd});
    if (features.i8mm) targets.push_back({"NEON+i8mm", kPlain, IntegerUnit::I8mm});
    if (features.bf16 && (HWY_TARGETS & HWY_NEON_BF16) != 0) {
      targets.push_back({targets.back().name + "+bf16", HWY_TARGETS, targets.back().integer_unit});
    }
  }
  return {targets.rbegin(), targets.rend()};
}

std::vector<Target> usable_targets() {
  if (HWY_ARCH_ARM_A64) return arm_targets();
  int64_t supported = hwy::SupportedTargets();
  // The build has no code of its own for Sapphire Rapids, which has all that Zen 4 has.
  if ((supported & HWY_AVX3_SPR) != 0) supported |= HWY_AVX3_ZEN4;
  std::vector<Target> targets;
  for (int64_t rest = supported & HWY_TARGETS; rest != 0; rest &= rest - 1) {
    targets.push_back({hwy::TargetName(rest & -rest), rest});
  }
  if ((targets.front().bits & HWY_AVX3_DL) != 0 && amx::usable()) {
    targets.insert(targets.begin(), {"AMX", targets.front().bits, IntegerUnit::Amx});
  }
  return targets;
}

Target choose_target(const std::string& name) {
  for (const Target& target : usable_targets()) {
    if (name.empty() || name == target.name) return target;
  }
  throw InputError("the instruction set '{}' is missing from this build or this processor", name);
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const Options& options)
      : threads_(options.threads), target_(choose_target(options.simd)), library_(open_onednn(options.onednn)) {
    if (threads_ < 1) throw InputError("the CPU needs at least one thread, not {}", threads_);
    // The kernels' code as it is paged in, and the pages of its stack that each thread touches.
    constexpr size_t kCodeBytes = size_t{2} << 20;
    constexpr size_t kStackBytes = size_t{128} << 10;
    info_ = {
        .name = "cpu",
        .description = format_text("{}, {} thread{}, {}{}", os::processor_name(), threads_, threads_ == 1 ? "" : "s",
                                   target_.name, library_ ? ", " + library_->description() : ""),
        .memory_pool = std::string(kHostPool),
        .host_addressable = true,
        .total_bytes = os::total_memory(),
        .reserve_bytes = kCodeBytes + threads_ * kStackBytes + (library_ ? library_->reserve_bytes() : 0)};
    // Starts the threads now, while there is room for their stacks.
    with_team(threads_, nullptr, [](const Team&) {});
  }

  const DeviceInfo& info() const override { return info_; }
  size_t available_bytes() const override { return os::available_memory(); }
  size_t used_bytes() const override { return os::resident_memory(); }

  DeviceMemory allocate(size_t bytes) override { return reserve(bytes, /*filled_next=*/false); }
  DeviceMemory allocate_to_fill(size_t bytes) override { return reserve(bytes, /*filled_next=*/true); }

  void upload(const Tensor& target, const void* source) override { std::memcpy(target.data, source, target.bytes()); }
  void download(void* target, const Tensor& source) override { std::memcpy(target, source.data, source.bytes()); }

  size_t scratch_bytes(const Kernel& call) const override {
    const size_t own = std::visit(
        [this](const auto& kernel) -> size_t {
          if constexpr (requires { cpu::scratch_bytes(kernel, 1); }) {
            return cpu::scratch_bytes(kernel, threads_);
          } else {
            return 0;
          }
        },
        call);
    return for_library(call) ? std::max(own, library_->scratch_bytes(std::get<kernel::Matmul>(call), threads_)) : own;
  }

  void run(std::span<const Kernel> calls, std::span<std::byte> scratch) override {
    hwy::GetChosenTarget().Update(target_.bits);
    for (const Kernel& call : calls) {
      if (const size_t needed = scratch_bytes(call); needed > scratch.size()) {
        throw Error("a kernel needs {} of scratch memory, but has {}", format_bytes(needed),
                    format_bytes(scratch.size()));
      }
    }
    // The library opens parallel regions of its own, so ours end before each product that it wants.
    for (auto next = calls.begin(); next != calls.end();) {
      if (for_library(*next) && library_->try_run(std::get<kernel::Matmul>(*next), threads_, scratch.data())) {
        note_progress();
        ++next;
        continue;
      }
      with_team(threads_, scratch.data(), [&](Team team) {
        team.integer_unit = target_.integer_unit;
        do {
          std::visit([&](const auto& kernel) { cpu::run(kernel, team); }, *next);
          note_progress();
          ++next;
        } while (next != calls.end() && !for_library(*next));
      });
    }
  }

  std::unique_ptr<Graph> capture(std::span<const Kernel> /*calls*/, std::span<std::byte> /*scratch*/) override {
    throw CaptureError("the CPU runs kernels directly, and captures no graphs");
  }

  void synchronize() override {}

 private:
  DeviceMemory reserve(size_t bytes, bool filled_next) const {
    // The system may promise pages that it lacks, and then end the process when they are touched.
    constexpr size_t kWorthAsking = size_t{16} << 20;
    const bool fits = bytes < kWorthAsking || bytes <= available_bytes();
    const std::span<std::byte> pages =
        fits ? os::reserve_pages(std::max<size_t>(bytes, 1), filled_next) : std::span<std::byte>();
    if (pages.empty()) {
      const size_t available = available_bytes();
      throw MemoryError(
          format_text("cannot reserve {} of memory: {} is available", format_bytes(bytes), format_bytes(available)),
          bytes, available);
    }
    return {pages.data(), [pages](std::byte*) { os::release_pages(pages); }};
  }

  bool for_library(const Kernel& call) const {
    const auto* product = std::get_if<kernel::Matmul>(&call);
    return product != nullptr && library_ && library_->wants(*product);
  }

  int threads_;
  Target target_;
  std::unique_ptr<ProductLibrary> library_;
  DeviceInfo info_;
};

}  // namespace

std::vector<std::string> simd_targets() {
  std::vector<std::string> names;
  for (const Target& target : usable_targets()) names.push_back(target.name);
  return names;
}

std::unique_ptr<Device> open(const Options& options) { return std::make_unique<CpuDevice>(options); }

}  // namespace cpu

std::unique_ptr<Device> open_cpu_device(int threads) { return cpu::open({.threads = threads}); }

}  // namespace ferrule
