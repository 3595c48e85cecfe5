#include <iostream>
#include <iterator>
#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/shared_flags.h"
#include "core/error.h"

namespace ferrule::cli {
namespace {

std::string render(const std::filesystem::path& folder, const std::string& input) {
  const auto chat_template = ChatTemplate::load(folder);
  if (!chat_template) throw InputError("{} has no chat template", folder.string());
  Json request = parse_json(input, "standard input");
  if (request.is_array()) request = {{"messages", request}};
  if (!request.is_object() || !request.contains("messages"))
    throw InputError("standard input must be a JSON object with \"messages\"");
  // As in a request to a server, where a template's extras have a field of their own.
  if (const Json extras = request.value("chat_template_kwargs", Json()); extras.is_object()) request.update(extras);
  if (!request.contains("add_generation_prompt")) request["add_generation_prompt"] = true;
  return chat_template->render(request);
}

}  // namespace

void tokenizer(Invocation& call) {
  std::string action;
  std::string model;
  bool special_tokens = true;
  call.flags.choice("action", {"encode", "render"}, "Text to ids, or a chat request in JSON to its prompt",
                    [&](const std::string& name) { action = name; });
  call.flags.text("-m,--model", "DIR|ID", model, "A folder or a hub id");
  call.flags.toggle("--no-special-tokens", special_tokens, "Add no BOS or the like when encoding", false);
  if (!call.parse()) return;
  require(action, "an action, encode or render,");
  require(model, "--model");

  const auto folder = resolve_model(model, ModelFiles::Description, download_bar());
  const std::string input(std::istreambuf_iterator<char>(std::cin), {});
  if (os::stop_requested()) throw Interrupted("stopped");
  if (action == "render") {
    const std::string text = render(folder, input);
    print(call.json ? json_text({{"text", text}}) + '\n' : text);
    return;
  }
  const Json ids = Tokenizer::load(folder).encode(input, special_tokens);
  print_json(call.json ? Json{{"ids", ids}} : ids);
}

}  // namespace ferrule::cli
