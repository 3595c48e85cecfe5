#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/console.h"
#include "hub/hub.h"

namespace ferrule::cli {

void download(Invocation& call) {
  std::string model;
  std::string revision;
  settings::Table table;
  table.text("id,-m,--model", "ID", model, "A hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct");
  table.text("--revision", "NAME", revision, "A branch, tag or commit").by_default("main");
  if (!call.parse(table)) return;
  settings::require(model, "a hub id");
  const std::string folder =
      resolve_model(revision.empty() ? model : model + '@' + revision, ModelFiles::All, show_download);
  print((call.json ? json_text({{"path", folder}}) : folder) + '\n');
}

}  // namespace ferrule::cli
