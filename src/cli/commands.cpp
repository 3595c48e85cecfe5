#include "cli/commands.h"

#include "cli/console.h"
#include "plan/runtime.h"
#include "settings/command_line.h"

namespace ferrule::cli {

bool Invocation::parse(settings::Table& table) {
  table.group("Options", settings::Changes::Nothing);
  table.toggle("--json", json, "Print the result, or the error, as one JSON object");
  const std::optional<std::string> help = parse_flags(table, arguments, command, summary);
  if (help) print(*help);
  return !help;
}

void Invocation::prepare(ModelOptions& model) const {
  model.plan_only = plan_only;
  model.on_download = show_download;
}

}  // namespace ferrule::cli
