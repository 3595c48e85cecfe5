#include "plan/split_ranks.h"

#include <algorithm>

#include "core/log.h"
#include "generate/later_stage.h"
#include "generate/pipeline.h"
#include "plan/split_files.h"
#include "ranks/group.h"

namespace ferrule {
namespace {

struct Question {
  LayerSpan layers;
  GenerationPlan shape;
};
struct LoadOrder {};
using Order = std::variant<Question, LoadOrder>;
struct Loaded {};

size_t part_of(const PoolPlan& pool, std::string_view name) {
  const auto part = std::ranges::find_if(pool.parts, [&](const auto& entry) { return entry.first == name; });
  return part == pool.parts.end() ? 0 : part->second;
}

// A described machine is one pool, with the parts that this machine's kind of device would have.
PoolPlan on_node(const std::vector<PoolPlan>& pools, const DescribedNode& node) {
  PoolPlan pool{.name = pools.front().name, .budget = node.budget, .sharer = pools.front().sharer};
  for (const PoolPlan& own : std::span(pools).first(node.shares_ram ? pools.size() : 1)) {
    for (const auto& [part, bytes] : own.parts) pool.add(part, bytes);
  }
  if (node.shares_ram) {
    pool.name = kHostPool;
    pool.sharer = "the GPU";
  }
  return pool;
}

Offer make_offer(Runtime& runtime, const Question& question, size_t ranks) {
  runtime.keep_only(question.layers);
  runtime.expect_on_host(
      "messages", Group::kHostBytes + Pipeline::message_bytes(runtime.model(), runtime.dtype(), question.shape, ranks));
  const auto dry_run = [&](Context& counted, size_t) {
    return StepRunner(counted, runtime.model(), runtime.dtype(), question.shape).dry_run();
  };
  MemoryPlan plan = runtime.choose(1, dry_run, Runtime::Spread::Never).memory;
  Offer offer{std::move(plan.pools), plan.advice, lacking_files(runtime),
              format_text("{} {}", runtime.device().info().description, runtime.threads())};
  if (runtime.options().pipeline == nullptr) return offer;
  // Larger than caches, but never so large that it is the rank's peak.
  const PoolPlan& pool = offer.pools.front();
  const size_t unused = pool.budget - std::min(pool.budget, runtime.device().used_bytes());
  offer.bytes_per_s = runtime.bytes_per_s(std::min({size_t{256} << 20, unused / 2, part_of(pool, "weights") / ranks}));
  return offer;
}

}  // namespace

std::vector<Offer> collect_offers(Runtime& runtime, const std::vector<LayerSpan>& spans, const GenerationPlan& shape) {
  Group* group = runtime.options().pipeline;
  const int ranks = static_cast<int>(spans.size());
  if (group != nullptr && !runtime.has_met_ranks()) runtime.link_gpus(*group, LinkedGpus::Use::Neighbours);
  for (int rank = 1; rank < ranks && group != nullptr; ++rank) group->send(rank, Order(Question{spans[rank], shape}));
  std::vector<Offer> offers;
  for (int rank = 0; rank < ranks; ++rank) {
    offers.push_back(rank == 0 || group == nullptr ? make_offer(runtime, {spans[rank], shape}, spans.size())
                                                   : group->receive<Offer>(rank, Group::Wait::Stoppable));
    if (group != nullptr) continue;
    PoolPlan pool = on_node(offers.back().pools, runtime.options().described_nodes[rank]);
    if (rank > 0) std::erase_if(pool.parts, [](const auto& part) { return part.first == kPrefixCachePart; });
    offers.back().pools = {std::move(pool)};
  }
  return offers;
}

std::string start_loading(Runtime& runtime, const MemoryPlan& plan) {
  Group& group = *runtime.options().pipeline;
  for (int rank = 0; rank < group.size(); ++rank) {
    const PoolPlan& pool = plan.ranks[rank].pools.front();
    notice("{} has {}, in {} of {} on {}", group.name_of(rank), plan.ranks[rank].layers(), format_bytes(pool.peak()),
           format_bytes(pool.budget), pool.title());
  }
  group.send_to_all(Order(LoadOrder{}));
  attach_own_files(runtime);
  runtime.check_own_adapter();
  std::string identities;
  for (int rank = 1; rank < group.size(); ++rank)
    identities += group.receive<std::string>(rank, Group::Wait::Stoppable);
  return identities;
}

void finish_loading(Group& group) {
  for (int rank = 1; rank < group.size(); ++rank) group.receive<Loaded>(rank, Group::Wait::Stoppable);
}

void follow_generation(ModelOptions options) {
  Group& group = *options.pipeline;
  options.on_download = nullptr;
  std::optional<Config> config = adopt_model(group, options);
  Runtime runtime(std::move(options), std::move(config));
  runtime.open_adapter();
  runtime.link_gpus(group, LinkedGpus::Use::Neighbours);
  GenerationPlan shape;
  for (Order order; std::holds_alternative<Question>(order = group.receive<Order>(0, Group::Wait::Idle));) {
    shape = std::get<Question>(order).shape;
    group.send(0, make_offer(runtime, std::get<Question>(order), group.size()));
  }
  attach_own_files(runtime);
  group.send(0, format_text("\n{} {}", runtime.device().info().backend(), runtime.source().identity()));
  LaterStage stage(group, runtime.reserve(), runtime.model(), runtime.dtype(), shape);
  runtime.load();
  stage.dry_run();
  group.send(0, Loaded{});
  stage.obey();
}

}  // namespace ferrule
