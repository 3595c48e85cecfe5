#pragma once

#include "plan/runtime.h"
#include "ranks/hosts.h"
#include "settings/table.h"

namespace ferrule {

// What a job does with ranks: split its model over them, train a copy on each, or nothing.
enum class RankUse : uint8_t { Pipeline, Replicas, None };

// --hosts, --hostfile, --ranks and --nodes.
struct RankOptions {
  std::vector<std::string> hosts;
  std::string hostfile;
  std::optional<int64_t> count;
  std::vector<std::string> nodes;

  int sources() const;
  // The ranks to start, in order. None if the job is one process on this machine.
  std::vector<RankSpec> ranks() const;
};

void add_rank_settings(settings::Table& table, RankOptions& options, RankUse use, bool plan_only);
// For a job that does have ranks. Throws InputError for a setting that they cannot honour, and turns offload off where
// the model is split.
void check_rank_use(const settings::Table& table, RankUse use, ModelOptions& model);
// For the library and recipes, which start no ranks.
void require_one_process(const RankOptions& options);

}  // namespace ferrule
