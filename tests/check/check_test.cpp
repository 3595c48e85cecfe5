#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <future>

#include "backend/open_device.h"
#include "check/agreement.h"
#include "check/first_use.h"
#include "core/error.h"
#include "core/process.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace ferrule::check {
namespace {

// The CPU, but `fault` runs each call, and may get it wrong.
class FaultyDevice final : public Device {
 public:
  using Run = std::function<void(const Kernel&)>;
  using Fault = std::function<void(Kernel call, const Run& run)>;

  explicit FaultyDevice(Fault fault, const std::string& description = "a GPU")
      : fault_(std::move(fault)), info_{.name = "npu:0", .description = description} {}

  const DeviceInfo& info() const override { return info_; }
  size_t available_bytes() const override { return cpu_->available_bytes(); }
  size_t used_bytes() const override { return 0; }
  DeviceMemory allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  void upload(const Tensor& target, const void* source) override { cpu_->upload(target, source); }
  void download(void* target, const Tensor& source) override { cpu_->download(target, source); }
  size_t scratch_bytes(const Kernel& call) const override { return cpu_->scratch_bytes(call); }
  void run(std::span<const Kernel> calls, std::span<std::byte> scratch) override {
    for (const Kernel& call : calls) fault_(call, [&](const Kernel& own) { cpu_->run({&own, 1}, scratch); });
  }
  std::unique_ptr<Graph> capture(std::span<const Kernel> /*calls*/, std::span<std::byte> /*scratch*/) override {
    return nullptr;
  }
  void synchronize() override {}

 private:
  Fault fault_;
  DeviceInfo info_;
  std::unique_ptr<Device> cpu_ = open_cpu_device(1);
};

// Changes each call of that kind before it runs.
template <class Call>
FaultyDevice::Fault changing(std::function<void(Call&)> change) {
  return [change = std::move(change)](Kernel call, const FaultyDevice::Run& run) {
    if (auto* own = std::get_if<Call>(&call)) change(*own);
    run(call);
  };
}

const Family& family_named(std::string_view name) { return *std::ranges::find(families(), name, &Family::name); }

std::string failure_of(const Family& family, const FaultyDevice::Fault& fault) {
  FaultyDevice device(fault);
  return compare(family, device, *open_reference(), Form::Short).failure;
}

TEST(Check, NoticesEachKindOfKernelThatDoesNothing) {
  std::set<size_t> covered;
  for (const Family& family : families()) {
    std::set<size_t> kinds;
    const auto noting = [&](const Kernel& call, const FaultyDevice::Run& run) {
      if (covered.insert(call.index()).second) kinds.insert(call.index());
      run(call);
    };
    EXPECT_EQ(failure_of(family, noting), "") << family.name;
    for (const size_t kind : kinds) {
      const auto skipping = [&](const Kernel& call, const FaultyDevice::Run& run) {
        if (call.index() != kind) run(call);
      };
      EXPECT_NE(failure_of(family, skipping), "") << family.name << ", alternative " << kind << " of Kernel";
    }
  }
  for (size_t kind = 0; kind < std::variant_size_v<Kernel>; ++kind)
    EXPECT_TRUE(covered.contains(kind)) << "no family has alternative " << kind << " of Kernel";
}

TEST(Check, NoticesAnOptionThatIsIgnored) {
  using namespace kernel;
  const std::vector<std::pair<std::string, FaultyDevice::Fault>> faults = {
      {"activations", changing<Activate>([](auto& call) { call.activation.limit = 1e9; })},
      {"attention", changing<Attention>([](auto& call) { call.in.window += call.in.window > 0 ? 1 : 0; })},
      {"attention sinks", changing<PagedAttention>([](auto& call) { call.in.sinks = {}; })},
      {"attention sinks", changing<AttentionBackward>([](auto& call) { call.dsinks = {}; })},
      {"wide heads", changing<Attention>([](auto& call) { call.in.scale *= call.in.head_dim == 512 ? 1.001F : 1; })},
      {"selective scan", changing<SelectiveScan>([](auto& call) { call.sequences.targets = call.sequences.sources; })},
      {"experts", changing<GroupedMatmul>([](auto& call) { call.bias = {}; })},
      {"losses", changing<TokenLogProbs>([](auto& call) { call.soft_cap = 0; })},
      {"GEMM", changing<Matmul>([](auto& call) { call.alpha *= call.a.dtype == DType::F16 ? 1.01F : 1; })},
  };
  for (const auto& [name, fault] : faults)
    EXPECT_THAT(failure_of(family_named(name), fault), ::testing::HasSubstr("is off by")) << name;
}

TEST(Check, AnErrorOfTheDeviceFailsItsFamily) {
  const auto failing = changing<kernel::Lora>([](auto&) { throw Error("the kernel does not compile"); });
  EXPECT_EQ(failure_of(family_named("LoRA"), failing), "in float32 at the small sizes: the kernel does not compile");
}

TEST(Deviation, OneWrongValueShowsAmongMany) {
  const std::vector<float> expected(100'000, 2);
  std::vector<float> actual = expected;
  EXPECT_EQ(deviation(expected, actual), 0);
  actual.back() = 0;
  EXPECT_DOUBLE_EQ(deviation(expected, actual), 1.0 / 8);
  actual[7] = NAN;
  EXPECT_EQ(deviation(expected, actual), INFINITY);
  EXPECT_EQ(deviation(std::vector<float>{0, 0}, std::vector<float>{0, 1e-9F}), INFINITY);
}

class FirstUse : public ::testing::Test {
 protected:
  FirstUse() { os::set_environment("XDG_CACHE_HOME", cache.path().string()); }
  ~FirstUse() override { os::unset_environment("XDG_CACHE_HOME"); }

  // Each check has three such calls, one for each type.
  FaultyDevice counted(const std::string& description = "a GPU") {
    return FaultyDevice(changing<kernel::AdamW>([this](auto&) { ++calls; }), description);
  }

  testing::ScratchFolder cache;
  std::atomic<int> calls = 0;
};

TEST_F(FirstUse, RunsOnceForEachGpuAlsoAtTheSameTime) {
  const auto use = [this](const std::string& description) {
    FaultyDevice device = counted(description);
    require_agreement(device);
  };
  std::vector<std::future<void>> users;
  for (int user = 0; user < 3; ++user) users.push_back(std::async(std::launch::async, use, "a GPU"));
  for (std::future<void>& user : users) user.get();
  EXPECT_EQ(calls, 3);
  use("another GPU");
  EXPECT_EQ(calls, 6);
}

TEST_F(FirstUse, NamesTheFamiliesThatDisagreeUntilANewCheckPasses) {
  FaultyDevice wrong(changing<kernel::PagedAttention>([](auto& call) { call.in.scale *= 2; }));
  const std::string message =
      "npu:0 disagrees with the CPU in its kernels for attention sinks, wide heads and paged attention.";
  EXPECT_ERROR(require_agreement(wrong), InputError, message);
  FaultyDevice mended = counted();
  EXPECT_ERROR(require_agreement(mended), InputError, message);
  record_verdict(mended.info(), "");
  require_agreement(mended);
  EXPECT_EQ(calls, 0);
}

TEST_F(FirstUse, ChecksAgainWhereNoWholeVerdictIsKept) {
  FaultyDevice device = counted();
  record_verdict(device.info(), "");
  for (const auto& file : std::filesystem::directory_iterator(cache / "ferrule/checks"))
    std::filesystem::resize_file(file, std::max<size_t>(file.file_size(), 1) - 1);
  require_agreement(device);
  EXPECT_EQ(calls, 3);

  std::filesystem::remove_all(cache / "ferrule");
  std::ofstream(cache / "ferrule") << "no folder";
  require_agreement(device);
  EXPECT_EQ(calls, 6);
}

}  // namespace
}  // namespace ferrule::check
