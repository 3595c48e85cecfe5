#include "engine/generation_planner.h"

#include <algorithm>

#include "core/error.h"

namespace ferrule {

PlannedGeneration plan_generation(Runtime& runtime, int64_t context, int64_t longest_prompt) {
  constexpr int64_t kSmallestChunk = 16;
  const int64_t useful_chunk = runtime.device().info().host_memory ? 1024 : 4096;
  std::vector<int64_t> chunks = {std::clamp<int64_t>(longest_prompt, 1, useful_chunk)};
  while (chunks.back() > kSmallestChunk) chunks.push_back(chunks.back() / 2);
  auto [way, memory] = runtime.choose(chunks.size(), [&](Context& counted, size_t index) {
    Generator(counted, runtime.model(), runtime.dtype(), {context, chunks[index]}).rehearse();
    return 1;
  });
  memory.choices = format_text("prefill chunks of {} tokens in a context of {}", chunks[way], context);
  memory.advice += format_text("{}a lower --max-tokens or --max-context, or a smaller model",
                               runtime.dtype() == DType::F32 ? "--dtype bfloat16, " : "");
  return {{context, chunks[way]}, memory};
}

int64_t longest_context(Runtime& runtime, bool may_spread) {
  int64_t fitting = 0;
  for (int64_t too_long = runtime.max_context() + 1; too_long - fitting > 1;) {
    const int64_t context = (fitting + too_long) / 2;
    const MemoryPlan memory = plan_generation(runtime, context, context).memory;
    (memory.fits() && (may_spread || !memory.spreads()) ? fitting : too_long) = context;
  }
  return fitting;
}

}  // namespace ferrule
