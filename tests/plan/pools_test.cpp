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
  explicit DescribedDevice(DeviceInfo info) : info_(std::move(info)) {}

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

// It may have 8 GiB of the RAM, in pieces of 4 GiB.
DeviceInfo like_a_mac() {
  return {.name = "npu:0",
          .memory_pool = std::string(kHostPool),
          .host_addressable = true,
          .accelerator = true,
          .total_bytes = 8 * kGiB,
          .largest_allocation = 4 * kGiB};
}

std::vector<PoolPlan> plans_with(
    DeviceInfo info, const MemoryLimits& limits = {}, const std::function<void(Workspace&)>& job = [](Workspace&) {}) {
  Pools pools(limits, Compile::Off, 1, 1);
  pools.add(std::make_unique<DescribedDevice>(std::move(info)), true);
  pools.add(open_cpu_device(1), false);
  pools.count();
  job(pools.context().workspace());
  return pools.plans(0);
}

TEST(Pools, DevicesThatShareMemoryShareABudget) {
  const MemoryLimits limits("cpu=2GiB");
  const std::vector<PoolPlan> shared = plans_with(like_a_mac(), limits);
  ASSERT_EQ(shared.size(), 1);
  EXPECT_EQ(shared[0].name, "cpu");
  EXPECT_EQ(shared[0].device(), "npu:0");
  EXPECT_EQ(shared[0].budget, 2 * kGiB);

  const std::vector<PoolPlan> apart =
      plans_with({.name = "npu:0", .memory_pool = "npu:0", .accelerator = true}, limits);
  ASSERT_EQ(apart.size(), 2);
  EXPECT_EQ(apart[0].name, "npu:0");
  EXPECT_GT(apart[0].budget, 7 * kGiB);
  EXPECT_EQ(apart[1].name, "cpu");
}

TEST(Pools, WorkersShareTheWorkingSetAndTheLimit) {
  MemoryLimits limits;
  limits.set_aside("cpu", 6 * kGiB);
  EXPECT_EQ(plans_with(like_a_mac(), limits)[0].budget, 2 * kGiB - 2 * kGiB / 32);
  limits.by_pool()["cpu"] = 7 * kGiB;
  EXPECT_EQ(plans_with(like_a_mac(), limits)[0].budget, kGiB);
}

TEST(Pools, ThePlanHasWhatTheDeviceHoldsForItsKernels) {
  const size_t without = plans_with(like_a_mac())[0].peak();
  EXPECT_EQ(plans_with(like_a_mac(), {}, [](Workspace& own) { own.count_temporary_bytes(kGiB); })[0].peak(),
            without + kGiB);
}

TEST(Pools, APartThatNoAllocationHoldsDoesNotFit) {
  const auto plan_for = [](int64_t weights, int64_t cache) {
    return MemoryPlan{.pools = plans_with(like_a_mac(), {}, [&](Workspace& own) {
                        own[Region::Weights].take(DType::U8, weights, kGiB);
                        own[Region::Cache].take(DType::U8, cache, kGiB);
                      })};
  };
  EXPECT_TRUE(plan_for(4, 2).fits());
  EXPECT_EQ(plan_for(5, 1).missing_bytes(), kGiB);
  EXPECT_ERROR(plan_for(1, 5).require_fit(), MemoryError,
               "the KV cache would take 5.00 GiB, but npu:0 gives at most 4.00 GiB");
  EXPECT_ERROR(plan_for(5, 5).require_fit(), MemoryError, "on npu:0 with the CPU");
}

TEST(MemoryLimits, ASharedPoolTakesTheLowerOfItsDevicesLimits) {
  for (const auto& [text, gibs] :
       {std::pair{"cuda=3GiB", 3}, {"cuda=3GiB,cpu=2GiB", 2}, {"cuda=1GiB,cpu=2GiB", 1}, {"5GiB", 5}}) {
    MemoryLimits limits(text);
    limits.merge("cuda:0", "cpu");
    EXPECT_EQ(limits.of("cpu", true), gibs * kGiB) << text;
  }
  MemoryLimits own("cuda=3GiB");
  own.merge("cuda:0", "cuda:0");
  EXPECT_EQ(own.of("cuda:0", true), 3 * kGiB);
}

TEST(Nodes, AMachineThatSharesItsRamKeepsSomeOfIt) {
  for (const auto& [text, gibs] :
       {std::pair{"24GiB", 24}, {"24GiB:mac", 16}, {"128GiB:Mac", 96}, {"16GiB:shared", 14}, {"128GiB:shared", 120}})
    EXPECT_EQ(parse_node(text).budget, gibs * kGiB) << text;
  EXPECT_FALSE(parse_node("24GiB").shares_ram);
  EXPECT_TRUE(parse_node("24GiB:mac").shares_ram);
  EXPECT_ERROR(parse_node("24GiB:pc"), InputError, "write SIZE, SIZE:mac");
  EXPECT_ERROR(parse_node("mac"), InputError, "no amount of memory");
}

TEST(DeviceNames, DevicesAndPoolsTakeTheSame) {
  for (const auto& [name, full] :
       {std::pair{"cpu", "cpu"}, {"cuda", "cuda:0"}, {"cuda:02", "cuda:2"}, {"1", "cuda:1"}}) {
    EXPECT_EQ(full_device_name(name), full);
    EXPECT_EQ(MemoryLimits(std::string(name) + "=1KiB").of(full, false), 1024);
  }
  for (const std::string name : {"", "tpu", "cuda:", "cuda:-1", "cuda:1x", "-1", "cpu:0", "cuda:99999999999"}) {
    EXPECT_ERROR(open_device(name), InputError, "cuda or cuda:N");
    EXPECT_ERROR(MemoryLimits(name + "=1KiB"), InputError, "cuda or cuda:N");
  }
}

}  // namespace
}  // namespace ferrule
