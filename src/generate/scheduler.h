#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "generate/pipeline.h"
#include "generate/request.h"
#include "generate/request_queue.h"

namespace ferrule {

struct SchedulerOptions {
  std::optional<TierOptions> prefix_cache = TierOptions{};  // without it nothing is reused
  std::string identity;  // differs whenever the model's values may, so that its blocks are told from others'
  Pipeline::Stages stages;
  std::function<void(const StoredAdapter& adapter)> check_adapter;  // see AdapterSlots::on_open
};

// Continuous batching with chunked prefill: it runs many requests on one model, in steps that mix chunks of prompts
// with the next token of every answer. One thread uses it.
class Scheduler {
 public:
  Scheduler(Context& context, const Model& model, DType dtype, const GenerationPlan& plan,
            const SchedulerOptions& options = {});
  // Captures graphs ahead of the first request.
  void dry_run() { pipeline_.own_stage().dry_run(); }
  // The weights have changed, so later requests must find nothing that was cached so far.
  void forget_cache();

  // Throws InputError if the request can never run. Ids are the caller's, and a lower one counts as older.
  void add(uint64_t id, GenerationRequest request);
  // No further update names the request. An id that has ended is ignored.
  void cancel(uint64_t id);

  // Whether step() has anything to do, which includes saving blocks after the last request has ended.
  bool busy() const { return has_requests() || !updates_.empty() || !in_flight_.empty() || cache_.saving(); }
  // On a GPU it returns with the next step already running, so that the caller's work overlaps it.
  // After an exception the scheduler is lost.
  std::vector<Update> step();

  // The requests that the next call of step() may compute for, apart from those added or waiting until then.
  std::vector<uint64_t> running() const;
  SchedulerStats stats() const;

 private:
  // What keeps a sequence waiting. Room is a running place, or blocks.
  enum class Lack : uint8_t { Room, AdapterSlot };
  struct Chunk {
    LiveSequence* sequence;
    StepRunner::Piece piece;
  };
  // A step that is launched. The sequences that wait for its results are listed in their order, and are null once
  // they no longer run.
  struct StepInFlight {
    std::vector<LiveSequence*> drawing;
    std::vector<LiveSequence*> embedding;
    std::vector<LiveSequence*> scoring;
    std::vector<int64_t> score_counts;
  };

  bool has_requests() const { return queue_.size() > 0; }
  void make_room();
  void admit();
  std::optional<Lack> try_start(LiveSequence& sequence);
  bool displace_for(const LiveSequence& waiting, Lack lack);
  void preempt(LiveSequence& sequence);
  size_t answering() const;
  size_t most_in_flight() const;
  int64_t prompt_budget(const std::vector<LiveSequence*>& prefilling, int64_t decoding) const;
  std::vector<Chunk> schedule();
  int64_t add_chunks(LiveSequence& sequence, int64_t most_tokens, std::vector<Chunk>& chunks);
  void schedule_prefill(std::vector<LiveSequence*> prefilling, std::vector<Chunk>& chunks);
  bool launch();
  void collect();
  void take_scores(LiveSequence& sequence, std::span<PromptScore> scores);
  void take_token(LiveSequence& sequence, Update update);
  void post(const LiveSequence& sequence, Update update);
  void release_adapter(LiveSequence& sequence);
  void release(LiveSequence& sequence);
  void end(LiveSequence& sequence, Ending ending, Update update = {});

  const Model& model_;
  GenerationPlan plan_;
  bool on_host_;
  BlockKey root_;
  Pipeline pipeline_;
  PrefixCache cache_;

  RequestQueue queue_;
  std::deque<StepInFlight> in_flight_;
  uint64_t steps_ = 0;
  std::vector<Update> updates_;
  SchedulerStats stats_;
};

}  // namespace ferrule
