#include "plan/split_planner.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "plan/layer_split.h"
#include "plan/speed_probe.h"
#include "plan/split_ranks.h"
#include "ranks/group.h"
#include "ranks/hosts.h"

namespace ferrule {
namespace {

std::vector<std::string> hosts_of(const ModelOptions& options) {
  if (options.pipeline != nullptr) return options.pipeline->hosts();
  std::vector<std::string> hosts;
  while (hosts.size() < options.described_nodes.size()) hosts.push_back(format_text("node {}", hosts.size() + 1));
  return hosts;
}

// Each layer's weights, KV cache and adapters. Work is the bytes that a token reads, the head's with the last layer.
std::vector<LayerCost> layer_costs(Runtime& runtime, const GenerationPlan& shape, bool with_head) {
  const Model& model = runtime.model();
  std::vector<LayerCost> costs(model.layer_count());
  for (const Parameter& parameter : model.parameters()) {
    const auto layer = parameter.owner.layer_index();
    const size_t bytes = frozen_bytes(parameter);
    if (layer) costs[*layer].bytes += bytes;
    if (layer || with_head)
      costs[layer.value_or(costs.size() - 1)].work +=
          share_read_for_a_token(model, parameter) * static_cast<double>(bytes);
  }
  const std::vector<StateGroup> groups = shape.groups(model.states(), runtime.dtype());
  for (const MixerState& state : model.states())
    costs[state.layer].bytes +=
        groups[group_of(state, groups)].blocks * block_bytes_of(state, shape.cache_type(runtime.dtype()));
  const size_t adapter_bytes = shape.adapter_slots * shape.adapter_rank * size_of(runtime.dtype());
  for (const Linear& linear : model.linears()) {
    for (const auto& [module, outputs] : linear.projections()) {
      if (const auto layer = linear.owner().layer_index())
        costs[*layer].bytes += adapter_bytes * (linear.inputs() + outputs);
    }
  }
  return costs;
}

LayerCost sum_of(const std::vector<LayerCost>& costs, LayerSpan span) {
  LayerCost sum;
  for (size_t layer = span.first; layer < span.end; ++layer)
    sum = {sum.bytes + costs[layer].bytes, sum.work + costs[layer].work};
  return sum;
}

// Like machines get one speed, so that noise does not move the split from run to run.
double speed_of(const std::vector<Offer>& offers, const std::vector<std::string>& hosts, size_t rank) {
  const Offer& own = offers[rank];
  if (own.bytes_per_s == 0) return 1;
  for (size_t other = 0; other < rank; ++other) {
    const bool close = std::abs(std::log2(own.bytes_per_s / offers[other].bytes_per_s)) < 0.4;
    if (offers[other].hardware == own.hardware && (close || hosts[other] == hosts[rank]))
      return speed_of(offers, hosts, other);
  }
  return own.bytes_per_s;
}

[[noreturn]] void refuse_files(const std::vector<Offer>& offers, const std::vector<std::string>& hosts) {
  std::string lacks;
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    const auto& lacking = offers[rank].lacking;
    const auto file = std::ranges::find_if_not(lacking, &std::string::empty);
    if (file == lacking.end()) continue;
    lacks += format_text("; {} lacks {}, for layer {}", rank_name(static_cast<int>(rank), hosts[rank]), *file,
                         file - lacking.begin());
  }
  throw InputError("no split of the layers gives each rank only those whose files it has{}", lacks);
}

}  // namespace

Runtime::Choice choose_split(Runtime& runtime, GenerationPlan shape, std::span<const int64_t> step_sizes) {
  const std::vector<std::string> hosts = hosts_of(runtime.options());
  const size_t layers = runtime.model().layer_count();
  if (hosts.size() > layers) throw InputError("the model has {} layers, too few for {} ranks", layers, hosts.size());
  // A rank's plan for the most layers that it could get, less those layers, is what it needs beside any of them.
  std::vector<LayerSpan> widest;
  for (size_t rank = 0; rank < hosts.size(); ++rank) widest.push_back({rank, layers - (hosts.size() - 1 - rank)});

  for (size_t way = 0;; ++way) {
    shape.step_tokens = step_sizes[way];
    // The stages of one sequence overlap only during its prompt, of which the head sees one token.
    const std::vector<LayerCost> costs = layer_costs(runtime, shape, shape.sequences > 1);
    const std::vector<Offer> offers = collect_offers(runtime, widest, shape);
    std::vector<StageRoom> rooms;
    for (size_t rank = 0; rank < hosts.size(); ++rank) {
      const PoolPlan& pool = offers[rank].pools.front();
      const auto room =
          static_cast<int64_t>(pool.budget + sum_of(costs, widest[rank]).bytes) - static_cast<int64_t>(pool.peak());
      rooms.push_back({room, speed_of(offers, hosts, rank)});
      for (const std::string& file : offers[rank].lacking) rooms.back().barred.push_back(!file.empty());
    }
    const auto spans = split_layers(costs, rooms);
    if (!spans) refuse_files(offers, hosts);
    const bool last_way = way + 1 == step_sizes.size();
    const auto fits = [&](size_t rank) {
      return std::cmp_less_equal(sum_of(costs, spans->at(rank)).bytes, rooms[rank].bytes);
    };
    if (!last_way && !std::ranges::all_of(std::views::iota(size_t{0}, hosts.size()), fits)) continue;

    const std::vector<LayerCost> reads = layer_costs(runtime, shape, true);
    MemoryPlan plan;
    for (Offer& offer : collect_offers(runtime, *spans, shape)) {
      const LayerSpan span = spans->at(plan.ranks.size());
      plan.ranks.push_back({hosts[plan.ranks.size()], span.first, span.end, std::move(offer.pools),
                            static_cast<size_t>(sum_of(reads, span).work), offer.bytes_per_s});
      if (!offer.advice.empty()) plan.advice = offer.advice;
    }
    plan.pools = plan.ranks.front().pools;
    if (last_way || plan.fits()) return {way, std::move(plan)};
  }
}

}  // namespace ferrule
