#include <gmock/gmock.h>

#include <thread>

#include "core/error.h"
#include "core/progress.h"
#include "mlx/open_mlx.h"
#include "support/expect_error.h"

namespace ferrule::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

Tensor floats(const DeviceMemory& memory, int64_t count) { return {memory.get(), DType::F32, 1, count, count}; }

TEST(MlxDevice, SharesTheHostsMemoryAndPassesItsProbe) {
  const auto device = open_mlx_with("FERRULE_MLX_KERNELS", "");
  EXPECT_EQ(device->info().name, "mlx:0");
  EXPECT_TRUE(device->info().uses_host_pool() && device->info().host_addressable);
  EXPECT_THAT(device->info().description, Not(HasSubstr("without")));
  EXPECT_THAT(open_mlx_with("FERRULE_MLX_KERNELS", "ops")->info().description, HasSubstr("without"));
}

TEST(MlxDevice, RefusesWhatItCannotDo) {
  EXPECT_ERROR(open_device("mlx:1"), InputError, "one device");
  EXPECT_ERROR(open_mlx_with("FERRULE_MLX_KERNELS", "fast"), InputError, "'fast'");
  EXPECT_ERROR(open_mlx_with("FERRULE_MLX_BATCH_BYTES", "1MiB"), InputError, "'1MiB'");
}

TEST(MlxDevice, AutoTakesItOnlyWithAGpu) {
  EXPECT_EQ(open_device("auto", 1)->info().backend() == "mlx", open_device("mlx", 1)->info().accelerator);
}

TEST(MlxDevice, TheFirstUseCheckMayRefuseIt) {
  const ScopedVariable set("FERRULE_MLX_CHECK_FIRST", "1");
  const FirstUseCheck refuse = [](Device& device) { throw InputError("{} is wrong", device.info().name); };
  EXPECT_ERROR(open_device("mlx", 1, refuse), InputError, "mlx:0 is wrong");
  EXPECT_NO_THROW(open_device("cpu", 1, refuse));
}

TEST(MlxDevice, WorksAgainAfterAnErrorAndFromAnyThread) {
  const auto device = open_device("mlx", 1);
  const DeviceMemory memory = device->allocate(sizeof(float));
  const Tensor own = floats(memory, 1);
  float value = 3;
  const Tensor foreign = {reinterpret_cast<std::byte*>(&value), DType::F32, 1, 1, 1};
  EXPECT_ERROR(device->run(std::vector<Kernel>{kernel::Add{foreign, own, own}}, {}), Error, "outside");

  const uint64_t before = progress_count();
  device->upload(own, &value);
  device->run(std::vector<Kernel>{kernel::Add{own, own, own}}, {});
  std::thread([&] { device->run(std::vector<Kernel>{kernel::Add{own, own, own}}, {}), device->synchronize(); }).join();
  device->download(&value, own);
  EXPECT_EQ(value, 12);
  EXPECT_GT(progress_count(), before);
}

TEST(MlxDevice, ReportsFallbacksInsideLayers) {
  const auto device = open_device("mlx", 1);
  EXPECT_THAT(device->slow_path(kernel::LatentAttention{}), HasSubstr("latent attention runs on the CPU"));
  EXPECT_THAT(device->slow_path(kernel::SelectiveScan{}), HasSubstr("selective scan runs on the CPU"));
  EXPECT_EQ(device->slow_path(kernel::SampleTokens{}), "");
  EXPECT_EQ(device->slow_path(kernel::Matmul{}), "");
}

}  // namespace
}  // namespace ferrule::testing
