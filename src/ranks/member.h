#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>

#include "core/rank_process.h"
#include "ranks/group.h"
#include "ranks/reports.h"

namespace ferrule {

// What mpiexec or srun has told this process.
struct LaunchedAs {
  int rank = 0;
  int size = 1;

  static std::optional<LaunchedAs> from_environment();
};

// The life of a process as a rank. MPI cannot be made to give up a call, so each of its ways ends in `end`.
//
// The process that the launcher started stays behind as the rank's keeper. It tells how the rank ended, which the
// launcher does not, and keeps the launcher from killing the other ranks before they have saved their work.
class Member {
 public:
  struct Endings {
    std::function<void(const JobFailure& failure)> show;  // unless a Launcher does
    void (*end)(int status);                              // of the process, at once
    void (*exit)(int status);  // through its exit handlers, in one of which MPICH takes leave of the launcher
  };

  // `supervised` says that a Launcher started it. It returns in the rank alone, and must live as long as that does.
  Member(LaunchedAs launched, bool supervised, Endings endings);

  // Waits for the other ranks, and checks that they can work together.
  void join();
  Group& group() { return *group_; }
  bool supervised() const { return supervised_; }
  // These are empty unless it is supervised, and the token is only in rank 0.
  const std::string& hub_token() const { return hub_token_; }
  const std::vector<std::string>& arguments() const { return assignment_.arguments; }
  RankSpec spec() const { return supervised_ ? assignment_.ranks.at(launched_.rank) : RankSpec{}; }

  // Any thread may call it. It does not return.
  void finish(std::optional<JobFailure> failure);

 private:
  std::string name() const;
  void keep(os::Exit exit) const;
  void report(decltype(RankReport::news) news) const;
  void take_fault(const Fault& fault);
  void follow_orders();
  void pulse();

  const LaunchedAs launched_;
  const bool supervised_;
  const Endings endings_;
  const int keeper_pid_;
  const os::ErrorStream reports_;
  os::Socket orders_;
  Assignment assignment_;
  std::string hub_token_;
  std::optional<Group> group_;
  std::atomic<bool> joined_ = false;
  std::mutex mutex_;
  std::optional<Fault> fault_;
  std::mutex finishing_;
};

}  // namespace ferrule
