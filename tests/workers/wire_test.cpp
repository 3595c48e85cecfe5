#include "workers/wire.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <bit>

#include "core/wire.h"
#include "jobs/serve_job.h"
#include "support/expect_error.h"

namespace ferrule::workers {
namespace {

template <class T>
T any() {
  return *rc::gen::arbitrary<T>();
}

template <class Message>
Message through_the_wire(const Message& message) {
  return decode<Message>(encode(message).substr(sizeof(uint32_t)));
}

Add any_add() {
  const Sampling sampling{any<double>(), any<int64_t>(),  any<double>(),
                          any<double>(), any<double>(),   any<double>(),
                          any<double>(), any<uint64_t>(), any<std::vector<std::pair<int32_t, float>>>()};
  using Ids = std::vector<int32_t>;
  const GenerationRequest request{any<Ids>(),      sampling,    any<int64_t>(),     any<Ids>(),    any<bool>(),
                                  any<Ids>(),      any<int>(),  any<std::string>(), any<bool>(),   nullptr,
                                  any<uint64_t>(), any<bool>(), any<int64_t>(),     any<int64_t>()};
  const FolderVersion adapter{any<std::string>(), any<std::map<std::string, std::string>>(), any<std::string>()};
  return {any<uint64_t>(), {request, any<std::string>(), adapter, {.folder = any<std::string>()}}};
}

Stepped any_step() {
  Stepped step{.running = any<std::vector<uint64_t>>()};
  step.stats.waiting = any<int64_t>();
  step.stats.disk_hits = 7;
  for (int count = *rc::gen::inRange(0, 5); count > 0; --count) {
    Update& update = step.updates.emplace_back(any<uint64_t>());
    if (any<bool>()) update.token = {any<int32_t>(), any<float>()};
    if (any<bool>()) update.ending = static_cast<Ending>(*rc::gen::inRange(0, 7));
    update.alternatives.assign(*rc::gen::inRange<size_t>(0, 4), {any<int32_t>(), any<float>()});
    update.cached_tokens = any<int64_t>();
    update.error = any<std::string>();
    update.embedding = any<std::vector<float>>();
    update.prompt_scores.assign(*rc::gen::inRange<size_t>(0, 3), {{any<int32_t>(), any<float>()}, update.alternatives});
  }
  return step;
}

auto tied(const Add& add) {
  const auto& [prompt, sampling, max_tokens, stop_ids, on_repetition, generated, alternatives, adapter, embed, grammar,
               group, score_prompt, scored, shared_length] = add.order.request;
  // A new field fails to compile here, as a reminder that it must travel too.
  const auto& [temperature, top_k, top_p, min_p, repetition, frequency, presence, seed, bias] = sampling;
  return std::tie(add.id, add.order.grammar, prompt, max_tokens, stop_ids, on_repetition, generated, alternatives,
                  adapter, embed, group, score_prompt, scored, shared_length, add.order.adapter, add.order.adapter.copy,
                  add.order.base_text, temperature, top_k, top_p, min_p, repetition, frequency, presence, seed, bias);
}

auto tied(const Update& update) {
  const auto& [request, token, alternatives, cached_tokens, ending, error, embedding, prompt_scores] = update;
  std::vector<uint64_t> scored;
  for (const ScoredToken& other : alternatives) scored.push_back(std::bit_cast<uint64_t>(other));
  const auto chosen = token ? std::optional(std::bit_cast<uint64_t>(*token)) : std::nullopt;
  return std::tuple(request, chosen, scored, cached_tokens, ending, error, embedding, wire::pack(prompt_scores));
}

TEST(Wire, RequestsAndStepsArriveAsTheyWereSent) {
  EXPECT_TRUE(rc::check([] {
    const Add add = any_add();
    const bool same_request = tied(std::get<Add>(through_the_wire<Command>(add))) == tied(add);
    RC_ASSERT(same_request);

    const Stepped sent = any_step();
    const auto got = std::get<Stepped>(through_the_wire<Report>(sent));
    const auto fields = [](const Update& update) { return tied(update); };
    RC_ASSERT(std::ranges::equal(got.updates, sent.updates, {}, fields, fields));
    RC_ASSERT(got.running == sent.running);
    RC_ASSERT(got.stats.waiting == sent.stats.waiting && got.stats.disk_hits == 7);
  }));
}

TEST(Wire, OptionsArrive) {
  ServeOptions sent{.model = {.device = "cuda:1", .precision = {DType::F16, "nf4"}, .max_context = 77, .seed = 5},
                    .max_sequences = 3,
                    .disk_cache = "a b/c"};
  sent.model.max_memory = MemoryLimits("cpu=1KiB,cuda:1=2KiB");
  const ServeOptions got = through_the_wire(sent);
  EXPECT_EQ(encode(got), encode(sent));
  EXPECT_EQ(got.model.precision.dtype, DType::F16);
  EXPECT_EQ(got.model.max_memory.of("cuda:1", true), 2048);
  EXPECT_EQ(got.model.max_context, 77);
  EXPECT_EQ(got.disk_cache, "a b/c");
}

TEST(Wire, FramesSurviveAnyCuttingAndAnUnfinishedOneIsDropped) {
  EXPECT_TRUE(rc::check([] {
    std::vector<std::string> frames = {encode<Command>(Load{}), encode<Command>(any_add()), encode<Command>(any_add())};
    if (any<bool>()) frames.insert(frames.begin() + 1, encode<Command>(Add{1, {{std::vector<int32_t>(20'000, 9)}}}));
    std::string stream;
    for (const std::string& frame : frames) stream += frame;
    stream += frames.back().substr(0, *rc::gen::inRange<size_t>(0, frames.back().size()));

    const size_t most = *rc::gen::element<size_t>(1, 3, 50, 100'000);
    std::string_view rest = stream;
    FrameReader reader([&](std::span<char> target) {
      const size_t count = rest.copy(target.data(), std::min(most, target.size()));
      rest.remove_prefix(count);
      return count;
    });
    for (const std::string& frame : frames) RC_ASSERT(encode(decode<Command>(reader.next().value())) == frame);
    RC_ASSERT(!reader.next().has_value());
  }));
}

TEST(Wire, DamageGivesAnErrorOrAnotherMessage) {
  EXPECT_TRUE(rc::check([] {
    std::string bytes = encode<Report>(any_step()).substr(sizeof(uint32_t));
    const size_t place = *rc::gen::inRange<size_t>(0, bytes.size());
    RC_ASSERT_THROWS_AS(decode<Report>(bytes.substr(0, place)), Error);
    RC_ASSERT_THROWS_AS(decode<Report>(bytes + 'x'), Error);
    bytes[place] = any<char>();
    try {
      RC_ASSERT(encode(decode<Report>(bytes)).size() == bytes.size() + sizeof(uint32_t));
    } catch (const Error&) {
      RC_SUCCEED("refused");
    }
  }));
  FrameReader endless([](std::span<char> target) { return std::ranges::fill(target, '\xff'), target.size(); });
  EXPECT_ERROR(endless.next(), Error, "claims");
}

}  // namespace
}  // namespace ferrule::workers
