#include "jobs/serve_job.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace ferrule {
namespace {

constexpr int64_t kBlock = kernel::kCacheBlockTokens;
// The cache that is asked for each sequence by default.
constexpr int64_t kUsualSequenceTokens = 2048;
// Weights are offloaded rather than leave a shorter context than the first, and then the second is aimed at.
constexpr int64_t kShortestUsefulContext = 1024;
constexpr int64_t kContextBesideOffload = 16384;
// A snapshot can be as large as the keys and values of thousands of tokens. Beyond those of one conversation, there is
// one for this many blocks of the cache, up to two for each running place.
constexpr int64_t kBlocksForAResumePoint = 128;

ModelOptions for_serving(ModelOptions options) {
  options.may_lack_head = true;
  return options;
}

}  // namespace

ServeJob::ServeJob(ServeOptions options)
    : options_(std::move(options)),
      runtime_(for_serving(options_.model)),
      wanted_context_(
          std::min(runtime_.max_context(), options_.longest_context > 0 ? options_.longest_context : INT64_MAX)),
      sequences_(options_.max_sequences),
      keeps_resume_points_(options_.reuse_prefixes) {
  runtime_.open_adapter();
  const std::vector<StateGroup> groups =
      GenerationPlan{.quantize_cache = options_.quantize_cache}.groups(runtime_.model().states(), runtime_.dtype());
  if (const auto tiers = tier_options())
    runtime_.expect_on_host(kPrefixCachePart, LowerTiers::host_bytes(*tiers, groups));

  const int64_t usual =
      std::max(wanted_context_, options_.max_sequences * std::min(wanted_context_, kUsualSequenceTokens));
  wanted_blocks_ = ceil_div(options_.cache_tokens > 0 ? options_.cache_tokens : usual, kBlock);
  fit_sequences(groups);
  choose_plan();
  // Rather than be refused, a job does without room for snapshots.
  if (!plan().fits() && !groups.empty() && groups.back().is_recurrent() && std::exchange(keeps_resume_points_, false))
    choose_plan();
  planned_.memory.advice +=
      "a lower --max-context, --max-concurrent-requests or --hot-cache-max-size, or a smaller model";
  if (sequences_ < options_.max_sequences)
    planned_.memory.choices += format_text(", for {} of {} concurrent requests", sequences_, options_.max_sequences);
}

std::optional<TierOptions> ServeJob::tier_options() const {
  if (!options_.reuse_prefixes) return std::nullopt;
  return TierOptions{options_.memory_cache_bytes, options_.disk_cache, options_.disk_cache_bytes, runtime_.threads()};
}

PlannedGeneration ServeJob::plan_cache(int64_t blocks, int64_t longest_step, Runtime::Spread spread) {
  const int64_t resume_points = kConversationResumePoints + std::min(blocks / kBlocksForAResumePoint, 2 * sequences_);
  const GenerationPlan shape{.context = std::min(wanted_context_, blocks * kBlock),
                             .cache_blocks = blocks,
                             .sequences = sequences_,
                             .quantize_cache = options_.quantize_cache,
                             .adapter_slots = options_.adapter_slots,
                             .adapter_rank = options_.adapter_rank,
                             .scores_prompts = runtime_.model().has_head(),
                             .resume_points = keeps_resume_points_ ? resume_points : 0};
  return plan_steps(runtime_, shape, longest_step, spread);
}

// With all weights on the computing device, and steps of that size if the cache could fill them.
int64_t ServeJob::most_resident_blocks(int64_t step) {
  int64_t fitting = 0;
  for (int64_t too_many = wanted_blocks_ + 1, blocks = wanted_blocks_; too_many - fitting > 1;
       blocks = (fitting + too_many) / 2) {
    const PlannedGeneration planned = plan_cache(blocks, step, Runtime::Spread::Never);
    const int64_t fillable = sequences_ * planned.generation.context;
    (planned.memory.fits() && planned.generation.step_tokens >= std::min(step, fillable) ? fitting : too_many) = blocks;
  }
  return fitting;
}

// A running place costs a whole recurrent state even while it is empty. Places are halved as long as they keep a useful
// context from fitting and take more memory than it would.
void ServeJob::fit_sequences(std::span<const StateGroup> groups) {
  if (groups.empty() || !groups.back().is_recurrent()) return;
  const int64_t useful = options_.model.max_context > 0 ? wanted_context_ : kContextBesideOffload;
  const int64_t blocks = std::min(wanted_blocks_, ceil_div(std::min(useful, wanted_context_), kBlock));
  const size_t context_bytes = groups.front().is_paged() ? blocks * groups.front().block_bytes : 0;
  while (sequences_ > 1 && sequences_ * groups.back().block_bytes > context_bytes &&
         !plan_cache(blocks, 1, Runtime::Spread::Never).memory.fits())
    sequences_ /= 2;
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

bool ServeJob::cramped() const {
  return planned_.generation.cache_blocks < wanted_blocks_ || sequences_ < options_.max_sequences || plan().spreads();
}

Scheduler& ServeJob::load() {
  if (scheduler_) return *scheduler_;
  const SchedulerOptions options{.prefix_cache = tier_options(), .identity = "Ferrule " FERRULE_VERSION "\n"};
  scheduler_ = start_scheduler(runtime_, planned_, options);
  return *scheduler_;
}

}  // namespace ferrule
