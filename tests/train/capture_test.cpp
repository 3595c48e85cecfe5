// A failed graph capture must leave weights, optimizer and random state untouched.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "backend/open_device.h"
#include "core/error.h"
#include "models/registry.h"
#include "support/expect_error.h"
#include "support/missing_device.h"
#include "train/trainer.h"

namespace ferrule {
namespace {

// Passes all on to a real device, but fails one capture. On a device without graphs, replaying a list stands in.
class FaultyDevice final : public Device {
 public:
  explicit FaultyDevice(std::unique_ptr<Device> real) : real_(std::move(real)), info_(real_->info()) {
    info_.captures = true;
  }

  int captures = 0;
  int failing_capture = -1;

  const DeviceInfo& info() const override { return info_; }
  size_t available_bytes() const override { return real_->available_bytes(); }
  size_t used_bytes() const override { return real_->used_bytes(); }
  DeviceMemory allocate(size_t bytes) override { return real_->allocate(bytes); }
  void upload(const Tensor& target, const void* source) override { real_->upload(target, source); }
  void download(void* target, const Tensor& source) override { real_->download(target, source); }
  size_t scratch_bytes(const Kernel& call) const override { return real_->scratch_bytes(call); }
  void run(std::span<const Kernel> calls, std::span<std::byte> scratch) override { real_->run(calls, scratch); }
  void synchronize() override { real_->synchronize(); }

  std::unique_ptr<Graph> capture(std::span<const Kernel> calls, std::span<std::byte> scratch) override {
    auto graph =
        real_->info().captures ? real_->capture(calls, scratch) : std::make_unique<Replay>(*real_, calls, scratch);
    if (captures++ == failing_capture) throw CaptureError("the test says so");
    return graph;
  }

 private:
  struct Replay final : Graph {
    Replay(Device& on, std::span<const Kernel> list, std::span<std::byte> memory)
        : device(on), calls(list.begin(), list.end()), scratch(memory) {}
    void launch() override { device.run(calls, scratch); }

    Device& device;
    std::vector<Kernel> calls;
    std::span<std::byte> scratch;
  };

  std::unique_ptr<Device> real_;
  DeviceInfo info_;
};

constexpr int kSteps = 8;
constexpr PassPlan kPlan = {.micro_tokens = 256, .head_rows = 64};

// LoRA with dropout on a tiny model, with steps of two sizes.
class TinyRun {
 public:
  TinyRun(Device& device, Compile compile) : counted_(device) {
    model_->add_adapter([](const std::string&) { return LoraShape{4, 2}; }, 0.2F);
    for (const size_t length : {20, 150}) {
      Sequence sequence{std::vector<int32_t>(length), std::vector<uint8_t>(length, 1)};
      for (size_t i = 0; i < length; ++i) sequence.ids[i] = static_cast<int32_t>(random_bits(length, i) % 50);
      sequence.trained[0] = 0;
      data_.records.push_back({{sequence}});
    }
    order_.emplace(data_, settings_.batching);
    build(counted_, compile);
    trainer->dry_run(std::span(&kPlan.micro_tokens, 1));
    build(workspace_.emplace(Workspace::reserve(counted_)), compile);
    for (const Parameter& parameter : model_->parameters()) {
      std::vector<float> values(parameter.weight.value.count());
      const uint64_t key = random_key(0, parameter.slices[0].name);
      for (size_t i = 0; i < values.size(); ++i) values[i] = random_uniform(key, i) - 0.5F;
      device.upload(parameter.weight.value, values.data());
    }
  }

  std::vector<double> losses() {
    std::vector<double> found;
    while (trainer->state.step < kSteps) found.push_back(trainer->step().loss);
    return found;
  }

  std::vector<float> masters_and_moments() {
    std::vector<float> values;
    for (const auto& tensors : {trainer->optimizer.masters(), trainer->optimizer.moments()}) {
      for (const NamedTensor& tensor : tensors) {
        values.resize(values.size() + tensor.view.count());
        context_->stream().download(&values[values.size() - tensor.view.count()], tensor.view);
      }
    }
    return values;
  }

  std::optional<Trainer> trainer;

 private:
  void build(Workspace& workspace, Compile compile) {
    for (Parameter& parameter : model_->parameters()) {
      parameter.trained = parameter.is_adapter();
      parameter.weight = {workspace[Region::Weights].take(DType::F32, parameter.rows(), parameter.cols())};
    }
    trainer.emplace(context_.emplace(workspace, compile), *model_, DType::F32, settings_, *order_, kPlan);
  }

  std::unique_ptr<Model> model_ = make_model(Config(parse_json(R"({"model_type": "qwen3", "vocab_size": 50,
      "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8})",
                                                               "test"),
                                                    "test"));
  TrainSettings settings_{.batching = {.max_steps = kSteps, .shuffle = false}, .schedule = {.peak = 1e-2}};
  Dataset data_;
  std::optional<StepOrder> order_;
  Workspace counted_;
  std::optional<Workspace> workspace_;
  std::optional<Context> context_;
};

class Capture : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    try {
      device_.emplace(open_device(GetParam(), 1));
    } catch (const InputError& error) {
      SKIP_WITHOUT_DEVICE(error.what());
    }
    eager_ = TinyRun(*device_, Compile::Off).losses();
    ASSERT_EQ(device_->captures, 0);
    ASSERT_LT(eager_[kSteps - 2], eager_[0] - 0.01);
  }

  void expect_eager_losses(const std::vector<double>& losses) const {
    EXPECT_THAT(losses, ::testing::Pointwise(::testing::DoubleNear(1e-4), std::span(eager_).last(losses.size())));
  }

  std::optional<FaultyDevice> device_;
  std::vector<double> eager_;
};

TEST_P(Capture, GraphsAreReusedAndChangeNothing) {
  expect_eager_losses(TinyRun(*device_, Compile::On).losses());
  EXPECT_EQ(device_->captures, 4) << "forward and backward, in two sizes";
}

TEST_P(Capture, GraphsOfADryRunAreTheOnesThatStepsUse) {
  TinyRun run(*device_, Compile::On);
  run.trainer->dry_run(std::vector<int64_t>{20, 150});
  EXPECT_EQ(device_->captures, 4);
  expect_eager_losses(run.losses());
  EXPECT_EQ(device_->captures, 4);
}

TEST_P(Capture, AutoGoesOnEagerlyWhereverItFails) {
  for (int failing = 0; failing < 4; ++failing) {
    device_->captures = 0;
    device_->failing_capture = failing;
    expect_eager_losses(TinyRun(*device_, Compile::Auto).losses());
    EXPECT_EQ(device_->captures, failing + 1);
  }
}

TEST_P(Capture, OnReportsItAndHasChangedNothing) {
  device_->failing_capture = 3;  // the second step's backward pass
  TinyRun run(*device_, Compile::On);
  run.trainer->step();
  const std::vector<float> before = run.masters_and_moments();
  EXPECT_ERROR(run.trainer->step(), CaptureError, "--compile auto");
  EXPECT_EQ(run.masters_and_moments(), before);
  EXPECT_EQ(run.trainer->state.step, 1);
  expect_eager_losses(run.losses());
}

INSTANTIATE_TEST_SUITE_P(Devices, Capture, ::testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace ferrule
