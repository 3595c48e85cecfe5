#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "text/reply/call_reader.h"
#include "text/reply/loose_json.h"

// Harmony, the format of gpt-oss. A reply is a run of messages, each with a header that names its channel and perhaps a
// recipient. The prompt ends with kNextMessage's "<|start|>assistant", so the reply starts inside the first header.
namespace ferrule::text::harmony {

constexpr std::string_view kAssistant = "<|start|>assistant";
constexpr std::string_view kUser = "<|start|>user";
constexpr std::string_view kEnd = "<|end|>";  // of a message, and never of the reply
constexpr std::string_view kNextMessage = "<|end|><|start|>assistant";
constexpr std::string_view kAnalysis = "<|channel|>analysis<|message|>";
constexpr std::string_view kPreamble = "<|channel|>commentary<|message|>";
constexpr std::string_view kFinal = "<|channel|>final<|message|>";
constexpr std::string_view kFunctions = "functions.";

// The special tokens that a model writes within a reply.
constexpr std::array<std::string_view, 5> kTokens = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", kEnd};
constexpr std::array<std::string_view, 3> kClosers = {kEnd, "<|call|>", "<|return|>"};

// Analysis is reasoning, a message with a recipient is a call, and any other is content.
class Reader {
 public:
  // Without `reads_calls`, a call is content that starts with its recipient.
  Reader(const ReplyShape& shape, bool reads_calls);

  // Turns as much of the text into pieces as can be decided.
  void read(Reply& reply);
  bool in_reasoning(const Reply& reply) const;

 private:
  enum class Phase : uint8_t { Header, CallStart, CallObject, CallEnd, Body };

  // Each returns false when it has used all the text that it can.
  bool read_header(Reply& reply);
  bool read_call_start(Reply& reply);
  bool read_call_object(Reply& reply);
  bool read_call_end(Reply& reply);
  bool read_body(Reply& reply);

  void start_body(ReplyPiece::Kind kind);
  void emit(Reply& reply, std::string_view text);

  bool reads_calls_;
  bool answer_is_constrained_;
  Phase phase_ = Phase::Header;
  ReplyPiece::Kind kind_ = ReplyPiece::Kind::Content;
  bool runs_to_end_ = false;  // no marker ends this body
  bool is_new_message_ = true;
  bool has_reasoning_ = false;
  bool has_content_ = false;
  LooseJson json_;
};

}  // namespace ferrule::text::harmony
