#include "engine/memory_plan.h"

#include <algorithm>

#include "core/log.h"

namespace ferrule {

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

bool MemoryPlan::fits() const { return std::ranges::all_of(pools, &PoolPlan::fits); }

bool MemoryPlan::spreads() const {
  return std::ranges::any_of(placement, [&](const PlacedBlocks& blocks) { return blocks.home != pools.front().name; });
}

void MemoryPlan::require_fit() const {
  const auto pool = std::ranges::find_if_not(pools, &PoolPlan::fits);
  if (pool == pools.end()) {
    for (const auto& [name, home, bytes] : placement) {
      if (home != pools.front().name)
        notice("Offloaded to {} for lack of memory on {}: {} ({})", home, pools.front().name, name,
               format_bytes(bytes));
    }
    return;
  }
  std::string parts;
  for (const auto& [part, bytes] : pool->parts)
    parts += format_text("{}{} {}", parts.empty() ? "" : ", ", part, format_bytes(bytes));
  throw MemoryError(
      format_text("the job needs {} on {} even with {}{}, but {} {} ({}). {}, or try {}", format_bytes(pool->peak()),
                  pool->name, choices, spreads() ? " and weights offloaded" : "",
                  pool->limited_by_flag ? "--max-memory allows" : "the free memory there is",
                  format_bytes(pool->budget), parts, pool->limited_by_flag ? "Raise --max-memory" : "Free some",
                  advice),
      pool->peak(), pool->budget);
}

std::string MemoryPlan::summary() const {
  const PoolPlan& pool = pools.front();
  return format_text("{} of {} on {}, with {}", format_bytes(pool.peak()), format_bytes(pool.budget), pool.name,
                     choices);
}

}  // namespace ferrule
