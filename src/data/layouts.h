#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "data/dataset.h"
#include "text/chat/conversation.h"

// The one reader of records: whatever their layout, every stage gets a prompt and its answers from here.
namespace ferrule::data {

// A prompt that is not trained and an answer that is. Plain text is an answer without a prompt.
struct Exchange {
  std::string prompt;
  std::string answer;
};

// Exchanges of plain text, or a chat, or neither if the record is empty.
struct Example {
  std::vector<Exchange> exchanges;
  bool verbatim = false;  // the user laid the exchanges out, so the control tokens in them are meant as such
  Conversation chat;
};

struct Reading {
  // One; or of a preference the chosen answer and the rejected one, each after their prompt. That of a prompt has an
  // answer which only marks its end.
  std::vector<Example> examples;
  std::string layout;                 // the fields that decided it
  std::vector<std::string> left_out;  // fields that hold something and were not read
  bool labelled_bad = false;          // then there are no examples
};

// Throws InputError if the column options contradict each other.
void check_columns(const DataOptions& options);

// Reads a record as options.kind says. `json` is its text, which has the spelling of its numbers. Throws InputError
// that names the field at fault.
Reading read_layout(const Json& record, std::string_view json, const DataOptions& options, bool has_chat_template);

// The answer that a prompt's record expects: in `column`, or if that is empty in any usual field.
std::optional<std::string> read_reference(const Json& record, const std::string& column);

// The text of a pretraining record.
std::string read_document(const Json& record, const DataOptions& options);

}  // namespace ferrule::data
