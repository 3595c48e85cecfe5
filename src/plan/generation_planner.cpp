#include "plan/generation_planner.h"

#include <algorithm>

#include "core/error.h"
#include "plan/split_planner.h"
#include "plan/split_ranks.h"

namespace ferrule {

PlannedGeneration plan_steps(Runtime& runtime, GenerationPlan shape, int64_t longest_step, Runtime::Spread spread) {
  constexpr int64_t kSmallestChunk = 16;
  const bool split = runtime.options().is_split();
  const int64_t useful = (runtime.device().info().accelerator ? 4096 : 1024) / (split ? 2 : 1);
  const int64_t least = 2 * shape.sequences;
  std::vector<int64_t> sizes = {std::max(least, std::min({longest_step, useful, shape.sequences * shape.context}))};
  while (sizes.back() / 2 >= least && sizes.back() > kSmallestChunk) sizes.push_back(sizes.back() / 2);
  const auto dry_run = [&](Context& counted, size_t index) {
    shape.step_tokens = sizes[index];
    return StepRunner(counted, runtime.model(), runtime.dtype(), shape).dry_run();
  };
  auto [way, memory] = split ? choose_split(runtime, shape, sizes) : runtime.choose(sizes.size(), dry_run, spread);
  shape.step_tokens = sizes[way];
  memory.choices = format_text("prefill chunks of {} tokens in a context of {}", sizes[way], shape.context);
  if (runtime.dtype() == DType::F32) memory.advice += "--dtype bfloat16, ";
  return {shape, memory};
}

PlannedGeneration plan_generation(Runtime& runtime, int64_t context, int64_t longest_prompt, int64_t sequences,
                                  bool quantize_cache, int64_t resume_points) {
  const GenerationPlan shape{.context = context,
                             .cache_blocks = sequences * ceil_div(context, kernel::kCacheBlockTokens),
                             .sequences = sequences,
                             .quantize_cache = quantize_cache,
                             .adapter_slots = runtime.request_adapter().rank > 0 ? 1 : 0,
                             .adapter_rank = runtime.request_adapter().rank,
                             .resume_points = resume_points};
  PlannedGeneration planned = plan_steps(runtime, shape, sequences * longest_prompt);
  planned.memory.advice += "a lower --max-tokens or --max-context, or a smaller model";
  return planned;
}

PlannedGeneration plan_conversation(Runtime& runtime, bool quantize_cache) {
  const bool asked = runtime.options().max_context > 0;
  for (int64_t context = asked ? runtime.max_context() : std::min<int64_t>(runtime.max_context(), 16384);;
       context /= 2) {
    PlannedGeneration planned =
        plan_generation(runtime, context, context, 1, quantize_cache, kConversationResumePoints);
    if (asked || (planned.memory.fits() && !planned.memory.spreads()) || context <= 2048) return planned;
  }
}

int64_t longest_context(Runtime& runtime, bool may_spread, bool quantize_cache, int64_t resume_points) {
  int64_t fitting = 0;
  for (int64_t too_long = runtime.max_context() + 1; too_long - fitting > 1;) {
    const int64_t context = (fitting + too_long) / 2;
    const MemoryPlan memory = plan_generation(runtime, context, context, 1, quantize_cache, resume_points).memory;
    (memory.fits() && (may_spread || !memory.spreads()) ? fitting : too_long) = context;
  }
  return fitting;
}

std::unique_ptr<Scheduler> start_scheduler(Runtime& runtime, const PlannedGeneration& planned,
                                           SchedulerOptions options) {
  planned.memory.require_fit();
  Group* group = runtime.options().pipeline;
  const std::string other_ranks = group != nullptr ? start_loading(runtime, planned.memory) : "";
  if (!options.identity.empty()) options.identity += runtime.source().identity() + other_ranks;
  options.check_adapter = [&runtime](const StoredAdapter& adapter) { runtime.check_base(adapter); };
  options.stages.group = group;
  for (const RankPlan& rank : planned.memory.ranks) options.stages.layers.push_back({rank.first_layer, rank.end_layer});
  auto scheduler =
      std::make_unique<Scheduler>(runtime.reserve(), runtime.model(), runtime.dtype(), planned.generation, options);
  runtime.load();
  scheduler->dry_run();
  if (group != nullptr) finish_loading(*group);
  return scheduler;
}

}  // namespace ferrule
