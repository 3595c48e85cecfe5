#pragma once

#include "cli/commands.h"
#include "jobs/tables/ranks.h"
#include "ranks/reports.h"

namespace ferrule::cli {

// What --hosts, --hostfile, --ranks and --nodes mean for this process, once they are parsed.
struct RankLaunch {
  const Invocation& call;
  const settings::Table& table;
  const RankOptions& options;
  RankUse use;
  ModelOptions& model;

  // The ranks to start, if any. It gives the model's options the first one's folder.
  Assignment assignment() const;
  // True if ranks have run the command, and their failure is thrown. In a rank it fits the model's options to that,
  // and a later stage of a pipeline does not return.
  bool run_elsewhere() const;
  // Null unless this process is a rank.
  Group* group() const;
};

}  // namespace ferrule::cli
