#pragma once

#include "generate/generation_plan.h"
#include "plan/runtime.h"

// What rank 0 and the later ranks say to each other while a split model is planned and loaded.
namespace ferrule {

// What a rank would need for some layers, and what it has.
struct Offer {
  std::vector<PoolPlan> pools;
  std::string advice;
  std::vector<std::string> lacking;  // see lacking_files()
  std::string hardware;              // equal where speeds should be
  double bytes_per_s = 0;

  void fields(auto& io) { io(pools, advice, lacking, hardware, bytes_per_s); }
};

// Has each rank, or each described machine, plan its span. It is what they load, unless they are asked again.
std::vector<Offer> collect_offers(Runtime& runtime, const std::vector<LayerSpan>& spans, const GenerationPlan& shape);

// Has all ranks open their files, after which the later ones go on to load. Returns the identity of their weights.
std::string start_loading(Runtime& runtime, const MemoryPlan& plan);
void finish_loading(Group& group);

// All that a later rank does. It throws GroupEnded once rank 0 is done.
[[noreturn]] void follow_generation(ModelOptions options);

}  // namespace ferrule
