#include "placement/adapter_targets.h"

#include <algorithm>
#include <set>

#include "checkpoint/expert_names.h"
#include "core/error.h"

namespace ferrule {
namespace {

using Kind = LinearTraits::Kind;

struct Targets {
  std::set<std::string> modules;
  std::set<std::string> parameters;
};

std::string leaf_of(const std::string& module) { return module.substr(module.rfind('.') + 1); }
std::string parent_of(const std::string& module) { return module.substr(0, module.rfind('.')); }

// To PEFT these names alone mean the routed experts too.
bool is_mlp_name(const std::string& name) { return name == "gate_proj" || name == "up_proj" || name == "down_proj"; }

std::string short_name(const Model& model, const std::string& module) {
  const std::string leaf = leaf_of(module);
  return is_mlp_name(leaf) && !model.experts().empty() ? leaf_of(parent_of(module)) + '.' + leaf : leaf;
}

void add_usual(const Model& model, bool all, Targets& targets) {
  for (const Linear& linear : model.linears()) {
    for (const auto& [module, outputs] : linear.projections()) {
      if (linear.kind() == Kind::Projection || (all && linear.kind() == Kind::Minor))
        targets.modules.insert(short_name(model, module));
      if (all && linear.kind() == Kind::Router) targets.parameters.insert(leaf_of(module) + ".weight");
    }
  }
  if (!all || model.experts().empty()) return;
  for (const Experts::Projection& projection : model.experts().front().projections())
    targets.parameters.insert(leaf_of(projection.module));
}

// Each returns whether the name picks anything.
bool add_linears(const Model& model, const std::string& name, Targets& targets) {
  bool found = false;
  for (const Linear& linear : model.linears()) {
    for (const auto& [module, outputs] : linear.projections()) {
      if (!is_target(module, name)) continue;
      if (linear.kind() == Kind::Frozen)
        throw InputError("the target module '{}' is part of an indexer, which no gradient reaches; leave it out", name);
      found = true;
      if (linear.kind() == Kind::Router) {
        targets.parameters.insert(name + ".weight");
      } else {
        targets.modules.insert(is_mlp_name(name) ? short_name(model, module) : name);
      }
    }
  }
  return found;
}

bool add_experts(const Model& model, const std::string& name, Targets& targets) {
  const auto alone = ExpertModule::parse("mlp.experts.0." + name);
  bool found = false;
  for (const Experts& experts : model.experts()) {
    for (const Experts::Projection& projection : experts.projections()) {
      const std::string& module = projection.module;
      if (is_target(module, name)) {
        targets.parameters.insert(name);
      } else if (is_target(parent_of(module), name)) {
        targets.parameters.insert(name + '.' + leaf_of(module));
      } else if (alone && leaf_of(module) == leaf_of(alone->fused())) {
        targets.parameters.insert(leaf_of(module));
      } else {
        continue;
      }
      found = true;
    }
  }
  return found;
}

void require_gate_with_up(const std::vector<std::string>& names) {
  for (const auto& [gate, up] : {std::pair("gate_proj", "up_proj"), std::pair("w1", "w3")}) {
    if ((std::ranges::count(names, gate) > 0) == (std::ranges::count(names, up) > 0)) continue;
    throw InputError(
        "an expert's {0} and {1} share one adapter, so target both or neither; names such as mlp.{0} and "
        "shared_experts.{0} leave the routed experts out",
        gate, up);
  }
}

}  // namespace

void set_targets(const Model& model, const std::vector<std::string>& names, AdapterConfig& config) {
  Targets targets;
  if (names.empty()) add_usual(model, false, targets);
  if (std::ranges::any_of(model.experts(), &Experts::has_gate)) require_gate_with_up(names);
  for (const std::string& name : names) {
    if (name == "all-linear") {
      add_usual(model, true, targets);
      continue;
    }
    const bool is_linear = add_linears(model, name, targets);
    if (!add_experts(model, name, targets) && !is_linear) {
      throw InputError("the target module '{}' is none of this model's projections, which have names such as {}", name,
                       model.linears().front().projections().front().module);
    }
  }
  config.target_modules.assign(targets.modules.begin(), targets.modules.end());
  config.target_parameters.assign(targets.parameters.begin(), targets.parameters.end());
}

}  // namespace ferrule
