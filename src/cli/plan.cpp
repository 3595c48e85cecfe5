#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"
#include "engine/memory_plan.h"

namespace ferrule::cli {

void print_plan(const MemoryPlan& plan, bool json, std::optional<int64_t> longest_context) {
  Json result = {{"fits", plan.fits()}, {"choices", plan.choices}};
  std::string text;
  for (const PoolPlan& pool : plan.pools) {
    result["peak_bytes"][pool.name] = pool.peak();
    result["available_bytes"][pool.name] = pool.budget;
    text += pool.name + '\n';
    for (const auto& [part, bytes] : pool.parts) {
      result["parts"][pool.name][part] = bytes;
      text += format_text("  {:<18}{:>12}\n", part, format_bytes(bytes));
    }
    text += format_text("  {:<18}{:>12} of {}\n", "in all", format_bytes(pool.peak()), format_bytes(pool.budget));
  }
  for (const auto& [name, home, bytes] : plan.placement) {
    result["placement"].push_back({{"part", name}, {"device", home}, {"bytes", bytes}});
    text += format_text("{:<20}{:>12} on {}\n", name, format_bytes(bytes), home);
  }
  if (longest_context) {
    result["max_context"] = *longest_context;
    text += format_text("The longest context that fits is {} tokens.\n", *longest_context);
  }
  if (json) {
    print_json(result);
  } else if (plan.fits()) {
    print(format_text("{}It fits, with {}.\n", text, plan.choices));
  } else {
    print(format_text("{}It does not fit, even with {}; try {}.\n", text, plan.choices, plan.advice));
  }
}

}  // namespace ferrule::cli
