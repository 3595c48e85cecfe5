#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/shared_flags.h"

namespace ferrule::cli {

void download(Invocation& call) {
  std::string model;
  std::string revision;
  call.flags.text("id,-m,--model", "ID", model, "A hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct");
  call.flags.text("--revision", "NAME", revision, "A branch, tag or commit (main)");
  if (!call.parse()) return;
  require(model, "a hub id");
  const std::string folder =
      resolve_model(revision.empty() ? model : model + '@' + revision, ModelFiles::All, download_bar());
  print((call.json ? json_text({{"path", folder}}) : folder) + '\n');
}

}  // namespace ferrule::cli
