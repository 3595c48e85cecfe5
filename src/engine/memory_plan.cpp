#include "engine/memory_plan.h"

#include <algorithm>

#include "core/error.h"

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

void MemoryPlan::require_fit() const {
  const auto pool = std::ranges::find_if_not(pools, &PoolPlan::fits);
  if (pool == pools.end()) return;
  std::string parts;
  for (const auto& [part, bytes] : pool->parts)
    parts += format_text("{}{} {}", parts.empty() ? "" : ", ", part, format_bytes(bytes));
  throw MemoryError(
      format_text("the job needs {} on {} even with {}, but {} {} ({}). {}, or {}", format_bytes(pool->peak()),
                  pool->name, choices, pool->limited_by_flag ? "--max-memory allows" : "the free memory there is",
                  format_bytes(pool->budget), parts, pool->limited_by_flag ? "Raise --max-memory" : "Free some memory",
                  advice),
      pool->peak(), pool->budget);
}

std::string MemoryPlan::summary() const {
  const PoolPlan& pool = pools.front();
  return format_text("{} of {} on {}, with {}", format_bytes(pool.peak()), format_bytes(pool.budget), pool.name,
                     choices);
}

}  // namespace ferrule
