#include "ranks/launcher.h"

#include <algorithm>
#include <regex>
#include <set>

#include "core/log.h"
#include "core/stopwatch.h"
#include "ranks/mpiexec.h"

namespace ferrule {
namespace {

constexpr size_t kMostRemarkBytes = 600;

GroupEnd ended_by(const Fault& fault) { return {JobFailure{.message = fault.message}, fault}; }

}  // namespace

Launcher::Launcher(Assignment assignment) : assignment_(std::move(assignment)), ranks_(assignment_.ranks.size()) {}

std::vector<RankStatus> Launcher::status() const {
  const std::scoped_lock lock(mutex_);
  std::vector<RankStatus> all;
  for (const Rank& rank : ranks_) {
    all.push_back({assignment_.ranks[all.size()].host, rank.pulse.value_or(RankPulse{})});
    if (rank.gone) all.back().pulse.state = RankState::Lost;
  }
  return all;
}

GroupEnd Launcher::run(const std::array<int, 3>& streams, const std::function<bool()>& stopped) {
  auto [ours, theirs] = os::socket_pair();
  orders_ = std::move(ours);
  Mpiexec mpiexec(assignment_.ranks.front().host, assignment_.ranks, "--supervised",
                  std::array{streams[0], streams[1], streams[2], theirs.descriptor()});
  theirs = os::Socket();
  send_order(orders_, assignment_);

  for (Stopwatch watch; !over();) {
    if (killed_) return {JobFailure{.message = "the ranks were killed"}};
    if (stopped()) send_order(orders_, StopOrder{});
    const auto line = mpiexec.next_line(0.02);
    const std::scoped_lock lock(mutex_);
    if (const auto report = line ? report_in(*line) : std::nullopt;
        report && static_cast<size_t>(report->rank) < ranks_.size()) {
      take(*report);
    } else if (line) {
      take_remark(*line);
    } else if (mpiexec.ended()) {
      return end_.value_or(ended_by({.message = "MPI's launcher ended" + remarks_}));
    }
    tick(std::min(watch.lap(), Watch::kLongestTickSeconds));
  }
  // Left to end by itself, it removes its files on all hosts.
  for (const Stopwatch watch; !end_->failure && !mpiexec.ended() && watch.seconds() < 2;) mpiexec.next_line(0.02);
  return *end_;
}

// Rank 0 may first save its work, for as long as it is alive.
bool Launcher::over() const {
  const Rank& first = ranks_.front();
  if (!end_ || first.gone) return end_.has_value();
  return !first.pulse || !first.pulse->has_unsaved_work;
}

void Launcher::conclude(GroupEnd end) {
  if (end_) return;
  end_ = std::move(end);
  if (over()) return;
  notice("{}. Rank 0 saves the run.", end_->failure->message);
  send_order(orders_, Fault{end_->failure->message});
}

void Launcher::lose(int rank, const std::string& how, bool own_doing) {
  ranks_[rank].gone = true;
  conclude(ended_by({.message = format_text("{} {}", name_of(rank), how), .own_doing = own_doing}));
}

void Launcher::take(const RankReport& report) {
  Rank& rank = ranks_[report.rank];
  rank.silent_seconds = 0;
  if (const auto* pulse = std::get_if<RankPulse>(&report.news)) {
    rank.pulse = *pulse;
  } else if (const auto* fault = std::get_if<Fault>(&report.news)) {
    conclude(ended_by(*fault));
  } else if (const auto* failure = std::get_if<JobFailure>(&report.news)) {
    rank.gone = true;
    // After a fault, rank 0 adds what it has saved.
    if (end_ && report.rank == 0) end_->failure->message = failure->message;
    conclude({*failure});
  } else if (const auto exit = std::get<os::Exit>(report.news); exit.status != 0 || exit.signal != 0) {
    lose(report.rank, exit.described() + (exit.signal == 0 ? remarks_ : ""), exit.signal == 0 || exit.crashed());
  } else if (report.rank == 0) {
    rank.gone = true;
    end_ = GroupEnd{};
  }
}

// Only the launcher sees the end of a keeper.
void Launcher::take_remark(const std::string& line) {
  static const std::regex kBadEnd(R"(PID (\d{1,9}) RUNNING AT (\S+))");
  if (std::smatch match; std::regex_search(line, match, kBadEnd)) {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const auto& pulse = ranks_[rank].pulse;
      if (pulse && pulse->keeper_pid == std::stoi(match[1])) lose(rank, "was killed", false);
    }
  }
  if (remarks_.size() < kMostRemarkBytes && !line.empty()) remarks_ += "\n  " + line.substr(0, kMostRemarkBytes);
}

// Two hosts or more are unlikely to fail at once.
bool Launcher::is_alone() const {
  std::set<std::string> silent_hosts;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    const std::string& host = assignment_.ranks[rank].host;
    const bool silent = ranks_[rank].silent_seconds > kSilenceSeconds / 2;
    if (silent == (host == assignment_.ranks.front().host)) return false;
    if (silent) silent_hosts.insert(host);
  }
  return silent_hosts.size() > 1;
}

void Launcher::tick(double seconds) {
  for (Rank& rank : ranks_) rank.silent_seconds += seconds;
  for (int index = 0; index < std::ssize(ranks_); ++index) {
    const Rank& rank = ranks_[index];
    if (rank.gone || rank.silent_seconds < (rank.pulse ? kSilenceSeconds : Mpiexec::kStartSeconds)) continue;
    if (index > 0 && is_alone())
      return conclude(ended_by({.message = name_of(0) + " has been cut off from all other hosts"}));
    lose(index,
         rank.pulse ? format_text("has been silent for {:g} s: it is suspended, down or cut off", kSilenceSeconds)
                    : format_text("did not start within {:g} s{}", Mpiexec::kStartSeconds, remarks_),
         false);
  }
}

}  // namespace ferrule
