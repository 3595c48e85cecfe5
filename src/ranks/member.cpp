#include "ranks/member.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "core/log.h"
#include "core/os.h"
#include "core/progress.h"
#include "ranks/host_check.h"
#include "ranks/network.h"

namespace ferrule {
namespace {

constexpr double kPulseSeconds = 0.25;
constexpr double kJoinSeconds = 30;
constexpr double kLeaveSeconds = 3;
// How long a rank that saves its work may show no progress, and others wait for it.
constexpr double kSavingSeconds = 60;
// No call to MPI starts after a fault, so one that lasts this much longer will keep the rank from saving.
constexpr double kStuckSeconds = 2;
constexpr double kLongestKeeping = 600;
// The exit status of a rank that has lost rank 0 or never found it, for its keeper alone.
constexpr int kLostFirst = 75;

void pause(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

}  // namespace

std::optional<LaunchedAs> LaunchedAs::from_environment() {
  for (const auto& [rank_name, size_name] : {std::pair{"PMI_RANK", "PMI_SIZE"},
                                             {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                             {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}) {
    const auto rank = os::environment(rank_name);
    const auto size = os::environment(size_name);
    if (rank && size) return LaunchedAs{std::atoi(rank->c_str()), std::atoi(size->c_str())};  // NOLINT(bugprone-*)
  }
  return std::nullopt;
}

Member::Member(LaunchedAs launched, bool supervised, Endings endings)
    : launched_(launched), supervised_(supervised), endings_(std::move(endings)), keeper_pid_(os::process_id()) {
  if (supervised_) os::die_with_parent();
  if (const auto exit = os::go_on_as_child()) keep(*exit);
  if (supervised_ && launched_.rank == 0) {
    os::adopt_passed_streams();
    orders_ = os::Socket(kOrdersDescriptor);
  }
  if (supervised_) choose_interfaces();
  if (launched_.rank > 0) set_log_sink([](const std::string&) {});
  std::thread(&Member::pulse, this).detach();
}

std::string Member::name() const {
  return joined_ ? group_->name_of(launched_.rank) : rank_name(launched_.rank, os::host_name());
}

void Member::report(decltype(RankReport::news) news) const {
  if (supervised_) reports_.write(report_line({launched_.rank, std::move(news)}));
}

void Member::keep(os::Exit exit) const {
  // MPICH crashes in a rank that sends to a dead one. The first death is to be told first.
  if (exit.crashed()) pause(0.3);
  if (!supervised_) {
    if (exit.signal != 0) endings_.show({.message = format_text("{} {}", name(), exit.described())});
    endings_.end(exit.signal != 0 || exit.status == kLostFirst ? JobFailure::kOther : exit.status);
  }
  report(exit);
  if (exit.signal == 0 && exit.status == 0) endings_.end(0);
  // The Launcher ends it sooner, unless that is gone or out of reach.
  pause(launched_.rank == 0 || exit.status == kLostFirst ? 1 : kLongestKeeping);
  os::kill_parent();
  endings_.end(JobFailure::kOther);
}

void Member::join() {
  if (supervised_ && launched_.rank == 0) assignment_ = std::get<Assignment>(read_order(orders_).value());
  hub_token_ = std::exchange(assignment_.hub_token, {});
  std::unique_ptr<Comm> comm = open_comm();
  if (comm->size() != launched_.size) {
    throw InputError(
        "the launcher started {} ranks, but {} sees {}; use that library's own mpiexec, or srun --mpi=pmi2",
        launched_.size, comm_library(), comm->size());
  }
  if (comm->size() > kMaxRanks) throw InputError("there are more than {} ranks, which is the limit", kMaxRanks);
  Group& group = group_.emplace(std::move(comm), [this](const Fault& fault) { take_fault(fault); });
  if (supervised_ && group.leads()) group.send_to_all(assignment_);
  if (supervised_ && !group.leads()) assignment_ = group.receive<Assignment>(0);
  std::vector<std::string> hosts;
  for (const RankSpec& rank : assignment_.ranks) hosts.push_back(rank.host);
  if (supervised_) group.set_hosts(hosts);

  const std::vector<std::string> descriptions = group.exchange(describe_host());
  // All have attached by now. MPICH itself would leave it behind whenever a rank is killed.
  os::unname_shared_memory("mpich_shm_");
  if (!supervised_) {
    for (const std::string& description : descriptions) hosts.push_back(host_in(description));
    group.set_hosts(hosts);
  }
  joined_ = true;
  for (int rank = 1; rank < group.size() && group.leads(); ++rank) {
    if (const auto mismatch = mismatch_between(descriptions.front(), descriptions[rank]))
      throw InputError("{} {}", group.name_of(rank), *mismatch);
  }
  if (supervised_ && group.leads()) std::thread(&Member::follow_orders, this).detach();
}

void Member::follow_orders() {
  while (const auto order = read_order(orders_)) {
    if (const auto* fault = std::get_if<Fault>(&*order)) {
      group_->fail(*fault);
    } else {
      os::request_stop();
    }
  }
  group_->fail({"the process that started the ranks is gone"});
}

void Member::take_fault(const Fault& fault) {
  report(fault);
  if (!supervised_ && joined_ && group_->has_unsaved_work) notice("{}. Rank 0 saves the run.", fault.message);
  const std::scoped_lock lock(mutex_);
  fault_ = fault;
}

// Also ends a rank whose own thread is too busy to notice a fault, or never comes back from MPI.
void Member::pulse() {
  double joining = 0;
  double since_fault = 0;
  for (uint64_t progress = 0;; pause(kPulseSeconds)) {
    const bool saves = joined_ && group_->has_unsaved_work;
    const RankState state = !joined_            ? RankState::Starting
                            : group_->waiting() ? RankState::Waiting
                                                : RankState::Working;
    report(RankPulse{os::process_id(), keeper_pid_, state, saves, os::resident_memory()});
    joining += kPulseSeconds;
    if (!joined_ && joining > kJoinSeconds) {
      finish(JobFailure{.message = format_text("the ranks did not find each other within {:g} s; check the firewalls "
                                               "between the hosts, and UCX_NET_DEVICES",
                                               kJoinSeconds)});
    }
    std::unique_lock lock(mutex_);
    if (!fault_) continue;
    const JobFailure failure{.message = fault_->message};
    lock.unlock();
    if (std::exchange(progress, progress_count()) != progress_count() && saves) since_fault = 0;
    since_fault += kPulseSeconds;
    if (since_fault > (!saves ? 0.5 : group_->inside_mpi() ? kStuckSeconds : kSavingSeconds)) finish(failure);
  }
}

void Member::finish(std::optional<JobFailure> failure) {
  const std::scoped_lock only_once(finishing_);
  std::unique_lock lock(mutex_);
  const std::optional<Fault> fault = fault_;
  lock.unlock();
  const bool lost_first = (fault && fault->lost_first) || (supervised_ && !joined_);
  const int status = lost_first ? kLostFirst : failure ? failure->status : 0;
  // mpiexec takes a rank that ends without a word for a failure, and kills the others.
  const bool may_leave = joined_ && !fault && (!failure || !supervised_);
  const auto leave_with_all = [&] {
    std::thread([this, status] {
      pause(2 * kLeaveSeconds);
      endings_.end(status);
    }).detach();
    if (group_->leave(kLeaveSeconds)) endings_.exit(status);
  };
  // Rank 0 goes first, since it often has the same error, and may have work to save.
  const bool yields = failure && launched_.rank > 0;
  if (yields && !fault) failure->message = format_text("{}: {}", name(), failure->message);
  if (yields && may_leave) {
    leave_with_all();
  } else if (yields && (!supervised_ || !fault)) {
    pause(fault && !fault->lost_first ? kSavingSeconds : 0.5);
  }
  if (failure) supervised_ ? report(*failure) : endings_.show(*failure);
  std::fflush(nullptr);
  if (may_leave && !yields) leave_with_all();
  endings_.end(status);
}

}  // namespace ferrule
