#include <gmock/gmock.h>
#include <rapidcheck.h>

#include "core/log.h"
#include "support/expect_error.h"
#include "workers/scripted_workers.h"

namespace ferrule::workers {
namespace {

using Kind = ServeError::Kind;
using Names = std::set<std::string>;
using ::testing::HasSubstr;

class Supervision : public ScriptedWorkers, public ::testing::Test {
 protected:
  ~Supervision() override { set_log_sink(old_sink); }

  std::string log;
  LogSink old_sink = set_log_sink([this](const std::string& line) { log += line + '\n'; });
  const ModelSpec a = model("a");
  const ModelSpec b = model("b");
  const ModelSpec c = model("c");
};

TEST_F(Supervision, AnswersGoOnAfterADeathAndTotalsNeverGoBack) {
  Client client = ask(a, 30);
  run(1);
  const int64_t before = supervisor.totals().work.generated_tokens;
  ASSERT_GT(before, 0);
  workers[0]->kill();
  run(0.1);
  EXPECT_EQ(supervisor.totals().work.generated_tokens, before);
  run(4);
  expect_whole_answer(client, 30);
  EXPECT_EQ(supervisor.totals().work.generated_tokens, 30);
  EXPECT_EQ(supervisor.totals().worker_restarts, 1);
}

TEST_F(Supervision, ASuspendedWorkerIsKilledOnlyWhenItHasWork) {
  ask(a, 1);
  run(1);
  workers[0]->suspended = true;
  run(10 * kStallSeconds);
  EXPECT_EQ(setups.size(), 1);
  Client client = ask(a, 5);
  run(kStallSeconds + 2);
  expect_whole_answer(client, 5);
  EXPECT_THAT(log, HasSubstr("no progress for 3 s"));
}

TEST_F(Supervision, ALongLoadAndTheServersOwnSleepAreNoStall) {
  on_load = [](ScriptedWorker&) { return false; };
  ask(a, 1);
  run(10 * kStallSeconds);
  supervisor.tick(3600);
  run(1);
  EXPECT_EQ(setups.size(), 1);
  EXPECT_EQ(supervisor.totals().worker_restarts, 0);
}

TEST_F(Supervision, OnlyTheRequestThatKillsTheWorkerAloneFails) {
  std::vector<Client> innocent = {ask(a, 20), ask(a, 20)};
  run(0.5);
  Client poison = ask(a, 20, {kPoison});
  for (int count = 0; count < 5; ++count) innocent.push_back(ask(a, 20));
  run(20);
  for (Client& client : innocent) expect_whole_answer(client, 20);
  ASSERT_TRUE(poison.look().error);
  EXPECT_EQ(poison.error->kind, Kind::Failed);
  EXPECT_EQ(supervisor.totals().worker_restarts, 3);
}

TEST_F(Supervision, ARequestThatPassesAnothersBulkIsBlamedForItsDeaths) {
  const auto bulk = std::make_shared<Mailbox>(100);
  supervisor.submit(a, 0, bulk, std::vector(100, Order{{.prompt = {0}, .max_tokens = 20}}));
  run(0.5);
  Client poison = ask(a, 20, {kPoison});
  run(80);
  EXPECT_THAT(poison.look().error.value().what(), HasSubstr("died 3 times"));
  EXPECT_EQ(std::tuple(supervisor.totals().worker_restarts, supervisor.totals().finished), std::tuple(3, 100));
}

TEST_F(Supervision, ARequestRunsOnItsOwnVersionOrFailsByName) {
  const auto new_version = [&](const char* stamp) {
    ModelSpec spec = a;
    spec.files.stamps = files_on_disk = {{"model.safetensors", stamp}};
    return spec;
  };
  Client first = ask(new_version("1"), 20);
  run(1);
  Client second = ask(new_version("2"), 50);
  run(3);
  expect_whole_answer(first, 20);
  Client third = ask(new_version("3"), 5);
  workers[0]->kill();
  run(3);
  EXPECT_THAT(second.look().error.value().what(), HasSubstr("the weights have changed"));
  EXPECT_FALSE(second.tokens.empty());
  expect_whole_answer(third, 5);
  EXPECT_EQ(setups.back().files.stamps, files_on_disk);
}

TEST_F(Supervision, ThePlanIsKnownBeforeTheWeightsAreLoaded) {
  on_load = [](ScriptedWorker&) { return false; };
  Client planned;
  Client whole;
  supervisor.load(a, whole.mailbox, ModelSlot::Phase::Loaded);
  supervisor.load(a, planned.mailbox, ModelSlot::Phase::Loading);
  EXPECT_FALSE(planned.look().accepted);
  run(1);
  EXPECT_TRUE(planned.look().accepted);
  EXPECT_FALSE(whole.look().accepted);
}

TEST_F(Supervision, LongAnswersAreClearedAfterAShortTrial) {
  std::vector<Client> suspects = {ask(a, 190), ask(a, 190)};
  for (int death = 0; death < 2; ++death) {
    run(1);
    workers[0]->kill();
  }
  Client later = ask(a, 3);
  run(2 * RequestBook::kTrialSeconds + 2);
  expect_whole_answer(later, 3);
  EXPECT_FALSE(suspects[0].look().ending);
  run(20);
  for (Client& client : suspects) expect_whole_answer(client, 190);
}

TEST_F(Supervision, ABadGrammarFailsItsOwnRequestAlone) {
  Client plain = ask(a, 100);
  Client fine = ask(a, 5, {0}, "fine");
  Client wrong = ask(a, 5, {0}, "wrong");
  run(1);
  Client fatal = ask(a, 5, {0}, "fatal");
  run(20);
  Client endless = ask(a, 5, {0}, "endless");
  run(ModelSlot::kCompileSeconds - 1);
  Client beside = ask(a, 30);
  run(5);
  expect_whole_answer(plain, 100);
  expect_whole_answer(fine, 5);
  expect_whole_answer(beside, 30);
  EXPECT_STREQ(wrong.look().error.value().what(), "a wrong grammar");
  EXPECT_FALSE(wrong.accepted);
  EXPECT_EQ(fatal.look().error.value().kind, Kind::Failed);
  EXPECT_THAT(endless.look().error.value().what(), HasSubstr("did not compile within 30 s"));
}

TEST_F(Supervision, PausesGrowAndALoadThatKeepsDyingIsGivenUp) {
  on_load = [](ScriptedWorker& worker) { return worker.kill(), false; };
  Client client = ask(a, 5);
  run(60);
  EXPECT_EQ(setups.size(), ModelSlot::kLoadAttempts);
  EXPECT_THAT(log, ::testing::AllOf(HasSubstr("in 0.1 s"), HasSubstr("in 0.2 s")));
  EXPECT_THAT(client.look().error.value().what(), HasSubstr("died 3 times in a row"));
}

TEST_F(Supervision, AFailedLoadGivesItsReasonAndIsTriedAgainOnlyWhenAsked) {
  on_load = [&](ScriptedWorker&) { return supervisor.receive("a", Failure{"a weight is NaN"}), false; };
  Client first = ask(a, 5);
  run(60);
  EXPECT_EQ(setups.size(), 1);
  EXPECT_THAT(first.look().error.value().what(), HasSubstr("a weight is NaN"));
  on_load = [](ScriptedWorker&) { return true; };
  Client second = ask(a, 5);
  run(2);
  expect_whole_answer(second, 5);
  EXPECT_FALSE(supervisor.slots().at("a").last_error());
}

TEST_F(Supervision, AnOverflowNamesTheContextThatFits) {
  budget = 6 * kGiB;
  Client fitting = ask(a, 50, std::vector<int32_t>(99));
  Client overflowing = ask(a, 1, std::vector<int32_t>(100));
  run(1);
  EXPECT_EQ(fitting.look().ending, Ending::ContextFull);
  const ServeError& error = overflowing.look().error.value();
  EXPECT_EQ(std::tuple(error.kind, error.prompt_tokens, error.context), std::tuple(Kind::ContextOverflow, 100, 100));
}

TEST_F(Supervision, AContextThatShrinksInARestartEndsLongerAnswersAndSaysSo) {
  Client longer = ask(a, 90, std::vector<int32_t>(100));
  Client shorter = ask(a, 40);
  run(1);
  workers[0]->kill();
  budget = 6 * kGiB;
  run(6);
  EXPECT_EQ(longer.look().ending, Ending::ContextFull);
  expect_whole_answer(shorter, 40);
  EXPECT_THAT(log, HasSubstr("a context of 100 tokens, not 200"));
}

TEST_F(Supervision, TheLongestUnusedModelMakesRoomUnlessItIsPinned) {
  for (const ModelSpec& spec : {a, b, a, c}) {
    ask(spec, 1);
    run(2);
  }
  EXPECT_EQ(loaded(), (Names{"a", "c"}));
  ModelSpec pinned = a;
  pinned.pinned = true;
  supervisor.configure(pinned);
  ask(b, 1);
  run(2);
  EXPECT_EQ(loaded(), (Names{"a", "b"}));
  EXPECT_EQ(supervisor.totals().evictions, 2);
}

TEST_F(Supervision, WhatCanNeverFitEvictsNothing) {
  ask(a, 1);
  run(2);
  Client refused = ask(model("huge"), 1);
  run(2);
  EXPECT_EQ(refused.look().error.value().kind, Kind::DoesNotFit);
  EXPECT_EQ(loaded(), Names{"a"});
}

TEST_F(Supervision, APinnedModelIsNotEvicted) {
  ModelSpec pinned = a;
  pinned.pinned = true;
  budget = 8 * kGiB;
  ask(pinned, 1);
  Client refused = ask(b, 1);
  run(2);
  const ServeError& error = refused.look().error.value();
  EXPECT_EQ(error.kind, Kind::DoesNotFit);
  EXPECT_EQ(error.needed_bytes, 5 * kGiB);
  EXPECT_EQ(error.available_bytes, 2 * kGiB - Supervisor::kServerSlack);
  EXPECT_EQ(loaded(), Names{"a"});
}

TEST_F(Supervision, ACrampedModelDoesNotWaitForABusyOneAndSpreadsOutLater) {
  budget = 12 * kGiB;
  Client busy = ask(a, 50);
  Client cramped = ask(b, 5);
  run(2);
  expect_whole_answer(cramped, 5);
  EXPECT_EQ(supervisor.slots().at("b").context(), 100);
  run(5);
  expect_whole_answer(busy, 50);
  Client longer = ask(b, 1, std::vector<int32_t>(150));
  run(2);
  EXPECT_EQ(longer.look().ending, Ending::MaxTokens);
  EXPECT_EQ(loaded(), Names{"b"});
}

TEST_F(Supervision, AModelThatIsNeverIdleDoesNotStarveAnother) {
  budget = 8 * kGiB;
  std::vector<Client> steady = {ask(a, 20)};
  run(1);
  Client waiting = ask(b, 5);
  for (int second = 0; second < 5; ++second) {
    steady.push_back(ask(a, 20));
    run(1);
  }
  expect_whole_answer(waiting, 5);
  run(10);
  for (Client& client : steady) expect_whole_answer(client, 20);
}

TEST_F(Supervision, AWaitingModelDoesNotTakeTheMemoryOfAWorkerThatDied) {
  budget = 8 * kGiB;
  Client running = ask(a, 30);
  run(1);
  Client waiting = ask(b, 5);
  run(1);
  workers[0]->kill();
  run(5);
  expect_whole_answer(running, 30);
  expect_whole_answer(waiting, 5);
  EXPECT_EQ(setups.at(1).model, "b");
  EXPECT_EQ(setups.at(2).model, "a");
}

TEST_F(Supervision, IdleModelsExpireAndAnUnloadLetsRequestsFinish) {
  ModelSpec brief = a;
  brief.ttl_seconds = 2;
  ask(brief, 50);
  Client finishing = ask(b, 30);
  run(1);
  supervisor.unload("b");
  run(5);
  expect_whole_answer(finishing, 30);
  EXPECT_EQ(loaded(), Names{"a"});
  run(3);
  EXPECT_TRUE(workers.empty());
}

TEST_F(Supervision, AnAdapterOfAHigherRankRestartsTheWorkerUnderItsRequests) {
  Client running = ask(a, 40);
  run(1);
  for (const int64_t rank : {8, 4, 16}) {
    ModelSpec adapted = a;
    adapted.adapter_rank = rank;
    Client client = ask(adapted, 3);
    run(1.5);
    expect_whole_answer(client, 3);
  }
  expect_whole_answer(running, 40);
  EXPECT_EQ(setups.size(), 3);
  EXPECT_EQ(setups.back().adapter_rank, 16);
  EXPECT_EQ(supervisor.totals().worker_restarts, 0);
}

TEST_F(Supervision, ClosingEndsRequestsAndEvenASuspendedWorker) {
  Client client = ask(a, 100);
  run(1);
  workers[0]->suspended = true;
  supervisor.close();
  EXPECT_STREQ(client.look().error.value().what(), "the server is shutting down");
  EXPECT_ERROR(ask(a, 1), ServeError, "shutting down");
  run(ModelSlot::kLeaveSeconds + 1);
  EXPECT_TRUE(workers.empty());
}

// Requests, some of them poison, among cancellations, unloads, kills and suspensions.
void play(const std::vector<uint8_t>& events, size_t budget) {
  ScriptedWorkers machine;
  machine.budget = budget;
  auto& workers = machine.workers;
  Supervisor& supervisor = machine.supervisor;
  std::vector<std::pair<Client, size_t>> clients;
  for (const uint8_t event : events) {
    ModelSpec spec = ScriptedWorkers::model(std::string(1, static_cast<char>('a' + event % 3)));
    spec.adapter_rank = event % 5;
    const int kind = event / 16;
    const int tokens = 1 + event % 20;
    if (kind < 9) clients.emplace_back(machine.ask(spec, tokens, {kind == 0 ? ScriptedWorkers::kPoison : 0}), tokens);
    if (kind == 9) supervisor.cancel(spec.id, machine.ask(spec, tokens).id, 1);
    if (kind == 10) supervisor.unload(spec.id);
    if (kind == 11 && !workers.empty()) workers[event % workers.size()]->kill();
    if (kind == 12 && !workers.empty()) workers[event % workers.size()]->suspended = true;
    if (kind > 10) machine.run(0.1 * (event % 8));
  }
  const auto busy = [](const auto& slot) { return slot.second.busy(); };
  for (int second = 0; second < 1000 && std::ranges::any_of(supervisor.slots(), busy); ++second) machine.run(1);

  for (auto& [client, tokens] : clients) {
    if (client.look().error) {
      RC_LOG() << client.error->what() << '\n';
      RC_ASSERT(client.error->kind == Kind::Failed);
    } else {
      RC_ASSERT(client.tokens.size() == tokens);
    }
    for (int32_t place = 0; place < std::ssize(client.tokens); ++place) RC_ASSERT(client.tokens[place] == place + 1);
  }
  const Totals totals = supervisor.totals();
  RC_ASSERT(totals.requests == totals.finished + totals.failed + totals.cancelled);
}

TEST_F(Supervision, WhateverHappensEveryRequestEndsWithItsOwnTokensOrAnError) {
  EXPECT_TRUE(rc::check([] {
    const auto events = *rc::gen::container<std::vector<uint8_t>>(rc::gen::resize(100, rc::gen::arbitrary<uint8_t>()));
    play(events, *rc::gen::element<size_t>(8, 12, 13) * kGiB);
  }));
}

}  // namespace
}  // namespace ferrule::workers
