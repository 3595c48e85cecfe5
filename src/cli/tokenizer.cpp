#include <iostream>
#include <iterator>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"
#include "core/os.h"
#include "jobs/tokenizer_job.h"
#include "text/chat_template.h"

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

void train(const TokenizerOptions& options, bool json) {
  const Json result = train_tokenizer(options);
  print(json ? json_text(result) + '\n'
             : format_text("Wrote a tokenizer of {} tokens to {}\n", result["vocab_size"].get<int64_t>(),
                           options.output));
}

}  // namespace

void tokenizer(Invocation& call) {
  std::string action;
  std::string model;
  bool special_tokens = true;
  TokenizerOptions training;
  training.corpus.on_download = show_download;
  settings::Table table;
  table.choice("action", {"encode", "render", "train"}, action,
               "Text on stdin to ids, a chat request in JSON to its prompt, or a new BPE");
  table.text("-m,--model", "DIR|ID", model, "A folder or a hub id").only_for({"encode", "render"});
  table.toggle("--no-special-tokens", special_tokens, "Add no BOS or the like when encoding", false)
      .only_for({"encode"});
  table.group("For train");
  add_tokenizer_settings(table, training);
  for (settings::Setting& setting : table.rows()) {
    if (setting.heading == "For train") setting.only_for({"train"});
  }
  if (!call.parse(table)) return;
  settings::require(action, "an action, encode, render or train,");
  table.check("tokenizer", action);
  if (action == "train") return train(training, call.json);
  settings::require(model, "--model");

  const auto folder = resolve_model(model, ModelFiles::Description, show_download);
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
