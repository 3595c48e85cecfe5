#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "workers/request_book.h"

namespace ferrule::workers {

// What the supervisor needs to know of a model.
struct ModelSpec {
  std::string id;
  std::string folder;
  int64_t context = 0;       // as the flags and settings have it
  int64_t adapter_rank = 0;  // the highest among its adapters
  bool pinned = false;
  std::optional<double> ttl_seconds;
  Variant variant;

  FolderVersion files;
  bool can_be_reloaded = true;  // as far as is known, the folder still holds them
  // What the server has read of them, which lives as long as a worker or a request needs it.
  std::shared_ptr<Version> base;
  std::shared_ptr<Version> adapter;  // the variant's

  bool is_same_version(const ModelSpec& other) const { return files == other.files && variant == other.variant; }
};

// One model, its requests, and the life of its workers, of which it has one at a time. A request only ever runs on the
// version that it was made for.
class ModelSlot {
 public:
  static constexpr double kLeaveSeconds = 10;
  static constexpr double kCompileSeconds = 30;
  static constexpr double kFirstPauseSeconds = 0.1;
  static constexpr double kLongestPauseSeconds = 10;
  static constexpr int kLoadAttempts = 3;

  enum class Phase : uint8_t { Planning, Loading, Loaded, Leaving };

  struct Worker {
    std::shared_ptr<WorkerLink> link;
    Setup setup;
    Phase phase = Phase::Planning;
    Planned plan;           // empty until it is told to load
    bool squeezed = false;  // by a neighbour that was busy then
    SchedulerStats stats;
    double silent_seconds = 0;
    double phase_seconds = 0;
    std::optional<std::string> last_words;  // why it is dying, where that is known
    bool lost_rank = false;                 // to a cause outside, for which no request is to blame
  };

  ModelSlot(ModelSpec spec, Totals& totals) : spec_(std::move(spec)), totals_(totals), requests_(totals) {}

  // That of the oldest requests.
  const ModelSpec& spec() const { return spec_; }
  // For the requests from that id on. If it is another version, they wait until the earlier ones have ended.
  void expect(ModelSpec spec, uint64_t first);
  // Takes only its settings.
  void configure(const ModelSpec& spec);
  // The one that a new request should be made for. Null if the model is not loaded, or has been told to unload.
  std::shared_ptr<Version> version() const;
  RequestBook& requests() { return requests_; }
  const RequestBook& requests() const { return requests_; }
  const std::optional<Worker>& worker() const { return worker_; }
  bool in(Phase phase) const { return worker_ && worker_->phase == phase; }
  bool busy() const { return requests_.size() > 0 || !awaiting_load_.empty(); }
  bool needs_worker() const { return !worker_ && (busy() || restarting_); }
  // After a single death it keeps its place through the pause, so that no other model takes its memory.
  bool in_line() const { return needs_worker() && pause_seconds_ <= kFirstPauseSeconds; }
  bool pausing() const { return pause_seconds_ > 0; }
  bool restarting() const { return restarting_; }
  bool draining() const { return limit() != RequestBook::kAll; }
  // Killed long ago, and still there.
  bool stuck() const { return in(Phase::Leaving) && worker_->phase_seconds > 2 * kLeaveSeconds; }
  bool expired() const;
  int64_t context() const;
  int64_t restarts() const { return restarts_; }
  const std::optional<std::string>& last_error() const { return last_error_; }
  const char* state() const;

  void await_load(std::shared_ptr<Mailbox> mailbox, Phase phase) { awaiting_load_.emplace(phase, std::move(mailbox)); }
  void start(std::shared_ptr<WorkerLink> link, Setup setup);
  void load(Planned plan, bool squeezed);
  // The worker ends once the requests before that id have. Later ones wait for the next worker.
  void drain(uint64_t before);
  // The worker ends now, and its requests wait for the next.
  void dismiss();
  void restart();
  // All that wait for the model get the error, and nothing is tried again until it is asked for again.
  void give_up(const ServeError& error);
  // The worker cannot have the files of its version, so the requests for that fail.
  void lose_version(const std::string& reason);
  // Does what the last event has made possible.
  void advance();

  // Any report but Planned. True if advance() may have something to do.
  bool take(Report report);
  void worker_ended(const std::string& how);
  void tick(double seconds, double stall_seconds);

  // The supervisor's notes.
  uint64_t turn = 0;  // in the line for a worker, or 0
  uint64_t last_use = 0;
  size_t server_bytes = 0;             // that its last plan allowed for
  std::optional<ServeError> shortage;  // it waits for others to leave

 private:
  // The first request that waits for the next version, or for the next worker.
  uint64_t next_version() const { return later_.empty() ? RequestBook::kAll : later_.begin()->first; }
  uint64_t limit() const { return std::min(drain_before_, next_version()); }
  bool vacant() const { return (!worker_ || in(Phase::Leaving)) && !busy(); }
  void enter(Phase phase);
  void worker_died(const std::string& how);

  ModelSpec spec_;
  std::map<uint64_t, ModelSpec> later_;  // versions, by their first request
  Totals& totals_;
  RequestBook requests_;
  std::multimap<Phase, std::shared_ptr<Mailbox>> awaiting_load_;
  std::optional<Worker> worker_;
  uint64_t drain_before_ = RequestBook::kAll;
  bool restarting_ = false;
  int64_t restarts_ = 0;
  int64_t last_context_ = 0;
  int recent_deaths_ = 0;
  int load_deaths_ = 0;
  double pause_seconds_ = 0;
  double idle_seconds_ = 0;
  std::optional<std::string> last_error_;
};

// Adds the counts that only grow.
void add_counts(SchedulerStats& sum, const SchedulerStats& part);

}  // namespace ferrule::workers
