#include "workers/worker.h"

#include <cstdlib>

#include "cli/commands.h"

namespace ferrule::cli {

void worker(Invocation& call) {
  if (settings::Table table; call.parse(table)) workers::run_worker(os::join_parent(), std::_Exit);
}

}  // namespace ferrule::cli
