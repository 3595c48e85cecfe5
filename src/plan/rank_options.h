#pragma once

#include "plan/runtime.h"
#include "ranks/hosts.h"

namespace ferrule {

// Gives a rank its line of the hostfile, and its part of a machine that has several: of the cores, of the free
// memory, and a GPU of its own. `may_be_bound` says that a user's launcher may have given it its own cores already.
void fit_to_rank(ModelOptions& options, const Group& group, const RankSpec& spec, bool may_be_bound);

}  // namespace ferrule
