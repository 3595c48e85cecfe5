#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"
#include "jobs/disk_plan.h"
#include "plan/memory_plan.h"
#include "ranks/hosts.h"

namespace ferrule::cli {
namespace {

// Returns the same as text.
std::string describe_pools(const std::vector<PoolPlan>& pools, Json& result) {
  std::string text;
  for (const PoolPlan& pool : pools) {
    result["peak_bytes"][pool.name] = pool.peak();
    result["available_bytes"][pool.name] = pool.budget;
    text += pool.title() + '\n';
    for (const auto& [part, bytes] : pool.parts) {
      result["parts"][pool.name][part] = bytes;
      text += format_text("  {:<18}{:>12}\n", part, format_bytes(bytes));
    }
    text += format_text("  {:<18}{:>12} of {}\n", "in all", format_bytes(pool.peak()), format_bytes(pool.budget));
    if (!pool.oversized.empty()) text += format_text("  That is so low since {}.\n", pool.oversized);
  }
  return text;
}

std::string describe_ranks(const MemoryPlan& plan, Json& result) {
  std::string text;
  for (int index = 0; index < std::ssize(plan.ranks); ++index) {
    const RankPlan& rank = plan.ranks[index];
    Json own = {{"rank", index},
                {"host", rank.host},
                {"first_layer", rank.first_layer},
                {"last_layer", rank.end_layer - 1},
                {"read_bytes_per_token", rank.read_bytes},
                {"bytes_per_s", rank.bytes_per_s > 0 ? Json(rank.bytes_per_s) : Json()}};
    const std::string speed = rank.bytes_per_s > 0 ? format_text(" at {:.1f} GB/s", rank.bytes_per_s / 1e9) : "";
    text +=
        format_text("{}: {}, of which a token reads {}{}, on {}", rank_name(index, rank.host), rank.layers(),
                    format_bytes(rank.read_bytes), speed, describe_pools(index == 0 ? plan.pools : rank.pools, own));
    result["ranks"].push_back(own);
  }
  return text;
}

std::string describe_disk(const DiskPlan& disk, Json& result) {
  result["fits"] = result["fits"].get<bool>() && disk.fits();
  result["missing_bytes"] = result["missing_bytes"].get<uint64_t>() + disk.missing_bytes();
  result["disk"] = {{"result_bytes", disk.result_bytes},
                    {"checkpoint_bytes", disk.checkpoint_bytes},
                    {"checkpoints", disk.checkpoints},
                    {"wanted_bytes", disk.wanted_bytes()},
                    {"available_bytes", disk.available_bytes}};
  constexpr const char* kRow = "  {:<18}{:>12}\n";
  return format_text("disk, for {}\n", disk.folder) + format_text(kRow, "result", format_bytes(disk.result_bytes)) +
         format_text(kRow, format_text("{} checkpoint{}", disk.checkpoints, disk.checkpoints == 1 ? "" : "s"),
                     format_bytes(disk.checkpoint_bytes * disk.checkpoints)) +
         format_text("  {:<18}{:>12} of {}\n", "in all", format_bytes(disk.wanted_bytes()),
                     format_bytes(disk.available_bytes));
}

}  // namespace

void print_plan(const MemoryPlan& plan, bool json, std::optional<int64_t> longest_context, const DiskPlan* disk) {
  Json result = {{"fits", plan.fits()}, {"missing_bytes", plan.missing_bytes()}, {"choices", plan.choices}};
  std::string text = describe_pools(plan.pools, result);
  if (!plan.ranks.empty()) text = describe_ranks(plan, result);
  for (const auto& [name, home, bytes] : plan.placement) {
    result["placement"].push_back({{"part", name}, {"device", home}, {"bytes", bytes}});
    text += format_text("{:<20}{:>12} on {}\n", name, format_bytes(bytes),
                        home == plan.pools.front().name ? plan.pools.front().device() : home);
  }
  if (longest_context) {
    result["max_context"] = *longest_context;
    text += format_text("The longest context that fits is {} tokens.\n", *longest_context);
  }
  if (disk != nullptr) text += describe_disk(*disk, result);
  const std::string shortage = disk != nullptr ? disk->shortage() : "";
  if (json) {
    print_json(result);
  } else if (plan.fits() && disk != nullptr && !disk->fits()) {
    print(format_text("{}It does not fit: {}.\n", text, shortage));
  } else if (plan.fits()) {
    print(format_text("{}It fits, with {}.{}\n", text, plan.choices, shortage.empty() ? "" : " But " + shortage + '.'));
  } else {
    print(format_text("{}It does not fit, by {}, even with {}; try {}.\n", text, format_bytes(plan.missing_bytes()),
                      plan.choices, plan.advice));
  }
}

}  // namespace ferrule::cli
