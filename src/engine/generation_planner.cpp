#include "engine/generation_planner.h"

#include <algorithm>

#include "core/error.h"

namespace ferrule {

PlannedGeneration plan_generation(Runtime& runtime, int64_t context, int64_t longest_prompt) {
  constexpr int64_t kSmallestChunk = 16;
  const int64_t useful_chunk = runtime.device().info().host_memory ? 1024 : 4096;
  PlannedGeneration planned{.generation = {context, std::clamp<int64_t>(longest_prompt, 1, useful_chunk)}};
  for (int64_t& chunk = planned.generation.prefill_chunk;; chunk /= 2) {
    planned.memory = runtime.measure(
        [&](Context& counted) { Generator(counted, runtime.model(), runtime.dtype(), planned.generation).rehearse(); });
    if (planned.memory.fits() || chunk <= kSmallestChunk) break;
  }
  planned.memory.choices =
      format_text("prefill chunks of {} tokens in a context of {}", planned.generation.prefill_chunk, context);
  planned.memory.advice = format_text("try {}a lower --max-tokens or --max-context, or a smaller model",
                                      runtime.dtype() == DType::F32 ? "--dtype bfloat16, " : "");
  return planned;
}

}  // namespace ferrule
