#include "plan/memory_plan.h"

#include <algorithm>

#include "core/log.h"
#include "ranks/hosts.h"

namespace ferrule {
namespace {

std::string listed_parts(const PoolPlan& pool) {
  std::string parts;
  for (const auto& [part, bytes] : pool.parts)
    parts += format_text("{}{} {}", parts.empty() ? "" : ", ", part, format_bytes(bytes));
  return parts;
}

std::vector<PoolPlan> pools_of(const MemoryPlan& plan, size_t rank) {
  return rank == 0 ? plan.pools : plan.ranks[rank].pools;
}

[[noreturn]] void refuse_split(const MemoryPlan& plan) {
  std::string shortages;
  size_t needed = 0;
  for (size_t rank = 0; rank < plan.ranks.size(); ++rank) {
    for (const PoolPlan& pool : pools_of(plan, rank)) {
      needed += pool.peak();
      if (pool.fits()) continue;
      shortages += format_text("; {} would need {} on {} for {}, but has {} ({})",
                               rank_name(static_cast<int>(rank), plan.ranks[rank].host), format_bytes(pool.peak()),
                               pool.title(), plan.ranks[rank].layers(), format_bytes(pool.budget), listed_parts(pool));
    }
  }
  throw MemoryError(
      format_text("the job is {} short on its {} rank{}, even with the best split and {}{}. Add a machine or "
                  "memory, or try {}",
                  format_bytes(plan.missing_bytes()), plan.ranks.size(), plan.ranks.size() > 1 ? "s" : "", plan.choices,
                  shortages, plan.advice),
      needed, needed - plan.missing_bytes());
}

}  // namespace

std::string RankPlan::layers() const {
  if (end_layer == first_layer + 1) return format_text("layer {}", first_layer);
  return format_text("layers {} to {}", first_layer, end_layer - 1);
}

void PoolPlan::add(const std::string& part, size_t bytes) {
  if (bytes == 0) return;
  const auto known = std::ranges::find_if(parts, [&](const auto& entry) { return entry.first == part; });
  if (known != parts.end()) {
    known->second += bytes;
  } else {
    parts.emplace_back(part, bytes);
  }
}

size_t PoolPlan::peak() const {
  size_t total = 0;
  for (const auto& [part, bytes] : parts) total += bytes;
  return total;
}

size_t MemoryPlan::missing_bytes() const {
  size_t missing = 0;
  for (size_t rank = 0; rank < std::max<size_t>(1, ranks.size()); ++rank) {
    for (const PoolPlan& pool : pools_of(*this, rank)) missing += pool.fits() ? 0 : pool.peak() - pool.budget;
  }
  return missing;
}

bool MemoryPlan::spreads() const {
  return std::ranges::any_of(placement, [&](const PlacedBlocks& blocks) { return blocks.home != pools.front().name; });
}

void MemoryPlan::require_fit() const {
  if (!ranks.empty() && !fits()) refuse_split(*this);
  const auto pool = std::ranges::find_if_not(pools, &PoolPlan::fits);
  if (pool == pools.end()) {
    for (const auto& [name, home, bytes] : placement) {
      if (home != pools.front().name)
        notice("Offloaded to {} for lack of memory on {}: {} ({})", home, pools.front().device(), name,
               format_bytes(bytes));
    }
    return;
  }
  if (!pool->oversized.empty()) {
    throw MemoryError(format_text("even with {}, {}. Try {}", choices, pool->oversized, advice), pool->peak(),
                      pool->budget);
  }
  throw MemoryError(
      format_text("the job needs {} on {} even with {}{}, but {} {} ({}). {}, or try {}", format_bytes(pool->peak()),
                  pool->title(), choices, spreads() ? " and weights offloaded" : "",
                  pool->limited_by_flag ? "--max-memory allows" : "the free memory there is",
                  format_bytes(pool->budget), listed_parts(*pool),
                  pool->limited_by_flag ? "Raise --max-memory" : "Free some", advice),
      pool->peak(), pool->budget);
}

std::string MemoryPlan::summary() const {
  const PoolPlan& pool = pools.front();
  return format_text("{} of {} on {}, with {}", format_bytes(pool.peak()), format_bytes(pool.budget), pool.title(),
                     choices);
}

}  // namespace ferrule
