#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/json.h"
#include "text/reply_parser.h"

namespace ferrule {

// A model's Jinja chat template, rendered as transformers does. Several threads may use one at once.
class ChatTemplate {
 public:
  // Where a message may hold its reasoning. The first that it has counts.
  static constexpr std::array kReasoningFields = {"reasoning_content", "thinking", "reasoning"};

  // Reads chat_template.jinja, else the template in tokenizer_config.json. Empty if the model has none.
  // Throws InputError that names the line of any syntax, filter or test it does not support.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder) { return load(folder, folder); }
  // The same, with bos_token and the like from another folder's tokenizer_config.json.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder,
                                          const std::filesystem::path& config_folder);
  static ChatTemplate from_file(const std::filesystem::path& file, const std::filesystem::path& config_folder);

  ChatTemplate(ChatTemplate&&) noexcept;
  ChatTemplate& operator=(ChatTemplate&&) noexcept;
  ~ChatTemplate();

  // The request is an object of the template's variables: `messages`, optionally `tools` and
  // `add_generation_prompt`, and extras such as `enable_thinking`. Encode the result without special tokens.
  // Throws InputError if the template fails or rejects the request.
  std::string render(Json request) const;

  // The Jinja text by name: "default", and perhaps "tool_use".
  const std::map<std::string, std::string>& sources() const;

  // Both go by the markers that the template mentions.
  CallFormat call_format() const;
  // Of the reply to a prompt that it rendered.
  ReplyShape reply_shape(std::string_view prompt) const;

 private:
  struct Parts;

  explicit ChatTemplate(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

}  // namespace ferrule
