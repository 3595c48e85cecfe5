// However requests are batched, cached, preempted or resumed, each gets the answer that it would get alone.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "backend/open_device.h"
#include "core/error.h"
#include "core/files.h"
#include "jobs/serve_job.h"
#include "placement/named_tensors.h"
#include "support/expect_error.h"
#include "support/missing_device.h"
#include "support/scratch_folder.h"

namespace ferrule {
namespace {

constexpr int32_t kVocab = 300;
constexpr int64_t kBlock = kernel::kCacheBlockTokens;

struct Outcome {
  std::vector<int32_t> tokens;
  std::vector<int32_t> scored;
  std::vector<float> numbers;  // log-probabilities, or the embedding
  int64_t cached_tokens = 0;
  std::optional<Ending> ending;

  void add(const Update& update) {
    EXPECT_FALSE(ending) << "an update came after the end";
    if (!update.prompt_scores.empty()) {
      EXPECT_THAT(tokens, ::testing::IsEmpty());
    }
    for (const PromptScore& score : update.prompt_scores) {
      scored.push_back(score.token.id);
      numbers.push_back(score.token.log_prob);
      for (const ScoredToken& other : score.alternatives) numbers.push_back(other.log_prob);
    }
    if (update.token) tokens.push_back(update.token->id);
    if (update.token) numbers.push_back(update.token->log_prob);
    for (const ScoredToken& other : update.alternatives) numbers.push_back(other.log_prob);
    numbers.insert(numbers.end(), update.embedding.begin(), update.embedding.end());
    cached_tokens = update.cached_tokens;
    ending = update.ending;
  }
};

void expect_same(const Outcome& found, const Outcome& expected) {
  EXPECT_EQ(found.tokens, expected.tokens);
  EXPECT_EQ(found.scored, expected.scored);
  EXPECT_EQ(found.ending, expected.ending);
  EXPECT_THAT(found.numbers, ::testing::Pointwise(::testing::FloatNear(1e-4), expected.numbers));
}

// Prompts of one family start alike.
GenerationRequest request_of(uint64_t family, size_t length, int64_t max_tokens = 6) {
  GenerationRequest request{.sampling = {.temperature = 0}, .max_tokens = max_tokens};
  for (size_t i = 0; i < length; ++i) request.prompt.push_back(static_cast<int32_t>(random_bits(family, i) % kVocab));
  return request;
}

Outcome run_alone(Scheduler& scheduler, const GenerationRequest& request) {
  scheduler.add(0, request);
  Outcome outcome;
  while (scheduler.busy()) {
    for (const Update& update : scheduler.step()) outcome.add(update);
  }
  return outcome;
}

// Each kind of state, as changes to one config.
const std::map<std::string, const char*> kModels = {
    {"paged", "{}"},
    {"windows", R"({"use_sliding_window": true, "sliding_window": 70, "max_window_layers": 0})"},
    {"mixed", R"({"use_sliding_window": true, "sliding_window": 20, "max_window_layers": 1})"},
    {"recurrent", R"({"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 6, "linear_value_head_dim": 5, "linear_num_key_heads": 1, "linear_num_value_heads": 3})"}};

// On a device, with one of the models.
class SchedulerTest : public ::testing::TestWithParam<std::tuple<const char*, const char*>> {
 protected:
  void SetUp() override {
    const auto [device, model] = GetParam();
    try {
      open_device(device, 1);
    } catch (const InputError& error) {
      SKIP_WITHOUT_DEVICE(error.what());
    }
    Json config = Json::parse(R"({"model_type": "qwen3", "vocab_size": 300, "hidden_size": 64,
        "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": 16, "max_position_embeddings": 4096, "initializer_range": 0.2, "dtype": "float32"})");
    config.update(Json::parse(kModels.at(model)));
    write_json_file(folder_ / "config.json", config);
    options_ = {.model = {.model = folder_.path(), .device = device, .threads = 1, .random_weights = true},
                .max_sequences = 6,
                .adapter_slots = 2,
                .adapter_rank = 8};
  }

  static bool is_recurrent() { return std::get<1>(GetParam()) == std::string("recurrent"); }

  Outcome expected(const GenerationRequest& request) {
    if (!plain_) {
      ServeOptions options = options_;
      options.max_sequences = 1;
      options.reuse_prefixes = false;
      plain_.emplace(options);
    }
    return run_alone(plain_->load(), request);
  }

  std::string write_adapter(const std::string& name, int64_t rank, const std::string& module, int64_t outputs) {
    const auto folder = folder_ / name;
    std::filesystem::create_directories(folder);
    write_json_file(folder / kAdapterConfigFile,
                    {{"peft_type", "LORA"}, {"r", rank}, {"lora_alpha", 2 * rank}, {"target_modules", {module}}});
    std::vector<TensorToWrite> tensors;
    for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
      if (is_recurrent() && layer.ends_with("0.") && module.starts_with("self_attn")) continue;
      for (const NamedTensor& tensor : {NamedTensor{lora_a_name(layer + module), {rank, 64}},
                                        NamedTensor{lora_b_name(layer + module), {outputs, rank}}}) {
        tensors.push_back(
            {tensor.name, DType::F32, tensor.shape, std::bind_front(initial_values(++adapters_, 0.2F), tensor)});
      }
    }
    write_safetensors(folder / kPeftAdapterFile, tensors, {});
    return folder;
  }

  testing::ScratchFolder folder_;
  ServeOptions options_;
  std::optional<ServeJob> plain_;
  uint64_t adapters_ = 0;
};

// For what depends on the kinds of state.
class StateTest : public SchedulerTest {};

TEST_P(StateTest, RandomTrafficThroughSmallTiersGivesTheLoneAnswers) {
  const std::vector<std::string> adapters = {"", "", write_adapter("a", 8, "self_attn.v_proj", 32),
                                             write_adapter("b", 3, "self_attn.k_proj", 32),
                                             write_adapter("c", 4, "mlp.up_proj", 96)};
  constexpr size_t kBlockBytes = 2 * kBlock * 64 * sizeof(float);
  options_.cache_tokens = 12 * kBlock;
  options_.memory_cache_bytes = 12 * kBlockBytes;
  options_.disk_cache = folder_ / "cache";
  options_.disk_cache_bytes = 60 * kBlockBytes;
  ServeJob job(options_);
  Scheduler& scheduler = job.load();

  constexpr uint64_t kRequests = 100;
  uint64_t draws = 0;
  const auto below = [&](uint64_t bound) { return random_bits(7, draws++) % bound; };
  std::vector<GenerationRequest> requests;
  std::map<uint64_t, Outcome> outcomes;
  while (requests.size() < kRequests || scheduler.busy()) {
    if (requests.size() < kRequests && scheduler.stats().waiting < 3) {
      const uint64_t family = below(3);
      const size_t length = 1 + below(300);
      GenerationRequest& request = requests.emplace_back(request_of(family, length, 1 + below(90)));
      request.adapter = adapters[below(adapters.size())];
      request.embed = below(10) == 0;
      request.score_prompt = below(8) == 0;
      request.group = below(3);
      request.shared_length = static_cast<int64_t>(below(200));
      request.alternatives = static_cast<int>(below(3));
      if (below(2) == 0) request.sampling = {.temperature = 1, .top_k = 0, .top_p = 1, .seed = draws};
      if (below(4) == 0) request.sampling.repetition_penalty = request.sampling.frequency_penalty = 1.2;
      scheduler.add(requests.size() - 1, request);
      outcomes[requests.size() - 1] = {};
    }
    if (const uint64_t id = requests.size() - 1 - below(8); below(60) == 0 && outcomes.erase(id) > 0)
      scheduler.cancel(id);
    for (const Update& update : scheduler.step()) outcomes.at(update.request).add(update);
  }

  for (const auto& [id, outcome] : outcomes) {
    SCOPED_TRACE(id);
    expect_same(outcome, expected(requests[id]));
  }
  const SchedulerStats stats = scheduler.stats();
  EXPECT_EQ(stats.used_blocks, 0);
  for (const int64_t count : {stats.preemptions, stats.device_hits, stats.memory_hits, stats.disk_hits})
    EXPECT_GT(count, 0);
}

TEST_P(StateTest, AnAnswerGoesOnFromAnyOfItsTokens) {
  ServeJob job(options_);
  GenerationRequest request = request_of(1, 70, 12);
  request.sampling = {.temperature = 1.5, .presence_penalty = 1, .seed = 5};
  const std::vector<int32_t> whole = expected(request).tokens;
  for (const int64_t sent : {1, 7, 12}) {
    request.generated.assign(whole.begin(), whole.begin() + sent);
    const Outcome rest = run_alone(job.load(), request);
    EXPECT_EQ(rest.tokens, std::vector(whole.begin() + sent, whole.end()));
    EXPECT_EQ(rest.ending, Ending::MaxTokens);
  }
}

TEST_P(StateTest, PromptsThatComeTogetherShareTheirPrefill) {
  ServeJob job(options_);
  Scheduler& scheduler = job.load();
  for (uint64_t id = 0; id < 4; ++id) scheduler.add(id, request_of(1, 1500));
  while (scheduler.busy()) scheduler.step();
  // A snapshot lies a little before the prompt's end.
  EXPECT_LE(scheduler.stats().prefilled_tokens, 1500 + 3 * (is_recurrent() ? 92 : 28));
  EXPECT_GE(run_alone(scheduler, request_of(1, 1500)).cached_tokens, is_recurrent() ? 22 * kBlock : 1499);
}

TEST_P(StateTest, ResumePointsCostAPromptNoFurtherStep) {
  ServeJob job(options_);
  Scheduler& scheduler = job.load();
  GenerationRequest request = request_of(1, 400, 1);
  request.shared_length = 200;
  scheduler.add(0, request);
  Outcome outcome;
  for (const Update& update : scheduler.step()) outcome.add(update);
  expect_same(outcome, expected(request));
  for (const size_t kept : {200, 395}) {
    GenerationRequest other = request_of(2, 450);
    std::copy_n(request.prompt.begin(), kept, other.prompt.begin());
    outcome = run_alone(scheduler, other);
    expect_same(outcome, expected(other));
    EXPECT_GT(outcome.cached_tokens, kept - (kept == 200 ? kBlock : 2 * kBlock));
  }
}

TEST_P(StateTest, AnAnswerThatLendsItsPlaceComputesNextToNothingAgain) {
  options_.max_sequences = 1;
  ServeJob job(options_);
  Scheduler& scheduler = job.load();
  GenerationRequest member = request_of(1, 300, 60);
  member.group = 1;
  for (uint64_t id = 0; id < 2; ++id) scheduler.add(id, member);
  Outcome outcome;
  for (int step = 0; !outcome.ending; ++step) {
    if (step == 40) scheduler.add(2, request_of(2, 8, 1));
    for (const Update& update : scheduler.step()) {
      if (update.request == 0) outcome.add(update);
    }
    if (outcome.tokens.size() == 50) {
      EXPECT_EQ(scheduler.stats().prefilled_tokens, 300 + 8);
    }
  }
  EXPECT_EQ(scheduler.stats().preemptions, 1);
  expect_same(outcome, expected(member));
}

TEST_P(SchedulerTest, AShortPromptDoesNotWaitForALongOne) {
  options_.model.max_context = options_.cache_tokens = 16384;
  ServeJob job(options_);
  Scheduler& scheduler = job.load();
  scheduler.add(0, request_of(1, 16000));
  scheduler.add(1, request_of(2, 30, 1));
  const std::vector<Update> updates = scheduler.step();
  ASSERT_EQ(updates.size(), 1);
  EXPECT_EQ(updates[0].request, 1);
}

TEST_P(SchedulerTest, ASmallRequestBehindAGroupStartsWithinTwoSteps) {
  struct Case {
    const char* lacking;
    int64_t places, cache_blocks, members;
    size_t length;
    bool embed, adapters;
  };
  const std::string ours = write_adapter("a", 8, "self_attn.v_proj", 32);
  const std::string theirs = write_adapter("b", 3, "self_attn.q_proj", 64);
  options_.adapter_slots = 1;
  for (const Case& bulk :
       {Case{"places", 6, 64, 128, 20}, Case{"the only place", 1, 64, 128, 20}, Case{"blocks", 6, 4, 128, 70},
        Case{"prefill", 6, 200, 128, 1500}, Case{"places, to embeddings", 6, 64, 2048, 5, true},
        Case{"the adapter's slot", 6, 64, 128, 20, false, true}}) {
    options_.max_sequences = bulk.places;
    options_.cache_tokens = bulk.cache_blocks * kBlock;
    ServeJob job(options_);
    Scheduler& scheduler = job.load();
    uint64_t id = 0;
    while (std::cmp_less(id, bulk.members)) {
      GenerationRequest member = request_of(id, bulk.length, 50);
      member.group = 7;
      member.embed = bulk.embed;
      member.adapter = bulk.adapters ? theirs : "";
      scheduler.add(id++, member);
    }
    // The first comes before the group's first step.
    for (int round = 0; round < 3; ++round, ++id) {
      GenerationRequest small = request_of(id, 8, 1);
      small.adapter = bulk.adapters ? ours : "";
      scheduler.add(id, small);
      Outcome outcome;
      for (int step = 0; step < 2; ++step) {
        for (const Update& update : scheduler.step()) {
          if (update.request == id) outcome.add(update);
        }
      }
      SCOPED_TRACE(bulk.lacking);
      expect_same(outcome, expected(small));
      scheduler.step();
    }
  }
}

TEST_P(SchedulerTest, AGroupFinishesUnderAStreamOfSingleRequests) {
  options_.max_sequences = 1;
  options_.reuse_prefixes = false;
  ServeJob job(options_);
  Scheduler& scheduler = job.load();
  uint64_t id = 0;
  for (; id < 4; ++id) {
    GenerationRequest member = request_of(id, 5, 3);
    member.group = 1;
    scheduler.add(id, member);
  }
  int open = 4;
  for (int step = 0; step < 100; ++step) {
    while (scheduler.stats().waiting < 6) scheduler.add(id++, request_of(9, 5, 2));
    for (const Update& update : scheduler.step()) open -= update.request < 4 && update.ending ? 1 : 0;
  }
  EXPECT_EQ(open, 0);
}

TEST_P(StateTest, APromptsScoresAreThoseOfGeneratingIt) {
  ServeJob job(options_);
  GenerationRequest request = request_of(1, 1, 200);
  request.sampling = {.temperature = 1, .top_k = 0, .top_p = 1};
  request.alternatives = 3;
  const Outcome generated = run_alone(job.load(), request);

  // The prefix cache has all of it by now.
  request.prompt.insert(request.prompt.end(), generated.tokens.begin(), generated.tokens.end());
  request.score_prompt = true;
  request.max_tokens = 0;
  for (const int64_t known : {0, 70, 199, 200}) {
    request.scored = known;
    expect_same(run_alone(job.load(), request),
                {.scored = {generated.tokens.begin() + known, generated.tokens.end()},
                 .numbers = {generated.numbers.begin() + 4 * known, generated.numbers.end()},
                 .ending = Ending::MaxTokens});
  }
}

TEST_P(SchedulerTest, TheDiskServesOnlyTheSameWeightsAdapterAndSettings) {
  options_.disk_cache = folder_ / "cache";
  options_.disk_cache_bytes = size_t{64} << 20;
  GenerationRequest request = request_of(1, 20 * kBlock + 1);
  const auto cached_after_restart = [&](const ServeOptions& options) {
    return run_alone(ServeJob(options).load(), request).cached_tokens;
  };
  const auto expect_own_blocks = [&] {
    EXPECT_EQ(cached_after_restart(options_), 0);
    EXPECT_EQ(cached_after_restart(options_), 20 * kBlock);
  };
  expect_own_blocks();
  expect_same(run_alone(ServeJob(options_).load(), request), expected(request));
  options_.model.seed += 1;
  expect_own_blocks();
  options_.quantize_cache = true;
  expect_own_blocks();
  options_.model.precision.dtype = DType::F16;
  expect_own_blocks();
  options_.model.precision.quantize = "affine8-g32";
  expect_own_blocks();
  for (int version = 0; version < 2; ++version) {
    request.adapter = write_adapter("a", 8, "self_attn.v_proj", 32);
    expect_own_blocks();
  }
}

TEST_P(StateTest, AnAnswerEndsWhereTheCacheDoesWhateverItAskedFor) {
  options_.cache_tokens = 2 * kBlock;
  ServeJob job(options_);
  EXPECT_EQ(job.context(), 2 * kBlock);
  const Outcome outcome = run_alone(job.load(), request_of(1, 100, 1'000'000));
  EXPECT_EQ(outcome.tokens.size(), 28);
  EXPECT_EQ(outcome.ending, Ending::ContextFull);
  EXPECT_ERROR(job.load().add(1, request_of(1, 128)), InputError, "no room in a context of 128");
}

TEST_P(SchedulerTest, RefusesWhatCannotRun) {
  ServeJob job(options_);
  const auto add = [&](auto change) {
    GenerationRequest request = request_of(1, 5);
    change(request);
    job.load().add(0, request);
  };
  EXPECT_ERROR(add([](auto& r) { r.prompt.clear(); }), InputError, "empty");
  EXPECT_ERROR(add([](auto& r) { r.prompt[2] = kVocab; }), InputError, "token id 300");
  EXPECT_ERROR(add([](auto& r) { r.sampling.bias.emplace_back(-1, 1); }), InputError, "token id -1");
  EXPECT_ERROR(add([](auto& r) { r.sampling.top_p = NAN; }), InputError, "top_p");
  EXPECT_ERROR(add([&](auto& r) { r.adapter = write_adapter("a", 9, "mlp.up_proj", 96); }), InputError, "rank 9");
  EXPECT_FALSE(job.load().busy());
}

std::string name_of_case(const ::testing::TestParamInfo<SchedulerTest::ParamType>& instance) {
  return format_text("{}_{}", std::get<0>(instance.param), std::get<1>(instance.param));
}

using ::testing::Combine;
using ::testing::Values;
INSTANTIATE_TEST_SUITE_P(On, SchedulerTest, Combine(Values("cpu", "cuda"), Values("paged")), name_of_case);
INSTANTIATE_TEST_SUITE_P(On, StateTest,
                         Combine(Values("cpu", "cuda"), Values("paged", "windows", "mixed", "recurrent")),
                         name_of_case);

}  // namespace
}  // namespace ferrule
