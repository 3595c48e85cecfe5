#include "workers/request_book.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace ferrule::workers {
namespace {

using Kind = ServeError::Kind;

ServeError overflow_error(int64_t prompt_tokens, int64_t context) {
  ServeError error(Kind::ContextOverflow,
                   format_text("the prompt has {} tokens, but {} fit with the answer", prompt_tokens, context));
  error.prompt_tokens = prompt_tokens;
  error.context = context;
  return error;
}

}  // namespace

void RequestBook::add(uint64_t id, std::shared_ptr<Mailbox> mailbox, size_t index, Order order) {
  ++totals_.requests;
  entries_.emplace(id, Entry{.mailbox = std::move(mailbox), .index = index, .order = std::move(order)});
}

void RequestBook::cancel(uint64_t id) {
  const auto place = entries_.find(id);
  if (place == entries_.end()) return;
  Entry& entry = place->second;
  // The ticket's other orders must not wait for this one's verdict.
  if (!entry.accepted) entry.mailbox->accept_one();
  withdraw(entry);
  ++totals_.cancelled;
  remove(place);
}

void RequestBook::fail_before(uint64_t id, const ServeError& error) {
  while (any_before(id)) fail(entries_.begin(), error);
}

void RequestBook::dispatch(int64_t context, uint64_t before) {
  for (auto place = entries_.begin(); place != entries_.end() && place->first < before;) check(place++, context);
  const auto suspect = std::ranges::find_if(entries_, [](const auto& item) { return item.second.suspect(); });
  if (suspect != entries_.end()) return send(suspect);
  for (auto place = entries_.begin(); place != entries_.end() && place->first < before; ++place) send(place);
}

void RequestBook::check(Place place, int64_t context) {
  Entry& entry = place->second;
  if (std::exchange(entry.checked, true)) return;
  GenerationRequest& request = entry.order.request;
  const int64_t prompt = std::ssize(request.prompt);
  if (prompt + std::ssize(request.generated) < context) {
    // The worker may have room for more than the settings allow.
    entry.cut_short |= request.max_tokens > context - prompt;
    request.max_tokens = std::min(request.max_tokens, context - prompt);
    if (entry.order.grammar.empty()) accept(entry);
  } else if (request.generated.empty()) {
    fail(place, overflow_error(prompt, context));
  } else {
    accept(entry);
    finish(place, {.cached_tokens = entry.cached_tokens.value_or(0), .ending = Ending::ContextFull});
  }
}

void RequestBook::accept(Entry& entry) {
  if (std::exchange(entry.accepted, true)) return;
  totals_.prompt_tokens += std::ssize(entry.order.request.prompt);
  entry.mailbox->accept_one();
}

void RequestBook::send(Place place) {
  Entry& entry = place->second;
  if (entry.sent_as != 0) return;
  entry.sent_as = ++last_sent_;
  sent_[entry.sent_as] = place->first;
  worker_->send(Add{entry.sent_as, entry.order});
}

void RequestBook::withdraw(Entry& entry) {
  if (entry.sent_as == 0) return;
  worker_->send(Cancel{entry.sent_as});
  sent_.erase(std::exchange(entry.sent_as, 0));
}

RequestBook::Place RequestBook::find_sent(uint64_t sent_as) {
  const auto known = sent_.find(sent_as);
  return known == sent_.end() ? entries_.end() : entries_.find(known->second);
}

bool RequestBook::take(Stepped step) {
  running_ = std::move(step.running);
  const size_t before = entries_.size();
  for (Update& update : step.updates) {
    const auto place = find_sent(update.request);
    if (place == entries_.end()) continue;
    if (update.ending == Ending::Refused || update.ending == Ending::Failed) {
      fail(place, {update.ending == Ending::Refused ? Kind::BadRequest : Kind::Failed, update.error});
      continue;
    }
    Entry& entry = place->second;
    // The client is told what the cache saved it the first time, whatever a later worker finds.
    update.cached_tokens = entry.cached_tokens.emplace(entry.cached_tokens.value_or(update.cached_tokens));
    if (update.ending) {
      finish(place, std::move(update));
      continue;
    }
    if (update.token) entry.order.request.generated.push_back(update.token->id);
    entry.order.request.scored += std::ssize(update.prompt_scores);
    if (update.token && entry.suspect() && !entry.trial_seconds) entry.trial_seconds = 0;
    update.request = entry.index;
    entry.mailbox->post(std::move(update));
  }
  return entries_.size() < before;
}

void RequestBook::take(const Compiling& report) { compiling_ = report.id; }

void RequestBook::take(const Compiled& report) {
  compiling_ = 0;
  compile_seconds_ = 0;
  const auto place = find_sent(report.id);
  if (place == entries_.end()) return;
  report.error ? fail(place, {Kind::BadRequest, *report.error}) : accept(place->second);
}

void RequestBook::give_up_compiling(const std::string& reason) { take(Compiled{compiling_, reason}); }

void RequestBook::tick(double seconds) {
  if (compiling_ != 0) compile_seconds_ += seconds;
  if (sent_.size() != 1) return;
  Entry& entry = entries_.at(sent_.begin()->second);
  if (!entry.trial_seconds) return;
  *entry.trial_seconds += seconds;
  if (*entry.trial_seconds < kTrialSeconds) return;
  entry.deaths = 0;
  entry.trial_seconds.reset();
  if (std::ranges::any_of(entries_, [](const auto& item) { return item.second.suspect(); })) withdraw(entry);
}

// Those that were last reported as running, and those that the step after may have taken in. The scheduler gives free
// places to the groups that have the fewest, and takes places for them from groups that have more.
std::set<uint64_t> RequestBook::perhaps_running(size_t places) const {
  struct Group {
    size_t running = 0;
    std::deque<uint64_t> waiting;
  };
  const std::set<uint64_t> reported(running_.begin(), running_.end());
  std::set<uint64_t> present;
  std::map<uint64_t, Group> groups;
  for (const auto& [sent_as, id] : sent_) {
    Group& group = groups[entries_.at(id).order.request.group];
    if (!reported.contains(sent_as)) {
      group.waiting.push_back(sent_as);
    } else {
      ++group.running;
      present.insert(sent_as);
    }
  }
  for (size_t free = places - std::min(places - 1, present.size());;) {
    Group* poorest = nullptr;
    Group* richest = nullptr;
    for (auto& [first, group] : groups) {
      if (!group.waiting.empty() && (poorest == nullptr || group.running < poorest->running)) poorest = &group;
      if (richest == nullptr || group.running > richest->running) richest = &group;
    }
    if (poorest == nullptr || (free == 0 && richest->running <= poorest->running + 1)) return present;
    --(free > 0 ? free : richest->running);
    ++poorest->running;
    present.insert(poorest->waiting.front());
    poorest->waiting.pop_front();
  }
}

void RequestBook::blame(const std::string& how, int64_t places) {
  std::set<uint64_t> present = places > 0 ? perhaps_running(static_cast<size_t>(places)) : std::set<uint64_t>();
  if (sent_.contains(compiling_)) present.insert(compiling_);

  for (const uint64_t sent_as : present) {
    const auto place = find_sent(sent_as);
    if (place->second.deaths++ < kSuspectAfterDeaths) continue;
    fail(place, {Kind::Failed, format_text("this request was given up: the model's worker died {} times while running "
                                           "it, the last time with no other request. It {}",
                                           kSuspectAfterDeaths + 1, how)});
  }
}

void RequestBook::detach() {
  for (auto& [id, entry] : entries_) {
    entry.sent_as = 0;
    entry.checked = false;
    entry.trial_seconds.reset();
  }
  worker_ = nullptr;
  sent_.clear();
  running_.clear();
  compiling_ = 0;
  compile_seconds_ = 0;
}

void RequestBook::finish(Place place, Update last) {
  last.request = place->second.index;
  if (place->second.cut_short && last.ending == Ending::MaxTokens) last.ending = Ending::ContextFull;
  place->second.mailbox->post(std::move(last));
  ++totals_.finished;
  remove(place);
}

void RequestBook::fail(Place place, const ServeError& error) {
  place->second.mailbox->fail(error);
  ++totals_.failed;
  remove(place);
}

void RequestBook::remove(Place place) {
  sent_.erase(place->second.sent_as);
  entries_.erase(place);
}

}  // namespace ferrule::workers
