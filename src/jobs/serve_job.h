#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "generate/scheduler.h"
#include "plan/generation_planner.h"

namespace ferrule {

struct ServeOptions {
  ModelOptions model;  // its `lora` serves all requests; without one, they name their adapters
  int64_t max_sequences = 8;
  // The KV cache gets this many tokens, or as many as fit. 0 asks for a whole context, and for some thousand tokens
  // for each sequence if that is more.
  int64_t cache_tokens = 0;
  int64_t longest_context = 0;  // a ceiling, where the model's max_context is a demand; 0 for none
  bool quantize_cache = false;

  // Room for this many adapters in one batch, of up to this rank. Others wait for their turn.
  int64_t adapter_slots = 0;
  int64_t adapter_rank = 0;

  // The prefix cache, and its tiers below the KV cache itself.
  bool reuse_prefixes = true;
  size_t memory_cache_bytes = 0;
  std::filesystem::path disk_cache;  // empty for none; processes and models may share one
  size_t disk_cache_bytes = 0;
};

// One model that serves requests. Constructing the job checks its files and plans it, and reads no weights.
class ServeJob {
 public:
  explicit ServeJob(ServeOptions options);

  // If the plan does not fit, it is the smallest that there is.
  const MemoryPlan& plan() const { return planned_.memory; }
  // The tokens that a prompt and its answer may have together: the model's, or fewer where no more fit.
  int64_t context() const { return planned_.generation.context; }
  int64_t cache_tokens() const;
  // That run at once: those asked for, or fewer where their recurrent states would crowd out the KV cache.
  int64_t sequences() const { return sequences_; }
  // Whether the budget gave the cache, the running places or the weights less than was asked for.
  bool cramped() const;
  Runtime& runtime() { return runtime_; }

  // Throws MemoryError unless the plan fits. The scheduler lives as long as the job.
  Scheduler& load();

 private:
  std::optional<TierOptions> tier_options() const;
  PlannedGeneration plan_cache(int64_t blocks, int64_t longest_step, Runtime::Spread spread);
  int64_t most_resident_blocks(int64_t step);
  void fit_sequences(std::span<const StateGroup> groups);
  void choose_plan();

  ServeOptions options_;
  Runtime runtime_;
  int64_t wanted_context_;
  int64_t wanted_blocks_ = 0;
  int64_t sequences_;
  bool keeps_resume_points_;
  PlannedGeneration planned_;
  std::unique_ptr<Scheduler> scheduler_;
};

}  // namespace ferrule
