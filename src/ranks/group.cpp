#include "ranks/group.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/os.h"
#include "core/progress.h"
#include "core/stopwatch.h"
#include "ranks/hosts.h"

namespace ferrule {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr Seconds kBeatPeriod(0.2);
// While the rank computes, with something on its way and without.
constexpr Seconds kBusyPeriod(0.001);
constexpr Seconds kQuietPeriod(0.025);

// MPI can only be polled. Naps grow with the wait, so they add little to it, and an idle rank costs next to nothing.
Seconds nap_after(double waited) { return Seconds(std::clamp(waited / 400, 10e-6, kQuietPeriod.count() / 4)); }

template <class T>
class SetForNow {
 public:
  SetForNow(std::atomic<T>& state, T value) : state_(state), before_(state.exchange(value)) {}
  SetForNow(const SetForNow&) = delete;
  SetForNow& operator=(const SetForNow&) = delete;
  ~SetForNow() { state_ = before_; }

 private:
  std::atomic<T>& state_;
  T before_;
};

std::vector<std::string> plain_names(int count) {
  std::vector<std::string> names;
  for (int rank = 0; rank < count; ++rank) names.push_back(format_text("rank {}", rank));
  return names;
}

}  // namespace

Group::Group(std::unique_ptr<Comm> comm, std::function<void(const Fault&)> on_fault)
    : comm_(std::move(comm)),
      rank_(comm_->rank()),
      size_(comm_->size()),
      on_fault_(std::move(on_fault)),
      post_(*comm_,
            [this](int from, std::string_view heartbeat) {
              const std::scoped_lock lock(watch_mutex_);
              watch_.heard(from, heartbeat.empty() ? std::nullopt : std::optional(wire::unpack<Heartbeat>(heartbeat)));
            }),
      beats_sent_(size_),
      watch_(rank_, plain_names(size_)),
      mover_([this] { keep_moving(); }),
      watcher_([this] { keep_watch(); }) {}

Group::~Group() { stop_threads(); }

void Group::stop_threads() {
  if (ending_.exchange(true)) return;
  post_changed_.notify_all();
  watch_ended_.notify_all();
  mover_.join();
  watcher_.join();
}

void Group::set_hosts(std::vector<std::string> hosts) {
  hosts_ = std::move(hosts);
  const std::scoped_lock lock(watch_mutex_);
  for (int rank = 0; rank < size_; ++rank) watch_.rename(rank, rank_name(rank, hosts_.at(rank)));
}

std::string Group::name_of(int rank) const {
  const std::scoped_lock lock(watch_mutex_);
  return watch_.name_of(rank);
}

void Group::set_stall_seconds(double seconds) {
  const std::scoped_lock lock(watch_mutex_);
  watch_.stall_seconds = seconds;
}

void Group::fail(const Fault& fault) {
  {
    const std::scoped_lock lock(watch_mutex_);
    if (fault_) return;
    fault_ = fault;
  }
  on_fault_(fault);
  broken_ = true;
}

void Group::abandon() {
  const std::scoped_lock lock(post_mutex_);
  if (post_.working()) broken_ = true;
}

// Under the post's lock.
bool Group::advance() {
  if (broken_) return false;
  const SetForNow inside(inside_mpi_, true);
  try {
    for (int to = 0; to < size_; ++to) {
      if (to == rank_ || beats_sent_[to] >= beat_ || post_.heartbeat_under_way(to)) continue;
      beats_sent_[to] = leaving_ ? UINT64_MAX : beat_.load();
      post_.send_heartbeat(to, wire::pack(Heartbeat{progress_count() - echoes_, waiting(), leaving_}));
    }
    if (!post_.advance()) return false;
    const std::scoped_lock lock(watch_mutex_);
    watch_.note_movement();
    return true;
  } catch (const std::exception& error) {
    fail({format_text("{} cannot reach the others: {}", name_of(rank_), error.what())});
    return false;
  }
}

void Group::keep_moving() {
  std::unique_lock lock(post_mutex_);
  while (!ending_) {
    const bool moved = advance();
    if (moved && post_.busy() && !waiting()) continue;
    post_changed_.wait_for(lock, post_.busy() && !broken_ ? kBusyPeriod : kQuietPeriod);
  }
}

void Group::keep_watch() {
  for (Stopwatch watch; !ending_; ++beat_) {
    std::unique_lock lock(watch_mutex_);
    watch_ended_.wait_for(lock, kBeatPeriod);
    const int waiting = waiting_;
    const auto fault = watch_.tick(watch.lap(), waiting != kNotWaiting && waiting != static_cast<int>(Wait::Idle));
    lock.unlock();
    if (fault && !ending_) fail(*fault);
  }
}

void Group::wait_until(const std::function<bool()>& ready, Wait wait) {
  const SetForNow waiting(waiting_, static_cast<int>(wait));
  for (Stopwatch quiet;;) {
    std::unique_lock lock(post_mutex_);
    const bool moved = advance();
    if (!broken_ && ready()) return;
    // The deadline is the watch's, so whoever watches this process is told not to give up on it.
    note_progress();
    ++echoes_;
    lock.unlock();

    if (const std::scoped_lock watching(watch_mutex_); broken_) {
      throw RankLost("{}", fault_ ? fault_->message : "the ranks were given up");
    } else if (watch_.has_left(0)) {
      throw GroupEnded("rank 0 has ended");
    }
    if (wait == Wait::Stoppable && os::stop_requested()) throw Interrupted("stopped; nothing was changed");
    if (moved) {
      quiet.lap();
    } else {
      std::this_thread::sleep_for(nap_after(quiet.seconds()));
    }
  }
}

void Group::send_bytes(int to, std::string bytes) {
  const std::scoped_lock lock(post_mutex_);
  if (broken_) return;
  post_.send(to, std::move(bytes));
  advance();
  if (post_.busy()) post_changed_.notify_one();
}

bool Group::has_message(int from) {
  const std::scoped_lock lock(post_mutex_);
  advance();
  return post_.has_message(from);
}

std::string Group::receive_bytes(int from, Wait wait) {
  wait_until([&] { return post_.has_message(from); }, wait);
  const std::scoped_lock lock(post_mutex_);
  return post_.take_message(from);
}

void Group::finish_sending() {
  wait_until([&] { return !post_.sending(); }, Wait::Due);
}

void Group::start(Post::Work work, std::span<float> values) {
  const std::scoped_lock lock(post_mutex_);
  post_.start(work, values);
  advance();
  post_changed_.notify_one();
}

void Group::finish_work() {
  wait_until([&] { return !post_.working(); }, Wait::Due);
}

bool Group::leave(double seconds) {
  stop_threads();
  leaving_ = true;
  ++beat_;
  const auto parted = [&](int rank) {
    return rank == rank_ ||
           (watch_.has_left(rank) && beats_sent_[rank] == UINT64_MAX && !post_.heartbeat_under_way(rank));
  };
  for (const Stopwatch watch; watch.seconds() < seconds && !broken_; std::this_thread::sleep_for(kBusyPeriod)) {
    advance();
    if (post_.busy() || !std::ranges::all_of(std::views::iota(0, size_), parted)) continue;
    comm_->close();
    return true;
  }
  return false;
}

}  // namespace ferrule
