#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/stopwatch.h"
#include "server/job.h"
#include "server/reply.h"
#include "server/service.h"

namespace ferrule::server {

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;  // among those
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;  // among those
  double first_token_seconds = 0;
  double later_seconds = 0;
};

// A job on its way through the pool. Destroying it cancels what is left.
class Generation {
 public:
  // Submits the job.
  Generation(Service& service, Job job);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation();

  bool await_acceptance(Ticket::Duration patience) { return ticket_->await_acceptance(patience); }
  // All that has happened, perhaps nothing. The replies are already up to date with the last event.
  std::vector<Event> next(Ticket::Duration patience);
  bool done() const;
  void cancel() { ticket_.reset(); }

  const std::vector<Reply>& replies() const { return replies_; }
  Usage usage() const;

 private:
  // The scores of one prompt, which its first choice computes for all. They come before any answer.
  struct ScoredPrompt {
    size_t wanted = 0;
    std::vector<TokenScore> scores;
    std::vector<Update> held_back;
  };

  // The updates of answers that may be told by now.
  std::vector<Update> after_prompt_scores(std::vector<Update> updates);
  void submit_again(Ticket::Duration patience);
  void take(const Update& update);

  Service& service_;
  Job job_;
  std::vector<Event> events_;
  std::vector<ScoredPrompt> scored_prompts_;
  std::vector<Reply> replies_;
  std::unique_ptr<Ticket> ticket_;
  std::vector<size_t> choice_of_;  // each of the ticket's orders
  int64_t cached_tokens_ = 0;
  Stopwatch watch_;
  std::optional<double> first_token_seconds_;
};

}  // namespace ferrule::server
