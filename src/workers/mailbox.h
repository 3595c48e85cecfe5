#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

#include "workers/model_pool.h"

namespace ferrule::workers {

// Where the supervisor leaves what a ticket's thread waits for. Leaving something never waits for that thread.
class Mailbox {
 public:
  // The ticket is accepted after that many calls of accept_one().
  explicit Mailbox(size_t awaited) : awaited_(awaited) {}

  void accept_one();
  void post(Update update);
  // Only the first failure counts, and nothing after it.
  void fail(const ServeError& error);
  void discard(size_t order);

  // As Ticket has them.
  bool await_acceptance(Ticket::Duration patience);
  std::vector<Update> next(Ticket::Duration patience);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t awaited_;
  std::vector<Update> updates_;
  std::optional<ServeError> error_;
};

}  // namespace ferrule::workers
