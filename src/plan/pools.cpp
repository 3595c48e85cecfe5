#include "plan/pools.h"

#include <algorithm>

#include "core/log.h"

namespace ferrule {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
// The heap's growth while a job runs: batches, the tape, lists of calls, the report.
constexpr size_t kHostSlack = 16 * kMiB;
// What the libraries and driver of a GPU with an address space of its own come to hold on the host as kernels load.
constexpr size_t kGpuHostLibraries = 512 * kMiB;
constexpr const char* kProgram = "program and data";

// A GPU that draws from the CPU's pool.
bool shares_ram(const DeviceInfo& info) { return info.uses_host_pool() && info.name != kHostPool; }

// Each arena is one allocation. If one is too large for that, the budget falls short by the excess, so that the
// planner shrinks or offloads as it does for any other shortage.
void bound_by_largest_allocation(PoolPlan& plan, const Workspace& workspace, const DeviceInfo& info) {
  const Arena& largest = *std::ranges::max_element(workspace.arenas(), {}, &Arena::peak);
  if (info.largest_allocation == 0 || largest.peak() <= info.largest_allocation) return;
  const size_t budget = plan.peak() - (largest.peak() - info.largest_allocation);
  if (budget >= plan.budget) return;
  plan.budget = budget;
  plan.limited_by_flag = false;
  plan.oversized = format_text("the {} would take {}, but {} gives at most {} in one piece", largest.name(),
                               format_bytes(largest.peak()), info.name, format_bytes(info.largest_allocation));
}

}  // namespace

bool Pools::has(const std::string& memory_pool) const {
  return std::ranges::any_of(pools_, [&](const Pool& pool) { return pool.device->info().memory_pool == memory_pool; });
}

void Pools::add(std::unique_ptr<Device> device, bool computes) {
  if (!has(device->info().memory_pool)) pools_.push_back({std::move(device), computes});
}

void Pools::name_idle_limits() {
  for (const auto& [name, bytes] : limits_.by_pool()) {
    if (name.empty() || has(name)) continue;
    notice("--max-memory limits {}, which is not used; the job runs on {}", name, device().info().name);
  }
}

size_t Pools::free_bytes(const Device& device) const {
  const DeviceInfo& info = device.info();
  if (!info.uses_host_pool()) return device.available_bytes();
  // A GPU may have only a part of the RAM, as a Mac's does, and cannot tell how much of that other processes hold.
  const size_t unclaimed = info.total_bytes - std::min(info.total_bytes, limits_.set_aside(info.memory_pool));
  return std::min(device.available_bytes(), shares_ram(info) ? unclaimed : SIZE_MAX) / sharers_;
}

std::vector<Placement::Home> Pools::count() {
  if (!pools_.front().workspace) {
    os::trim_heap();
    name_idle_limits();
  }
  for (Pool& pool : pools_) {
    if (!pool.workspace) {
      pool.used = pool.device->used_bytes();
      pool.free = free_bytes(*pool.device);
    }
    pool.context.reset();
    pool.workspace.emplace(*pool.device);
  }
  return homes();
}

std::vector<Placement::Home> Pools::reserve() {
  for (Pool& pool : pools_) {
    pool.context.reset();
    pool.workspace = Workspace::reserve(pool.workspace.value());
  }
  return homes();
}

std::vector<Placement::Home> Pools::homes() {
  std::vector<Placement::Home> homes;
  for (Pool& pool : pools_) homes.push_back({&pool.context.emplace(*pool.workspace, compile_), pool.computes});
  return homes;
}

std::vector<PoolPlan> Pools::plans(size_t graph_calls) const {
  const DeviceInfo& main = pools_.front().device->info();
  std::vector<PoolPlan> plans;
  for (const Pool& pool : pools_) {
    const DeviceInfo& info = pool.device->info();
    // Some memory is left for the system and for allocators' rounding.
    PoolPlan plan{.name = info.memory_pool, .budget = pool.used + pool.free - std::min(pool.free / 32, 512 * kMiB)};
    const auto limit = limits_.of(info.memory_pool, pool.computes);
    plan.limited_by_flag = limit && *limit <= plan.budget;
    if (plan.limited_by_flag) plan.budget = *limit;

    for (const Arena& arena : pool.workspace->arenas()) plan.add(arena.name(), arena.peak());
    plan.add("kernel buffers", pool.workspace->temporary_bytes());
    if (plans.empty()) plan.add("graphs", graph_calls * main.bytes_per_captured_kernel);
    plan.add(kProgram, pool.used + (pool.computes ? info.reserve_bytes : 0));
    if (info.uses_host_pool()) plan.add(kProgram, staging_bytes(main, threads_) + kHostSlack);
    for (const auto& [part, bytes] : host_parts_) plan.add(part, info.uses_host_pool() ? bytes : 0);
    if (info.uses_host_pool() && !main.host_addressable) {
      plan.add(kProgram, kGpuHostLibraries);
      plan.add("graphs", graph_calls * (sizeof(Kernel) + main.bytes_per_captured_kernel));
    }
    if (shares_ram(info)) plan.sharer = info.name;
    bound_by_largest_allocation(plan, *pool.workspace, info);
    plans.push_back(std::move(plan));
  }
  return plans;
}

}  // namespace ferrule
