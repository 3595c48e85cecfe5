#include "workers/model_slot.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/log.h"

namespace ferrule::workers {
namespace {

// A worker that lasts this long, or finishes a request, starts the back-off anew.
constexpr double kHealthySeconds = 30;

}  // namespace

void add_counts(SchedulerStats& sum, const SchedulerStats& part) {
  sum.prefilled_tokens += part.prefilled_tokens;
  sum.generated_tokens += part.generated_tokens;
  sum.preemptions += part.preemptions;
  sum.device_hits += part.device_hits;
  sum.memory_hits += part.memory_hits;
  sum.disk_hits += part.disk_hits;
}

void ModelSlot::expect(ModelSpec spec, uint64_t first) {
  spec_.pinned = spec.pinned;
  spec_.ttl_seconds = spec.ttl_seconds;
  if (vacant()) later_.clear();
  ModelSpec& newest = later_.empty() ? spec_ : later_.rbegin()->second;
  (vacant() || newest.is_same_version(spec) ? newest : later_[first]) = std::move(spec);
}

void ModelSlot::configure(const ModelSpec& spec) {
  ModelSpec& newest = later_.empty() ? spec_ : later_.rbegin()->second;
  spec_.pinned = newest.pinned = spec.pinned;
  spec_.ttl_seconds = newest.ttl_seconds = spec.ttl_seconds;
  newest.context = spec.context;
}

std::shared_ptr<Version> ModelSlot::version() const {
  if (!later_.empty()) return later_.rbegin()->second.base;
  return draining() || (vacant() && !restarting_) ? nullptr : spec_.base;
}

bool ModelSlot::expired() const {
  return in(Phase::Loaded) && !spec_.pinned && spec_.ttl_seconds && !busy() && idle_seconds_ > *spec_.ttl_seconds;
}

int64_t ModelSlot::context() const {
  return worker_ && worker_->plan.context > 0 ? std::min(spec_.context, worker_->plan.context) : spec_.context;
}

const char* ModelSlot::state() const {
  if (restarting_) return "restarting";
  if (shortage && busy()) return "waiting";
  if (in(Phase::Leaving) || draining()) return "unloading";
  if (!worker_) return busy() ? "waiting" : "unloaded";
  return in(Phase::Planning) ? "planning" : in(Phase::Loading) ? "loading" : "loaded";
}

void ModelSlot::enter(Phase phase) {
  worker_->phase = phase;
  worker_->phase_seconds = worker_->silent_seconds = 0;
}

void ModelSlot::start(std::shared_ptr<WorkerLink> link, Setup setup) {
  worker_.emplace(Worker{.link = std::move(link), .setup = std::move(setup)});
  worker_->link->send(worker_->setup);
}

void ModelSlot::load(Planned plan, bool squeezed) {
  if (restarting_ && plan.context < std::min(last_context_, spec_.context)) {
    notice("{} now has room for a context of {} tokens, not {}; longer answers end here", spec_.id, plan.context,
           last_context_);
  }
  last_context_ = plan.context;
  worker_->plan = std::move(plan);
  worker_->squeezed = squeezed;
  enter(Phase::Loading);
  worker_->link->send(Load{});
  requests_.attach(*worker_->link);
}

void ModelSlot::drain(uint64_t before) { drain_before_ = std::min(drain_before_, before); }

void ModelSlot::dismiss() {
  if (!worker_ || in(Phase::Leaving)) return;
  requests_.detach();
  in(Phase::Loaded) ? worker_->link->send(Finish{}) : worker_->link->kill();
  enter(Phase::Leaving);
}

void ModelSlot::restart() {
  dismiss();
  restarting_ = true;
}

void ModelSlot::give_up(const ServeError& error) {
  dismiss();
  requests_.fail_before(RequestBook::kAll, error);
  for (const auto& [phase, mailbox] : std::exchange(awaiting_load_, {})) mailbox->fail(error);
  last_error_ = error.what();
  restarting_ = false;
  shortage.reset();
  pause_seconds_ = 0;
  recent_deaths_ = load_deaths_ = 0;
}

void ModelSlot::lose_version(const std::string& reason) {
  const ServeError error(ServeError::Kind::Failed,
                         format_text("the version of {} that was loaded cannot go on, since {}. The next request loads "
                                     "what its folder has now",
                                     spec_.id, reason));
  notice("Unloading {}, since {}", spec_.id, reason);
  if (later_.empty()) return give_up(error);
  dismiss();
  requests_.fail_before(next_version(), error);
}

void ModelSlot::advance() {
  if (in(Phase::Loading) || in(Phase::Loaded)) requests_.dispatch(context(), limit());
  while (draining() && !requests_.any_before(limit())) {
    dismiss();
    restarting_ = false;
    const uint64_t reached = limit();
    if (drain_before_ == reached) drain_before_ = RequestBook::kAll;
    if (auto next = later_.extract(reached)) spec_ = std::move(next.mapped());
  }
  if (vacant() && !restarting_) spec_.base = spec_.adapter = nullptr;
  if (!worker_ || in(Phase::Leaving) || draining()) return;
  while (!awaiting_load_.empty() && awaiting_load_.begin()->first <= worker_->phase)
    awaiting_load_.extract(awaiting_load_.begin()).mapped()->accept_one();
}

bool ModelSlot::take(Report report) {
  if (std::holds_alternative<Pulse>(report)) {
    worker_->silent_seconds = 0;
    return false;
  }
  if (auto* step = std::get_if<Stepped>(&report)) {
    worker_->silent_seconds = idle_seconds_ = 0;
    worker_->stats = step->stats;
    if (!requests_.take(std::move(*step))) return false;
    recent_deaths_ = 0;
  } else if (in(Phase::Leaving)) {
    return false;
  } else if (const auto* compiling = std::get_if<Compiling>(&report)) {
    requests_.take(*compiling);
  } else if (const auto* compiled = std::get_if<Compiled>(&report)) {
    requests_.take(*compiled);
  } else if (const auto* failure = std::get_if<Failure>(&report)) {
    worker_->last_words = "failed: " + failure->message;
  } else if (const auto* fault = std::get_if<Fault>(&report)) {
    worker_->last_words = worker_->last_words.value_or("broke up, since " + fault->message);
    worker_->lost_rank = !fault->own_doing;
  } else if (std::holds_alternative<Loaded>(report)) {
    enter(Phase::Loaded);
    const Planned& plan = worker_->plan;
    const std::string place = plan.ranks.empty()
                                  ? format_text("in {} on {}", format_bytes(plan.peaks.at(plan.pool)), plan.device)
                                  : format_text("on {} ranks", plan.ranks.size());
    notice("{} is loaded {}, with a context of {} tokens and a KV cache of {}", spec_.id, place, context(),
           plan.cache_tokens);
    if (!restarting_) last_error_.reset();
    restarting_ = false;
    load_deaths_ = 0;
    idle_seconds_ = 0;
  }
  return true;
}

void ModelSlot::worker_ended(const std::string& how) {
  add_counts(totals_.work, worker_->stats);
  if (!in(Phase::Leaving)) worker_died(worker_->last_words.value_or(how));
  requests_.detach();
  worker_.reset();
}

void ModelSlot::worker_died(const std::string& how) {
  last_error_ = format_text("the worker of {} {}", spec_.id, how);
  const bool loaded = in(Phase::Loaded);
  if (!worker_->lost_rank) requests_.blame(how, loaded ? worker_->plan.max_sequences : 0);
  // A grammar that is being compiled has its own count of deaths.
  if (!loaded && !requests_.compiling() && ++load_deaths_ == kLoadAttempts) {
    const ServeError error(
        ServeError::Kind::Failed,
        format_text("{} cannot be loaded: its worker died {} times in a row. It {}", spec_.id, kLoadAttempts, how));
    notice("{}", error.what());
    return give_up(error);
  }
  pause_seconds_ = std::min(kLongestPauseSeconds, kFirstPauseSeconds * std::pow(2, recent_deaths_++));
  notice("The worker of {} {}; another starts in {:g} s", spec_.id, how, pause_seconds_);
  restarting_ = true;
  ++restarts_;
  ++totals_.worker_restarts;
}

void ModelSlot::tick(double seconds, double stall_seconds) {
  pause_seconds_ = std::max(0.0, pause_seconds_ - seconds);
  idle_seconds_ = busy() ? 0 : idle_seconds_ + seconds;
  if (!worker_) return;
  requests_.tick(seconds);
  worker_->phase_seconds += seconds;
  if (in(Phase::Loaded) && worker_->phase_seconds > kHealthySeconds) recent_deaths_ = 0;
  // Ranks that start have their launcher's deadlines.
  const auto starting = [](const RankStatus& rank) { return rank.pulse.state == RankState::Starting; };
  if ((!in(Phase::Loaded) || requests_.any_sent()) && std::ranges::none_of(worker_->link->ranks(), starting))
    worker_->silent_seconds += seconds;

  if (stuck()) {
    if (busy()) {
      give_up({ServeError::Kind::Failed, format_text("the system does not end process {}, the last worker of {}; check "
                                                     "the machine's disks and GPU",
                                                     worker_->link->pid(), spec_.id)});
    }
  } else if (in(Phase::Leaving)) {
    if (worker_->phase_seconds > kLeaveSeconds || worker_->silent_seconds > stall_seconds) worker_->link->kill();
  } else if (worker_->silent_seconds > stall_seconds) {
    worker_->link->kill();
    worker_died(format_text("showed no progress for {:g} s, and was killed", stall_seconds));
    requests_.detach();
    enter(Phase::Leaving);
  } else if (requests_.compile_seconds() > kCompileSeconds) {
    // Only the end of its process stops a compiler.
    requests_.give_up_compiling(
        format_text("the schema or grammar did not compile within {:g} s; simplify it", kCompileSeconds));
    restart();
  }
}

}  // namespace ferrule::workers
