// Wherever experts live, and whatever was predicted, a model gives the output of a resident one.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "backend/open_device.h"
#include "core/error.h"
#include "ops/head.h"
#include "placement/placement.h"
#include "support/missing_device.h"
#include "support/scratch_folder.h"

namespace ferrule {
namespace {

constexpr int32_t kVocab = 100;
constexpr int64_t kExperts = 16;
constexpr int64_t kMostTokens = 200;  // enough rows that they are not computed in RAM

// As shares of all experts.
struct Rooms {
  double device = 1;
  std::optional<double> memory;
};

class Job {
 public:
  Job(Device& device, Device& host, const Precision& precision, const Rooms& rooms, const char* family = "qwen3_moe")
      : source_(Config({{"model_type", family},
                        {"vocab_size", kVocab},
                        {"hidden_size", 64},
                        {"intermediate_size", 64},
                        {"moe_intermediate_size", 64},
                        {"num_experts", kExperts},
                        {"num_local_experts", kExperts},
                        {"num_experts_per_tok", 3},
                        {"num_hidden_layers", 3},
                        {"num_attention_heads", 2},
                        {"num_key_value_heads", 2},
                        {"head_dim", 32},
                        {"initializer_range", 0.1}},
                       "test"),
                std::nullopt, precision, 0),
        placement(source_, 2),
        workspaces_{Workspace(device), Workspace(host)} {
    for (Parameter& parameter : source_.model().parameters()) {
      if (parameter.expert_layout.is_bias) parameter.initial_spread = 1;
    }
    placement.distribute({SIZE_MAX});
    const size_t experts = placement.experts().shares().device;
    const auto share = [&](double part) { return static_cast<size_t>(part * static_cast<double>(experts)); };
    std::vector<size_t> room = {placement.held_bytes(0) - experts + share(rooms.device)};
    if (rooms.memory) room.push_back(share(*rooms.memory));
    placement.distribute(room);
    place(room.size());
    logits(0, kMostTokens);
    for (Workspace& workspace : workspaces_) workspace = Workspace::reserve(workspace);
    place(room.size());
    placement.load(folder_.path());
  }

  // Of a few tokens only, so that some experts are used much more than others.
  std::vector<float> logits(uint64_t key, int64_t tokens) {
    Context& context = *contexts_[0];
    std::vector<int32_t> words(2 * tokens);
    for (int32_t i = 0; i < tokens; ++i) {
      words[i] = static_cast<int32_t>(random_bits(key, i) % (tokens == 1 ? 4 : kVocab));
      words[tokens + i] = i;
    }
    context.begin_pass();
    const Tensor inputs = context.lasting(DType::I32, 2, tokens);
    context.stream().upload(inputs, words.data());
    const Var hidden = source_.model().forward(context, {inputs.row_range(0, 1), inputs.row_range(1, 1)});
    const Tensor all = ops::logits(context, hidden.value, source_.model().head());
    std::vector<float> values(all.count());
    context.stream().download(values.data(), all);
    return values;
  }

 private:
  void place(size_t count) {
    std::vector<Placement::Home> homes;
    for (size_t i = 0; i < count; ++i) homes.push_back({&contexts_[i].emplace(workspaces_[i], Compile::Off), i == 0});
    placement.place(homes);
  }

  testing::ScratchFolder folder_;
  ModelSource source_;

 public:
  Placement placement;

 private:
  std::array<Workspace, 2> workspaces_;
  std::array<std::optional<Context>, 2> contexts_;
};

class ExpertTiers : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    try {
      device_ = open_device(GetParam(), 1);
    } catch (const InputError& error) {
      SKIP_WITHOUT_DEVICE(error.what());
    }
  }

  void expect_same(Job& job, Job& resident, uint64_t key, int64_t tokens) const {
    const double tolerance = device_->info().accelerator ? 1e-4 : 0;
    ASSERT_THAT(job.logits(key, tokens),
                ::testing::Pointwise(::testing::FloatNear(tolerance), resident.logits(key, tokens)));
  }

  std::unique_ptr<Device> device_;
  std::unique_ptr<Device> host_ = open_cpu_device(2);
};

TEST_P(ExpertTiers, GiveTheResidentOutput) {
  std::vector<Precision> precisions = {{DType::F32}, {DType::F32, "affine4"}, {DType::F32, "mxfp4"}};
  if (!device_->info().accelerator) precisions.insert(precisions.end(), {{DType::BF16}, {DType::BF16, "affine4"}});
  for (const Precision& precision : precisions) {
    Job resident(*device_, *host_, precision, {});
    EXPECT_FALSE(resident.placement.experts().counts());
    for (const Rooms rooms : {Rooms{0}, {0.3}, {0.95}, {0, 0}, {0, 1}, {0.3, 1}, {0.3, 0.3}, {0, 0.5}}) {
      SCOPED_TRACE(format_text("{} in {} and {}", precision.quantize, rooms.device, rooms.memory.value_or(-1)));
      Job job(*device_, *host_, precision, rooms);
      uint64_t key = 0;
      for (const int64_t tokens : std::vector<int64_t>{kMostTokens, 1, 1, 7, 1, 170, 171, 2, 1})
        expect_same(job, resident, key++, tokens);
      const ExpertCounts counts = job.placement.experts().counts().value();
      EXPECT_EQ(counts.device_hits > 0, rooms.device > 0);
      EXPECT_EQ(counts.memory_hits > 0, rooms.memory.value_or(0) > 0);
      EXPECT_EQ(counts.bytes_read > 0, rooms.memory.value_or(0) < 1);
    }
  }
}

TEST_P(ExpertTiers, KeepTheirBiasesAndActivation) {
  const Precision precision{DType::F32, "mxfp4"};
  Job resident(*device_, *host_, precision, {}, "gpt_oss");
  for (const Rooms rooms : {Rooms{0.3}, {0.3, 1}, {0, 0.5}}) {
    Job job(*device_, *host_, precision, rooms, "gpt_oss");
    uint64_t key = 0;
    for (const int64_t tokens : std::vector<int64_t>{kMostTokens, 1, 7}) expect_same(job, resident, key++, tokens);
  }
}

TEST_P(ExpertTiers, TheMostUsedMoveToTheDevice) {
  Job resident(*device_, *host_, {DType::F32}, {});
  for (const Rooms rooms : {Rooms{0.25}, {0.25, 1}}) {
    Job job(*device_, *host_, {DType::F32}, rooms);
    for (int token = 0; token < 60; ++token) expect_same(job, resident, 1, 1);
    const ExpertCounts before = job.placement.experts().counts().value();
    expect_same(job, resident, 1, 1);
    EXPECT_EQ(job.placement.experts().counts()->since(before).device_hits, 9);
  }
}

TEST_P(ExpertTiers, APredictionChangesNoOutput) {
  Job resident(*device_, *host_, {DType::F32}, {});
  Job job(*device_, *host_, {DType::F32}, device_->info().accelerator ? Rooms{0.1, 0.3} : Rooms{0.3});
  uint64_t asked = 0;
  job.placement.experts().set_predictor([&](size_t) {
    std::vector<int32_t> guesses;
    for (++asked; guesses.size() < 6;)
      guesses.push_back(static_cast<int32_t>(random_bits(asked, guesses.size()) % (kExperts + 4)) - 2);
    return guesses;
  });
  for (uint64_t key = 0; key < 40; ++key) expect_same(job, resident, key, 1);
  EXPECT_GE(asked, PrefetchTrial::kTrialTokens);
}

INSTANTIATE_TEST_SUITE_P(On, ExpertTiers, ::testing::Values("cpu", "cuda"),
                         [](const auto& instance) { return std::string(instance.param); });

TEST(PrefetchTrial, KeepsWhatWasFasterAndTriesAgainLater) {
  PrefetchTrial trial;
  for (const bool helps : {true, false, true}) {
    int prefetched = 0;
    for (int token = 0; token < PrefetchTrial::kTrialTokens + PrefetchTrial::kKeptTokens; ++token) {
      prefetched += trial.prefetches() ? 1 : 0;
      trial.record(trial.prefetches() == helps ? 1 : 2);
    }
    EXPECT_EQ(prefetched, PrefetchTrial::kTrialTokens / 2 + (helps ? PrefetchTrial::kKeptTokens : 0));
  }
}

}  // namespace
}  // namespace ferrule
