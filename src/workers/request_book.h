#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "workers/mailbox.h"
#include "workers/messages.h"

namespace ferrule::workers {

// Counts since the server started. Requests are orders.
struct Totals {
  int64_t requests = 0;
  int64_t finished = 0;
  int64_t failed = 0;
  int64_t cancelled = 0;
  int64_t prompt_tokens = 0;
  int64_t worker_restarts = 0;
  int64_t evictions = 0;
  SchedulerStats work;
};

// One model's open requests, each with the tokens that it has had, so that any worker can take it up.
class RequestBook {
 public:
  static constexpr uint64_t kAll = std::numeric_limits<uint64_t>::max();
  static constexpr int kSuspectAfterDeaths = 2;
  // A suspect is cleared once it has generated alone for this long, so that long answers do not hold up the rest.
  static constexpr double kTrialSeconds = 5;

  explicit RequestBook(Totals& totals) : totals_(totals) {}

  // Ids rise. `index` is the order's place in its ticket.
  void add(uint64_t id, std::shared_ptr<Mailbox> mailbox, size_t index, Order order);
  void cancel(uint64_t id);
  void fail_before(uint64_t id, const ServeError& error);
  size_t size() const { return entries_.size(); }
  bool any_before(uint64_t id) const { return !entries_.empty() && entries_.begin()->first < id; }
  bool any_sent() const { return !sent_.empty(); }

  // The worker lives until detach().
  void attach(WorkerLink& worker) { worker_ = &worker; }
  // Refuses what does not fit the context, and sends the worker what it may have of the requests before that id.
  void dispatch(int64_t context, uint64_t before);
  // True if a request ended.
  bool take(Stepped step);
  void take(const Compiling& report);
  void take(const Compiled& report);
  void tick(double seconds);
  bool compiling() const { return compiling_ != 0; }
  // How long the worker has been at its present grammar.
  double compile_seconds() const { return compile_seconds_; }
  // Refuses the request that it is compiling for.
  void give_up_compiling(const std::string& reason);
  // The worker died, with room for that many requests in a step. Comes before detach().
  void blame(const std::string& how, int64_t places);
  void detach();

 private:
  struct Entry {
    std::shared_ptr<Mailbox> mailbox;
    size_t index = 0;
    Order order;
    bool accepted = false;
    bool cut_short = false;  // its max_tokens, to the context
    bool checked = false;    // against this worker's context
    // Its id in the worker, new each time that it is sent, so that late updates of an earlier time name nothing.
    uint64_t sent_as = 0;
    std::optional<int64_t> cached_tokens;
    int deaths = 0;
    std::optional<double> trial_seconds;  // from its first token alone

    bool suspect() const { return deaths >= kSuspectAfterDeaths; }
  };
  using Place = std::map<uint64_t, Entry>::iterator;

  Place find_sent(uint64_t sent_as);
  std::set<uint64_t> perhaps_running(size_t places) const;
  void accept(Entry& entry);
  void check(Place place, int64_t context);
  void send(Place place);
  void withdraw(Entry& entry);
  void finish(Place place, Update last);
  void fail(Place place, const ServeError& error);
  void remove(Place place);

  Totals& totals_;
  std::map<uint64_t, Entry> entries_;
  WorkerLink* worker_ = nullptr;
  std::map<uint64_t, uint64_t> sent_;  // the worker's ids to ours
  uint64_t last_sent_ = 0;
  std::vector<uint64_t> running_;
  uint64_t compiling_ = 0;
  double compile_seconds_ = 0;
};

}  // namespace ferrule::workers
