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
  DeepSeek31,
  Gemma4,
  Harmony,
  Lfm2
};

// How a model sets its reasoning apart: with <think>, in Gemma 4's thought channel, or in Harmony's analysis channel.
enum class ReasoningFormat : uint8_t { Think, Gemma4, Harmony };

constexpr ReasoningFormat reasoning_format_of(CallFormat format) {
  if (format == CallFormat::Gemma4) return ReasoningFormat::Gemma4;
  return format == CallFormat::Harmony ? ReasoningFormat::Harmony : ReasoningFormat::Think;
}

// By the names in docs/tools.md, or "none". Throws InputError for any other.
CallFormat parse_call_format(std::string_view name);
std::string_view call_format_name(CallFormat format);

struct ReplyShape {
  CallFormat format = CallFormat::None;
  bool starts_in_reasoning = false;  // the prompt ended inside open reasoning
  bool may_reason = true;            // else <think> is plain text, as it always is after the start
  // It stays the template's where calls are asked for in another format.
  ReasoningFormat reasoning = reasoning_format_of(format);
  bool starts_in_answer = false;       // the prompt ended inside Harmony's final message
  bool answer_is_constrained = false;  // by a schema, pattern or grammar, so any marker in it is text
};

bool ends_in_open_reasoning(std::string_view prompt, ReasoningFormat format = ReasoningFormat::Think);
// What to write for a model to end its reasoning. Unless it `may_call`, this also starts the answer.
std::string reasoning_end(ReasoningFormat format, bool may_call);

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
