#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace ferrule {

// How a model writes tool calls.
enum class CallFormat : uint8_t {
  None,
  Qwen3,
  Qwen3Coder,
  Llama3,
  MiniMax,
  Glm,
  Mistral,
  MistralList,
  DeepSeek3,
  DeepSeek31
};

// By the names in docs/tools.md, or "none". Throws InputError for any other.
CallFormat parse_call_format(std::string_view name);
std::string_view call_format_name(CallFormat format);

struct ReplyShape {
  CallFormat format = CallFormat::None;
  bool starts_in_reasoning = false;  // the prompt ended inside an open <think>
  bool may_reason = true;            // else <think> is plain text, as it always is after the start
};

bool ends_in_open_reasoning(std::string_view prompt);

struct ReplyPiece {
  enum class Kind : uint8_t {
    Reasoning,
    Content,
    CallName,       // starts a call, and is whole
    CallArguments,  // they add up to a JSON object, unless the model broke off or wrote bad JSON after the name
  };

  Kind kind = Kind::Content;
  std::string text;  // never empty, and whole UTF-8 characters
};

// Splits an answer, as it arrives, into reasoning, content and tool calls, without their markers. However the text is
// cut, the pieces add up to the same.
class ReplyParser {
 public:
  // `tools` is a list in the layout of OpenAI's chat completions. Without any, nothing is a call.
  ReplyParser(const ReplyShape& shape, const Json& tools);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  std::vector<ReplyPiece> push(std::string_view text);
  // What was still held back.
  std::vector<ReplyPiece> finish();
  bool in_reasoning() const;
  // After finish(): the text ended inside the arguments of a call.
  bool cut_off() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace ferrule
