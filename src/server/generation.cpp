#include "server/generation.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <thread>
#include <utility>

namespace ferrule::server {

Generation::Generation(Service& service, Job job) : service_(service), job_(std::move(job)) {
  replies_.reserve(job_.orders.size());
  for (size_t choice = 0; choice < job_.orders.size(); ++choice) {
    replies_.emplace_back(job_, choice, events_);
    choice_of_.push_back(choice);
    if (const GenerationRequest& request = job_.orders[choice].request; request.score_prompt)
      scored_prompts_.push_back({.wanted = request.prompt.size() - 1});
  }
  ticket_ = service.pool.submit(*job_.model, job_.thinking_budget ? job_.orders : std::exchange(job_.orders, {}));
}

Generation::~Generation() {
  if (!first_token_seconds_) return;
  const Usage used = usage();
  service_.metrics.count_tokens(job_.model->id, used.prompt_tokens, used.cached_tokens, used.completion_tokens);
}

std::vector<Event> Generation::next(Ticket::Duration patience) {
  if (ticket_ == nullptr) submit_again(patience);
  if (ticket_ == nullptr) return {};
  // What the model wrote after we closed its reasoning is void.
  std::set<uint64_t> interrupted;
  for (const Update& update : after_prompt_scores(ticket_->next(patience))) {
    Reply& reply = replies_[choice_of_.at(update.request)];
    if (reply.finish || interrupted.contains(update.request)) continue;
    take(update);
    if (!reply.is_over_thinking_budget()) continue;
    reply.end_reasoning();
    interrupted.insert(update.request);
  }
  if (!interrupted.empty() || done()) cancel();
  return std::exchange(events_, {});
}

std::vector<Update> Generation::after_prompt_scores(std::vector<Update> updates) {
  if (scored_prompts_.empty()) return updates;
  std::vector<Update> ready;
  for (Update& update : updates) {
    ScoredPrompt& prompt = scored_prompts_[choice_of_.at(update.request) / job_.options.choices];
    std::ranges::move(std::exchange(update.prompt_scores, {}), std::back_inserter(prompt.scores));
    if (update.token || update.ending) prompt.held_back.push_back(std::move(update));
    if (prompt.scores.size() < prompt.wanted) continue;
    for (Update& held : std::exchange(prompt.held_back, {})) {
      replies_[choice_of_.at(held.request)].prompt_scores = prompt.scores;
      ready.push_back(std::move(held));
    }
  }
  return ready;
}

void Generation::take(const Update& update) {
  const size_t choice = choice_of_.at(update.request);
  Reply& reply = replies_[choice];
  if (!first_token_seconds_) {
    first_token_seconds_ = watch_.lap();
    service_.metrics.observe_first_token(*first_token_seconds_);
  }
  if (reply.tokens.empty() && choice % job_.options.choices == 0) cached_tokens_ += update.cached_tokens;
  reply.add(update);
  if (reply.finish && !update.ending) ticket_->cancel(update.request);
}

// All choices go on from the tokens that they have, which changes none of them and needs only one ticket.
void Generation::submit_again(Ticket::Duration patience) {
  std::vector<Order> orders;
  choice_of_.clear();
  for (size_t choice = 0; choice < replies_.size(); ++choice) {
    if (replies_[choice].finish) continue;
    orders.push_back(job_.orders[choice]);
    orders.back().request.generated = replies_[choice].tokens;
    choice_of_.push_back(choice);
  }
  try {
    ticket_ = service_.pool.submit(*job_.model, std::move(orders));
  } catch (const ServeError& error) {
    if (error.kind != ServeError::Kind::Overloaded) throw;
    std::this_thread::sleep_for(patience);  // another request took its place in the queue
  }
}

bool Generation::done() const {
  return std::ranges::all_of(replies_, [](const Reply& reply) { return reply.finish.has_value(); });
}

Usage Generation::usage() const {
  Usage usage{.prompt_tokens = job_.prompt_tokens,
              .cached_tokens = std::min(cached_tokens_, job_.prompt_tokens),
              .first_token_seconds = first_token_seconds_.value_or(0),
              .later_seconds = watch_.seconds()};
  for (const Reply& reply : replies_) {
    usage.completion_tokens += std::ssize(reply.tokens);
    usage.reasoning_tokens += reply.reasoning_tokens;
  }
  return usage;
}

}  // namespace ferrule::server
