#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace ferrule {

class ChatEncoder;

struct TextOptions {
  std::filesystem::path model;
  std::filesystem::path adapter;               // its tokenizer, template and stop tokens come before the model's
  std::filesystem::path chat_template;         // a file, which comes before both
  bool allow_special_tokens = false;           // control tokens that a message spells count as such
  std::shared_ptr<const Tokenizer> tokenizer;  // if set, it was loaded from the same files, and is shared
};

// The adapter's folder if it has that file, and else the model's.
std::filesystem::path folder_with(const char* file, const TextOptions& options);

// How a model, perhaps with an adapter, reads and writes text. Every job takes it from here, so that what is trained is
// what is served.
struct ModelText {
  // A template that cannot be used is an error only in require_chat(), so that plain prompts still work.
  static ModelText load(const TextOptions& options);

  // Throws InputError if there is no template, or with the reason why it cannot be used.
  const ChatEncoder& require_chat() const;
  bool has_template() const { return chat != nullptr || !template_fault.empty(); }

  std::shared_ptr<const Tokenizer> tokenizer;
  std::shared_ptr<const ChatEncoder> chat;  // null without a usable template
  std::string template_fault;
  bool allow_special_tokens = false;
  // The tokenizer's eos_token first, then the configs' eos_token_id and the end mark.
  std::vector<int32_t> stop_ids;
  std::optional<int32_t> end_mark;  // the token with which the template closes an answer

  // Where it all came from, for writing it beside a result.
  std::filesystem::path tokenizer_folder;               // of tokenizer.json
  std::filesystem::path config_folder;                  // of tokenizer_config.json and special_tokens_map.json
  std::map<std::string, std::string> template_sources;  // as ChatTemplate::sources(); empty unless `chat` is set
};

}  // namespace ferrule
