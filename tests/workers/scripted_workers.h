#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <set>

#include "workers/supervisor.h"

namespace ferrule::workers {

constexpr size_t kGiB = size_t{1} << 30;

// A worker's process as the supervisor sees it. The token at place N of any sequence is N.
struct ScriptedWorker final : WorkerLink {
  int pid() const override { return 1; }
  void send(const Command& command) override { inbox.push_back(command); }
  void kill() override { killed = true; }

  std::string model;
  std::deque<Command> inbox;
  std::map<uint64_t, GenerationRequest> requests;
  SchedulerStats stats;
  bool loaded = false;
  bool killed = false;
  bool suspended = false;
};

// What a ticket's thread has seen.
struct Client {
  // Takes what has arrived.
  const Client& look() {
    try {
      accepted = mailbox->await_acceptance({});
      for (auto updates = mailbox->next({}); !updates.empty(); updates = mailbox->next({})) {
        for (const Update& update : updates) {
          if (update.token) tokens.push_back(update.token->id);
          ending = update.ending;
        }
      }
    } catch (const ServeError& failure) {
      error = failure;
    }
    return *this;
  }

  std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>(1);
  uint64_t id = 0;
  bool accepted = false;
  std::vector<int32_t> tokens;
  std::optional<Ending> ending;
  std::optional<ServeError> error;
};

// A supervisor and its workers in steps of simulated time, on a machine that the tests describe.
class ScriptedWorkers {
 public:
  static constexpr double kStepSeconds = 0.1;
  static constexpr double kStallSeconds = 3;
  static constexpr int32_t kPoison = -1;  // as a prompt's first token, kills the worker that runs it
  static constexpr size_t kPlaces = 4;
  static constexpr int64_t kTokensPerGiB = 100;

  // Each model has 4 GiB of weights, and wants 2 GiB of cache. That named "huge" needs 100.
  static ModelSpec model(const std::string& id) { return {.id = id, .folder = id, .context = 2 * kTokensPerGiB}; }

  Client ask(const ModelSpec& spec, int64_t tokens, std::vector<int32_t> prompt = {0}, std::string grammar = "") {
    Client client;
    const Order order{{.prompt = std::move(prompt), .max_tokens = tokens}, std::move(grammar)};
    client.id = supervisor.submit(spec, spec.adapter_rank, client.mailbox, {order});
    return client;
  }

  void run(double seconds) {
    for (long steps = std::lround(seconds / kStepSeconds); steps > 0; --steps) {
      for (const auto& worker : std::vector(workers)) step(*worker);
      supervisor.tick(kStepSeconds);
      ASSERT_LE(supervisor.planned_bytes()["cpu"], budget);
    }
  }

  void expect_whole_answer(Client& client, int32_t tokens) {
    std::vector<int32_t> expected;
    for (int32_t place = 1; place <= tokens; ++place) expected.push_back(place);
    EXPECT_EQ(client.look().tokens, expected);
    EXPECT_EQ(client.ending, Ending::MaxTokens) << (client.error ? client.error->what() : "");
  }

  std::set<std::string> loaded() const {
    std::set<std::string> ids;
    for (const auto& worker : workers) {
      if (worker->loaded) ids.insert(worker->model);
    }
    return ids;
  }

  std::map<std::string, std::string> files_on_disk;
  size_t budget = 13 * kGiB;
  std::function<bool(ScriptedWorker&)> on_load = [](ScriptedWorker&) { return true; };
  std::vector<std::shared_ptr<ScriptedWorker>> workers;
  std::vector<workers::Setup> setups;
  Supervisor supervisor{{.stall_seconds = kStallSeconds,
                         .launch =
                             [this](const std::string& id) {
                               workers.emplace_back(std::make_shared<ScriptedWorker>())->model = id;
                               return workers.back();
                             },
                         .server_bytes = [] { return size_t{0}; }}};

 private:
  Planned plan(const workers::Setup& setup) const {
    const size_t room = budget - std::min(budget, setup.taken.at("cpu"));
    const size_t gibs = setup.model == "huge" ? 100 : std::clamp<size_t>(room / kGiB, 5, 6);
    Planned planned{.device = "cpu",
                    .pool = "cpu",
                    .peaks = {{"cpu", gibs * kGiB}},
                    .budgets = {{"cpu", budget}},
                    .context = static_cast<int64_t>(gibs - 4) * kTokensPerGiB,
                    .max_sequences = kPlaces,
                    .cramped = gibs < 6};
    if (gibs * kGiB > room) planned.misfit = {"too large", true, gibs * kGiB, room};
    return planned;
  }

  void obey(ScriptedWorker& worker, const Command& command) {
    if (const auto* setup = std::get_if<workers::Setup>(&command)) {
      setups.push_back(*setup);
      const Failure changed{.message = "the weights have changed", .files_changed = true};
      supervisor.receive(worker.model, setup->files.stamps == files_on_disk ? Report(plan(*setup)) : Report(changed));
    } else if (std::holds_alternative<Load>(command)) {
      worker.loaded = on_load(worker);
      if (worker.loaded) supervisor.receive(worker.model, Loaded{});
    } else if (const auto* add = std::get_if<Add>(&command)) {
      const GrammarSource& grammar = add->order.grammar;
      if (!grammar.empty()) supervisor.receive(worker.model, Compiling{add->id});
      if (grammar == "fine") supervisor.receive(worker.model, Compiled{add->id});
      if (grammar == "wrong") supervisor.receive(worker.model, Compiled{add->id, "a wrong grammar"});
      if (grammar == "fatal") worker.killed = true;
      if (grammar.empty() || grammar == "fine") worker.requests[add->id] = add->order.request;
    } else if (const auto* cancel = std::get_if<Cancel>(&command)) {
      worker.requests.erase(cancel->id);
    } else {
      worker.killed = true;
    }
  }

  void generate(ScriptedWorker& worker) {
    Stepped stepped;
    // The first request of each group, then the second, and so on.
    std::map<uint64_t, int> taken;
    std::multimap<int, uint64_t> line;
    for (const auto& [id, request] : worker.requests) line.emplace(taken[request.group]++, id);
    for (const auto& [turn, id] : line) {
      if (stepped.updates.size() == kPlaces) break;
      GenerationRequest& request = worker.requests.at(id);
      if (request.prompt.front() == kPoison) return worker.kill();
      const auto place = static_cast<int32_t>(request.prompt.size() + request.generated.size());
      request.generated.push_back(place);
      stepped.updates.push_back({.request = id, .token = ScoredToken{place}});
      if (std::ssize(request.generated) == request.max_tokens) stepped.updates.back().ending = Ending::MaxTokens;
    }
    for (const Update& update : stepped.updates) {
      update.ending ? void(worker.requests.erase(update.request)) : stepped.running.push_back(update.request);
    }
    worker.stats.generated_tokens += std::ssize(stepped.updates);
    stepped.stats = worker.stats;
    supervisor.receive(worker.model, std::move(stepped));
  }

  void step(ScriptedWorker& worker) {
    for (; !worker.killed && !worker.suspended && !worker.inbox.empty(); worker.inbox.pop_front()) {
      obey(worker, worker.inbox.front());
    }
    if (!worker.killed && !worker.suspended) {
      worker.loaded && !worker.requests.empty() ? generate(worker) : supervisor.receive(worker.model, Pulse{});
    }
    if (!worker.killed) return;
    std::erase_if(workers, [&](const auto& known) { return known.get() == &worker; });
    supervisor.worker_ended(worker.model, "was killed");
  }
};

}  // namespace ferrule::workers
