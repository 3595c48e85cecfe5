#include "jobs/serve_job.h"

#include <algorithm>
#include <utility>

namespace ferrule {
namespace {

constexpr int64_t kBlock = kernel::kCacheBlockTokens;
// The cache that is asked for each sequence by default.
constexpr int64_t kUsualSequenceTokens = 2048;
// Weights are offloaded rather than leave a shorter context than the first, and then the second is aimed at.
constexpr int64_t kShortestUsefulContext = 1024;
constexpr int64_t kContextBesideOffload = 16384;

ModelOptions for_serving(ModelOptions options) {
  options.may_lack_head = true;
  return options;
}

}  // namespace

ServeJob::ServeJob(ServeOptions options)
    : options_(std::move(options)),
      runtime_(for_serving(options_.model)),
      wanted_context_(
          std::min(runtime_.max_context(), options_.longest_context > 0 ? options_.longest_context : INT64_MAX)) {
  runtime_.open_adapter();
  const DType cache_type = GenerationPlan{.quantize_cache = options_.quantize_cache}.cache_type(runtime_.dtype());
  const size_t block_bytes = KvCache::block_bytes(runtime_.model().states(), cache_type);
  if (const auto tiers = tier_options())
    runtime_.expect_on_host(kPrefixCachePart, LowerTiers::host_bytes(*tiers, block_bytes));

  const int64_t usual =
      std::max(wanted_context_, options_.max_sequences * std::min(wanted_context_, kUsualSequenceTokens));
  wanted_blocks_ = ceil_div(options_.cache_tokens > 0 ? options_.cache_tokens : usual, kBlock);
  choose_plan();
  planned_.memory.advice +=
      "a lower --max-context, --max-concurrent-requests or --hot-cache-max-size, or a smaller model";
}

std::optional<TierOptions> ServeJob::tier_options() const {
  if (!options_.reuse_prefixes) return std::nullopt;
  return TierOptions{options_.memory_cache_bytes, options_.disk_cache, options_.disk_cache_bytes, runtime_.threads()};
}

PlannedGeneration ServeJob::plan_cache(int64_t blocks, int64_t longest_step, Runtime::Spread spread) {
  const GenerationPlan shape{.context = std::min(wanted_context_, blocks * kBlock),
                             .cache_blocks = blocks,
                             .sequences = options_.max_sequences,
                             .quantize_cache = options_.quantize_cache,
                             .adapter_slots = options_.adapter_slots,
                             .adapter_rank = options_.adapter_rank,
                             .scores_prompts = !runtime_.lacks_head()};
  return plan_steps(runtime_, shape, longest_step, spread);
}

// With all weights on the computing device, and steps of that size if the cache could fill them.
int64_t ServeJob::most_resident_blocks(int64_t step) {
  int64_t fitting = 0;
  for (int64_t too_many = wanted_blocks_ + 1, blocks = wanted_blocks_; too_many - fitting > 1;
       blocks = (fitting + too_many) / 2) {
    const PlannedGeneration planned = plan_cache(blocks, step, Runtime::Spread::Never);
    const int64_t fillable = options_.max_sequences * planned.generation.context;
    (planned.memory.fits() && planned.generation.step_tokens >= std::min(step, fillable) ? fitting : too_many) = blocks;
  }
  return fitting;
}

void ServeJob::choose_plan() {
  const bool context_was_asked = options_.model.max_context > 0;
  const auto blocks_for = [&](int64_t tokens) {
    return std::min(wanted_blocks_, ceil_div(std::min(tokens, wanted_context_), kBlock));
  };
  const int64_t resident = most_resident_blocks(1);
  const bool may_spread = options_.model.offload || options_.model.all_gpus;
  const int64_t least = blocks_for(context_was_asked ? wanted_context_ : may_spread ? kShortestUsefulContext : 1);
  if (resident >= least) {
    // Tiny steps would make prefill slow, so a full cache gives up to a tenth of itself for larger ones.
    const int64_t reduced = std::max(least, resident - resident / 10);
    const int64_t step = plan_cache(reduced, INT64_MAX, Runtime::Spread::Never).generation.step_tokens;
    planned_ = plan_cache(std::max(reduced, most_resident_blocks(step)), step, Runtime::Spread::Never);
    return;
  }
  for (int64_t blocks = std::max(least, blocks_for(kContextBesideOffload));; blocks /= 2) {
    planned_ = plan_cache(blocks, INT64_MAX, Runtime::Spread::IfNeeded);
    if (planned_.memory.fits() || context_was_asked || blocks == 1) return;
  }
}

int64_t ServeJob::cache_tokens() const { return planned_.generation.cache_blocks * kBlock; }

bool ServeJob::cramped() const { return planned_.generation.cache_blocks < wanted_blocks_ || plan().spreads(); }

Scheduler& ServeJob::load() {
  if (scheduler_) return *scheduler_;
  const SchedulerOptions options{.prefix_cache = tier_options(),
                                 .identity = "Ferrule " FERRULE_VERSION "\n",
                                 .embeds_only = runtime_.lacks_head()};
  scheduler_ = start_scheduler(runtime_, planned_, options);
  return *scheduler_;
}

}  // namespace ferrule
