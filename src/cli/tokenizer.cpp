#include <iostream>
#include <iterator>
#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/shared_flags.h"
#include "core/error.h"
#include "core/log.h"
#include "data/documents.h"
#include "text/bpe_trainer.h"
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

struct NewTokenizer {
  std::string corpus;
  std::string subset;
  std::string output;
  DataOptions data{.threads = 0};
  int64_t size = 32768;
  bool overwrite = false;
};

void add_training_flags(Flags& flags, NewTokenizer& options) {
  flags.group("For train");
  flags.text("-d,--dataset", "FILE|DIR|ID", options.corpus, "Text, as pretrain takes it");
  flags.text("--subset", "NAME", options.subset, "Of a folder or hub id that has several");
  flags.text("--text-column", "KEY", options.data.text_column, "The field with the text (text)");
  flags.integer("--vocab-size", options.size, {BpeTrainer::kSmallestSize, 1 << 24},
                "Tokens, the special ones included (32768)");
  flags.integer("--threads", options.data.threads, {0, kMaxThreads}, "CPU threads (all cores)");
  flags.text("-o,--output", "DIR", options.output, "Where its files go");
  flags.toggle("--overwrite", options.overwrite, "Replace the tokenizer that is there");
}

void train_tokenizer(const Invocation& call, NewTokenizer options) {
  require(options.corpus, "--dataset");
  require(options.output, "--output");
  if (call.check_only) return;
  if (!options.overwrite && std::filesystem::exists(std::filesystem::path(options.output) / "tokenizer.json"))
    throw InputError("{} already holds a tokenizer; add --overwrite, or choose another --output", options.output);
  if (options.data.threads == 0) options.data.threads = os::usable_cores();
  BpeTrainer trainer;
  const DataLocation corpus{
      .paths = {options.corpus}, .subset = options.subset, .is_corpus = true, .on_download = download_bar()};
  data::for_each_text(corpus.find(DataLocation::Use::Training), options.data,
                      [&](std::span<const std::string> texts) { trainer.count_words(texts, options.data.threads); });
  const int64_t size = trainer.write(options.output, options.size);
  if (size < options.size) notice("The text repeats enough for only {} tokens, not {}", size, options.size);
  const Json result = {{"vocab_size", size}, {"output", options.output}};
  if (call.result != nullptr) {
    *call.result = result;
  } else {
    print(call.json ? json_text(result) + '\n'
                    : format_text("Wrote a tokenizer of {} tokens to {}\n", size, options.output));
  }
}

}  // namespace

void tokenizer(Invocation& call) {
  std::string action;
  std::string model;
  bool special_tokens = true;
  call.flags.choice("action", {"encode", "render", "train"},
                    "Text on stdin to ids, a chat request in JSON to its prompt, or a new BPE",
                    [&](const std::string& name) { action = name; });
  call.flags.text("-m,--model", "DIR|ID", model, "A folder or a hub id");
  call.flags.toggle("--no-special-tokens", special_tokens, "Add no BOS or the like when encoding", false);
  NewTokenizer training;
  add_training_flags(call.flags, training);
  if (!call.parse()) return;
  require(action, "an action, encode, render or train,");
  const std::vector<std::string> foreign = action == "train"
                                               ? std::vector<std::string>{"--model", "--no-special-tokens"}
                                               : std::vector<std::string>{"--dataset",    "--subset", "--text-column",
                                                                          "--vocab-size", "--output", "--overwrite"};
  for (const std::string& flag : foreign) {
    if (call.flags.given(flag)) throw InputError("tokenizer {} takes no {}", action, flag);
  }
  if (action == "train") return train_tokenizer(call, training);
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
