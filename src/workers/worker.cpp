#include "workers/worker.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "core/progress.h"
#include "ranks/group.h"
#include "workers/wire.h"
#include "workers/worker_job.h"

namespace ferrule::workers {
namespace {

constexpr auto kPulsePeriod = std::chrono::milliseconds(200);
// Planning, and a GPU's driver and libraries as they start, show no progress. Each may take two minutes.
constexpr int kQuietLoadPulses = 600;

std::string adapter_error(const FilesChanged& error) {
  return format_text("the adapter cannot be loaded, since {}; unload the model, and try again", error.what());
}

class Worker {
 public:
  Worker(const os::Socket& server, std::function<void(int)> end_process, std::optional<FirstRank> rank)
      : server_(server),
        end_process_(std::move(end_process)),
        rank_(std::move(rank)),
        frames_([&server](std::span<char> target) { return server.read_some(target); }) {}

  void run() {
    guarded(&Worker::serve);
    end_process_(0);
  }

 private:
  void guarded(void (Worker::*task)()) noexcept {
    try {
      (this->*task)();
    } catch (const Interrupted&) {
      end_process_(130);
    } catch (const RankLost&) {
      end_process_(1);  // the launcher tells the server
    } catch (const FilesChanged& error) {
      report(Failure{.message = error.what(), .files_changed = true});
      end_process_(1);
    } catch (const std::exception& error) {
      report(describe_failure(JobFailure::of(error)));
      end_process_(1);
    }
  }

  void in_background(void (Worker::*task)()) { std::thread(&Worker::guarded, this, task).detach(); }

  void report(const Report& message) {
    const std::string frame = encode(message);
    const std::scoped_lock lock(writing_);
    if (!server_.write(frame)) end_process_(1);
  }

  template <class Message>
  Message read() {
    const auto frame = frames_.next();
    if (!frame) end_process_(1);
    return decode<Message>(frame.value());
  }

  void post(Command command) {
    const std::scoped_lock lock(mutex_);
    if (const auto* cancel = std::get_if<Cancel>(&command)) uncompiled_.erase(cancel->id);
    if (auto* add = std::get_if<Add>(&command); add != nullptr && !add->order.grammar.empty()) {
      uncompiled_.emplace(add->id, std::move(add->order));
      grammars_changed_.notify_one();
    } else {
      inbox_.push_back(std::move(command));
      inbox_changed_.notify_one();
    }
  }

  std::deque<Command> collect(bool wait) {
    std::unique_lock lock(mutex_);
    idle_ = wait;
    inbox_changed_.wait(lock, [&] { return !wait || !inbox_.empty(); });
    idle_ = false;
    return std::exchange(inbox_, {});
  }

  void listen() {
    for (;;) post(read<Command>());
  }

  void beat() {
    uint64_t seen = progress_count();
    for (int quiet = 0;;) {
      std::this_thread::sleep_for(kPulsePeriod);
      if (os::stop_requested()) post(Finish{});
      // So that an idle worker has left before the next request comes.
      if (loaded_) job_->check_offloaded_weights();
      const uint64_t before = std::exchange(seen, progress_count());
      quiet = seen != before || idle_ ? 0 : std::min(quiet + 1, kQuietLoadPulses);
      if (quiet == 0 || (!loaded_ && quiet < kQuietLoadPulses)) report(Pulse{});
    }
  }

  void compile_grammars() {
    // The choices of one request share a grammar, so that a later request waits for one compilation at most.
    Order last;
    for (;;) {
      std::unique_lock lock(mutex_);
      grammars_changed_.wait(lock, [&] { return !uncompiled_.empty(); });
      const uint64_t id = uncompiled_.begin()->first;
      const Order& order = uncompiled_.begin()->second;
      if (order.request.group != last.request.group || order.grammar != last.grammar) {
        last.request.stop_ids = order.request.stop_ids;
        last.request.group = order.request.group;
        last.request.grammar = nullptr;
        last.grammar = order.grammar;
        last.adapter = order.adapter;
        last.base_text = order.base_text;
      }
      lock.unlock();

      report(Compiling{id});
      Compiled outcome{.id = id};
      try {
        if (!last.request.grammar) last.request.grammar = job_->compilers().compiler_for(last).compile(last.grammar);
      } catch (const InputError& error) {
        outcome.error = error.what();
      } catch (const FilesChanged& error) {
        outcome.error = adapter_error(error);
      }
      report(outcome);

      lock.lock();
      auto entry = uncompiled_.extract(id);
      if (!entry.empty() && !outcome.error) {
        entry.mapped().request.grammar = last.request.grammar;
        inbox_.emplace_back(Add{id, std::move(entry.mapped())});
        inbox_changed_.notify_one();
      }
      if (uncompiled_.empty()) last = {};
    }
  }

  void serve() {
    auto options = read<ServeOptions>();
    if (rank_) options.model = rank_->model;
    const auto setup = std::get<Setup>(read<Command>());
    in_background(&Worker::listen);
    in_background(&Worker::beat);
    job_.emplace(std::move(options), setup);
    report(job_->describe());

    std::deque<Command> commands = collect(true);
    if (!std::holds_alternative<Load>(commands.front())) return;
    in_background(&Worker::compile_grammars);
    Scheduler& scheduler = job_->load();
    report(Stepped{.stats = scheduler.stats()});
    if (rank_) rank_->model.pipeline->set_stall_seconds(rank_->stall_seconds);
    loaded_ = true;
    report(Loaded{});
    for (;; commands = collect(!scheduler.busy())) {
      step(scheduler, std::move(commands));
      if (finishing_ && !scheduler.busy()) return;
    }
  }

  // No token leaves the worker that may come from two versions of the weights.
  std::vector<Update> checked_step(Scheduler& scheduler) {
    try {
      std::vector<Update> updates = scheduler.step();
      job_->check_offloaded_weights();
      return updates;
    } catch (const InputError&) {
      job_->check_offloaded_weights();  // a file that is being written is cut short
      throw;
    }
  }

  void step(Scheduler& scheduler, std::deque<Command> commands) {
    Stepped stepped;
    for (Command& command : commands) {
      if (auto* add = std::get_if<Add>(&command); add != nullptr && !finishing_) {
        try {
          job_->add(add->id, std::move(add->order));
          open_.insert(add->id);
        } catch (const InputError& error) {
          stepped.updates.push_back({.request = add->id, .ending = Ending::Refused, .error = error.what()});
        } catch (const FilesChanged& error) {
          stepped.updates.push_back({.request = add->id, .ending = Ending::Failed, .error = adapter_error(error)});
        }
      } else if (const auto* cancel = std::get_if<Cancel>(&command)) {
        scheduler.cancel(cancel->id);
        open_.erase(cancel->id);
      } else if (std::holds_alternative<Finish>(command)) {
        for (const uint64_t id : std::exchange(open_, {})) scheduler.cancel(id);
        finishing_ = true;
      }
    }
    if (scheduler.busy()) {
      for (Update& update : checked_step(scheduler)) {
        if (update.ending) open_.erase(update.request);
        stepped.updates.push_back(std::move(update));
      }
    }
    stepped.running = scheduler.running();
    stepped.stats = scheduler.stats();
    // Steps that only wait for the disk come by the hundred, and are not worth a report.
    const int64_t prefilled = std::exchange(prefilled_, stepped.stats.prefilled_tokens);
    if (!stepped.updates.empty() || !commands.empty() || prefilled != prefilled_ || !scheduler.busy()) {
      report(std::move(stepped));
    }
  }

  const os::Socket& server_;
  std::function<void(int)> end_process_;
  std::optional<FirstRank> rank_;
  FrameReader frames_;
  std::mutex writing_;
  std::optional<WorkerJob> job_;
  std::atomic<bool> loaded_ = false;
  std::atomic<bool> idle_ = false;

  std::mutex mutex_;
  std::deque<Command> inbox_;
  std::condition_variable inbox_changed_;
  std::map<uint64_t, Order> uncompiled_;
  std::condition_variable grammars_changed_;

  // Of the scheduler's thread.
  std::set<uint64_t> open_;
  int64_t prefilled_ = 0;
  bool finishing_ = false;
};

}  // namespace

void run_worker(const os::Socket& server, std::function<void(int status)> end_process, std::optional<FirstRank> rank) {
  Worker(server, std::move(end_process), std::move(rank)).run();
}

}  // namespace ferrule::workers
