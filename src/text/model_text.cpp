#include "text/model_text.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/chat/encoder.h"
#include "text/reply/harmony.h"
#include "text/tokenizer_config.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;
using Ids = std::vector<int32_t>;

Ids configured_stop_ids(const fs::path& file) {
  if (text::is_absent(file)) return {};
  const Json config = read_json_file(file);
  const auto ids_in = [](const Json& part) { return part.is_object() ? part.value("eos_token_id", Json()) : Json(); };
  // A multimodal model may have them only with its decoder's settings.
  const Json value =
      ids_in(config).is_null() && config.contains("text_config") ? ids_in(config["text_config"]) : ids_in(config);
  Ids ids;
  for (const Json& id : value) {  // a single number is a range of one
    if (!id.is_number_integer() || id < 0 || id > INT32_MAX)
      throw InputError("{}: eos_token_id must be a token id, or a list of them", file.string());
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

std::optional<ChatTemplate> load_template(const TextOptions& options, const fs::path& config_folder) {
  if (!options.chat_template.empty()) return ChatTemplate::from_file(options.chat_template, config_folder);
  auto own = options.adapter.empty() ? std::nullopt : ChatTemplate::load(options.adapter, config_folder);
  return own ? std::move(own) : ChatTemplate::load(options.model, config_folder);
}

}  // namespace

fs::path folder_with(const char* file, const TextOptions& options) {
  return options.adapter.empty() || text::is_absent(options.adapter / file) ? options.model : options.adapter;
}

ModelText ModelText::load(const TextOptions& options) {
  ModelText text{.tokenizer = options.tokenizer,
                 .allow_special_tokens = options.allow_special_tokens,
                 .tokenizer_folder = folder_with("tokenizer.json", options),
                 .config_folder = folder_with("tokenizer_config.json", options)};
  if (!text.tokenizer)
    text.tokenizer = std::make_shared<const Tokenizer>(Tokenizer::load(text.tokenizer_folder, text.config_folder));
  const auto add_stops = [&](const Ids& ids) {
    for (const int32_t id : ids) {
      if (std::ranges::count(text.stop_ids, id) == 0) text.stop_ids.push_back(id);
    }
  };
  if (const auto eos = text.tokenizer->eos_id()) add_stops({*eos});
  if (!options.adapter.empty()) add_stops(configured_stop_ids(options.adapter / "generation_config.json"));
  const Ids configured = configured_stop_ids(options.model / "generation_config.json");
  add_stops(configured.empty() ? configured_stop_ids(options.model / "config.json") : configured);

  try {
    auto chat_template = load_template(options, text.config_folder);
    if (!chat_template) return text;
    text.template_sources = chat_template->sources();
    for (const std::string_view stop : text::markup_of(chat_template->call_format()).stops) {
      if (const auto id = stop.empty() ? std::nullopt : text.tokenizer->id_of(stop)) add_stops({*id});
    }
    // To stop there would end every reply after its analysis.
    if (chat_template->call_format() == CallFormat::Harmony)
      std::erase(text.stop_ids, text.tokenizer->id_of(text::harmony::kEnd).value_or(-1));
    text.chat = std::make_shared<const ChatEncoder>(text.tokenizer, *std::move(chat_template), text.stop_ids,
                                                    options.allow_special_tokens);
  } catch (const InputError& error) {
    if (!options.chat_template.empty()) throw;
    text.template_fault = error.what();
    return text;
  }
  text.end_mark = text.chat->end_mark();
  // A Harmony template that closes even the last answer with <|end|> does not make that a stop token either.
  if (text.chat->chat_template().call_format() == CallFormat::Harmony)
    text.end_mark = text.tokenizer->id_of("<|return|>");
  if (text.end_mark) add_stops({*text.end_mark});
  return text;
}

const ChatEncoder& ModelText::require_chat() const {
  if (chat) return *chat;
  if (!template_fault.empty()) throw InputError("{}", template_fault);
  throw InputError("the model has no chat template; give it a plain prompt, or name a template with --chat-template");
}

}  // namespace ferrule
