#include "workers/worker_child.h"

#include <future>
#include <tuple>

#include "core/log.h"
#include "core/log_relay.h"
#include "ranks/host_check.h"
#include "workers/worker_job.h"

namespace ferrule::workers {
namespace {

class OneProcess final : public WorkerChild {
 public:
  const os::Socket& socket() const override { return child_.socket(); }
  int pid() const override { return child_.pid(); }
  void kill() override { child_.kill(); }
  std::string wait(const std::function<void(Report)>& /*report*/) override { return child_.wait(); }

 private:
  os::Child child_{std::array{std::string("worker")}};
};

class Ranks final : public WorkerChild {
 public:
  Ranks(Assignment assignment, bool may_drop_hosts) : launcher_(std::make_unique<Launcher>(assignment)) {
    std::tie(ours_, theirs_) = os::socket_pair();
    end_ = std::async(std::launch::async, &Ranks::run, this, std::move(assignment), may_drop_hosts);
  }

  const os::Socket& socket() const override { return ours_; }
  int pid() const override { return ranks().front().pulse.pid; }

  std::vector<RankStatus> ranks() const override {
    const std::scoped_lock lock(mutex_);
    return launcher_->status();
  }

  void kill() override {
    const std::scoped_lock lock(mutex_);
    killed_ = true;
    launcher_->kill();
  }

  std::string wait(const std::function<void(Report)>& report) override {
    const GroupEnd end = end_.get();
    if (end.failure) report(end.fault ? Report(*end.fault) : describe_failure(*end.failure));
    return "ended";
  }

 private:
  GroupEnd run(Assignment assignment, bool may_drop_hosts) {
    GroupEnd end;
    try {
      for (const auto& [host, trouble] : check_hosts(assignment.ranks, [this] { return killed_.load(); })) {
        if (!may_drop_hosts || host == assignment.ranks.front().host) throw InputError("{}", trouble);
        notice("Going on with fewer ranks, since {}", trouble);
        std::erase_if(assignment.ranks, [&](const RankSpec& rank) { return rank.host == host; });
      }
      {
        const std::scoped_lock lock(mutex_);
        launcher_ = std::make_unique<Launcher>(std::move(assignment));
        if (killed_) launcher_->kill();
      }
      end = launcher_->run({theirs_.descriptor(), os::log_descriptor(), os::log_descriptor()}, [] { return false; });
    } catch (const std::exception& error) {
      end.failure = JobFailure::of(error);
    }
    theirs_.shut();
    return end;
  }

  os::Socket ours_;
  os::Socket theirs_;
  mutable std::mutex mutex_;
  std::unique_ptr<Launcher> launcher_;
  std::atomic<bool> killed_ = false;
  std::future<GroupEnd> end_;
};

}  // namespace

std::unique_ptr<WorkerChild> start_worker_process() { return std::make_unique<OneProcess>(); }

std::unique_ptr<WorkerChild> start_worker_ranks(Assignment assignment, bool may_drop_hosts) {
  return std::make_unique<Ranks>(std::move(assignment), may_drop_hosts);
}

}  // namespace ferrule::workers
