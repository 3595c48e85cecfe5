#include "plan/pools.h"

#include <gtest/gtest.h>

#include "backend/open_device.h"
#include "core/error.h"
#include "support/expect_error.h"

namespace ferrule {
namespace {

constexpr size_t kGiB = size_t{1} << 30;

// An accelerator that can only be planned for.
class DescribedDevice final : public Device {
 public:
  explicit DescribedDevice(std::string_view pool)
      : info_{.name = "npu:0", .memory_pool = std::string(pool), .accelerator = true} {}

  const DeviceInfo& info() const override { return info_; }
  size_t available_bytes() const override { return 8 * kGiB; }
  size_t used_bytes() const override { return 0; }
  DeviceMemory allocate(size_t /*bytes*/) override { return {}; }
  void upload(const Tensor& /*target*/, const void* /*source*/) override {}
  void download(void* /*target*/, const Tensor& /*source*/) override {}
  size_t scratch_bytes(const Kernel& /*call*/) const override { return 0; }
  void run(std::span<const Kernel> /*calls*/, std::span<std::byte> /*scratch*/) override {}
  std::unique_ptr<Graph> capture(std::span<const Kernel> /*calls*/, std::span<std::byte> /*scratch*/) override {
    return nullptr;
  }
  void synchronize() override {}

 private:
  DeviceInfo info_;
};

std::vector<PoolPlan> plans_with(std::string_view pool) {
  Pools pools(MemoryLimits("cpu=2GiB"), Compile::Off, 1, 1);
  pools.add(std::make_unique<DescribedDevice>(pool), true);
  pools.add(open_cpu_device(1), false);
  pools.count();
  return pools.plans(0);
}

TEST(Pools, DevicesThatShareMemoryShareABudget) {
  const std::vector<PoolPlan> shared = plans_with(kHostPool);
  ASSERT_EQ(shared.size(), 1);
  EXPECT_EQ(shared[0].name, "cpu");
  EXPECT_EQ(shared[0].budget, 2 * kGiB);

  const std::vector<PoolPlan> apart = plans_with("npu:0");
  ASSERT_EQ(apart.size(), 2);
  EXPECT_EQ(apart[0].name, "npu:0");
  EXPECT_GT(apart[0].budget, 7 * kGiB);
  EXPECT_EQ(apart[1].name, "cpu");
}

TEST(DeviceNames, DevicesAndPoolsTakeTheSame) {
  for (const auto& [name, full] :
       {std::pair{"cpu", "cpu"}, {"cuda", "cuda:0"}, {"cuda:02", "cuda:2"}, {"1", "cuda:1"}}) {
    EXPECT_EQ(full_device_name(name), full);
    EXPECT_EQ(MemoryLimits(std::string(name) + "=1KiB").of(full, false), 1024);
  }
  for (const std::string name : {"", "tpu", "cuda:", "cuda:-1", "cuda:1x", "-1", "cpu:0", "cuda:99999999999"}) {
    EXPECT_ERROR(open_device(name), InputError, "use auto, cpu, cuda or cuda:N");
    EXPECT_ERROR(MemoryLimits(name + "=1KiB"), InputError, "use cpu, cuda or cuda:N");
  }
}

}  // namespace
}  // namespace ferrule
