#include <future>

#include "api/tiny_job.h"
#include "support/expect_error.h"

namespace ferrule {
namespace {

using Library = testing::TinyJob;
struct Own {};

TEST_F(Library, ACancelledAnswerIsTheStartOfTheWholeOne) {
  v1::Model loaded(model, on_cpu);
  const v1::Reply whole = loaded.generate("ab", greedy);
  ASSERT_EQ(whole.finish_reason, "length");
  int asked = 0;
  v1::GenerateOptions cut = greedy;
  cut.cancelled = [&] { return ++asked == 3; };
  const v1::Reply start = loaded.generate("ab", cut);
  EXPECT_EQ(start.finish_reason, "cancelled");
  EXPECT_EQ(start.token_ids, std::vector(whole.token_ids.begin(), whole.token_ids.begin() + 2));
  EXPECT_EQ(loaded.generate("ab", greedy).token_ids, whole.token_ids);
}

TEST_F(Library, AModelOutlivesBadCalls) {
  v1::Model loaded(model, on_cpu);
  const v1::Reply first = loaded.generate("ab", greedy);
  EXPECT_ERROR(loaded.generate(std::string(200, 'x')), v1::InputError, "context of 128");
  EXPECT_ERROR(loaded.generate("\xFF"), v1::InputError, "UTF-8");
  EXPECT_ERROR(loaded.generate("ab", {.top_p = 2}), v1::InputError, "top_p");
  EXPECT_ERROR(loaded.chat({{"user", "hi"}}), v1::InputError, "no chat template");
  EXPECT_THROW(loaded.generate("ab", {.cancelled = []() -> bool { throw Own(); }}), Own);
  EXPECT_ERROR(loaded.generate("ab", {.cancelled = [&] { return loaded.generate("a").text.empty(); }}), v1::InputError,
               "a callback cannot");
  auto other = std::async([&] { return loaded.generate("ab", greedy); });
  EXPECT_EQ(loaded.generate("ab", greedy).token_ids, first.token_ids);
  EXPECT_EQ(other.get().token_ids, first.token_ids);
}

TEST_F(Library, ALoadIsRefusedWithTheFigures) {
  on_cpu.max_memory = "1MiB";
  try {
    const v1::Model loaded(model, on_cpu);
    FAIL();
  } catch (const v1::MemoryError& error) {
    EXPECT_EQ(error.available_bytes, 1 << 20);
    EXPECT_GT(error.needed_bytes, error.available_bytes);
  }
  EXPECT_THROW(v1::Model(model, {.device = "cpu", .cancelled = [] { return true; }}), v1::Cancelled);
}

TEST_F(Library, AStoppedRunResumesToTheSameBits) {
  v1::train(training("unbroken"));
  int64_t step = 0;
  v1::TrainOptions options = training("run");
  options.on_step = [&](const v1::Progress& now) {
    step = now.step;
    if (step == 3) throw Own();
  };
  options.cancelled = [&] { return step == 1; };
  EXPECT_ERROR(v1::train(options), v1::Cancelled, "after step 1, which is saved");
  options.cancelled = {};
  EXPECT_THROW(v1::train(options), Own);
  EXPECT_EQ(v1::train(options).steps, 4);
  EXPECT_EQ(adapter("run"), adapter("unbroken"));
}

TEST_F(Library, AStoppedRunSavesNoWeightsWithoutAFiniteLoss) {
  v1::TrainOptions options = training("run");
  options.flags.insert(options.flags.end(), {"--learning-rate=3e38", "--save-steps=0"});
  options.on_step = [](const v1::Progress&) { throw Own(); };
  EXPECT_ERROR(v1::train(options), v1::Error, "stopped at step 1: its weights give no finite loss");
  EXPECT_FALSE(std::filesystem::exists(folder / "run/checkpoints/step_1"));
  EXPECT_FALSE(std::filesystem::exists(folder / "run/adapter_model.safetensors"));
}

TEST_F(Library, TheUsualLossAsACustomOneGivesTheUsualAdapter) {
  const v1::TrainResult usual = v1::train(training("usual"));
  v1::TrainOptions options = training("custom");
  options.loss = [](const std::vector<v1::ScoredRecord>& scored) {
    std::vector<v1::Tensor> parts;
    for (const v1::ScoredRecord& record : scored) {
      parts.push_back(record.log_probs);
      if (record.line == 2) {
        EXPECT_THAT(record.token_ids, ::testing::ElementsAre('t', 'w', 'o', testing::kEos));
      }
    }
    return -mean(concatenate(parts));
  };
  const v1::TrainResult custom = v1::train(options);
  EXPECT_NEAR(*custom.loss, *usual.loss, 1e-6);
  EXPECT_NEAR(*custom.eval_loss, *usual.eval_loss, 1e-6);
  EXPECT_EQ(adapter("custom"), adapter("usual"));
  EXPECT_ERROR(v1::train(training("custom")), v1::InputError, "the use of a custom loss has changed");
}

TEST_F(Library, RefusesWhatTheStageCannotUse) {
  const auto with = [&](const std::string& flag) {
    v1::TrainOptions options = training("run");
    options.flags.push_back(flag);
    return options;
  };
  EXPECT_ERROR(v1::train(with("--ranks=2")), v1::InputError, "one process");
  EXPECT_ERROR(v1::train(with("--dataset=a.jsonl")), v1::InputError, "not both");
  EXPECT_ERROR(v1::train(with("--lora-rank=2")), v1::InputError, "--lora-rank");
  v1::TrainOptions options = training("run");
  options.loss = [](const auto& scored) { return scored[0].log_probs; };
  EXPECT_ERROR(v1::train(options), v1::InputError, "take their mean");
  options.stage = "dpo";
  EXPECT_ERROR(v1::train(options), v1::InputError, "a loss is for the stage train");
}

}  // namespace
}  // namespace ferrule
