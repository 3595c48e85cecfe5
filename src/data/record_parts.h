#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/layouts.h"
#include "text/chat/fields.h"

namespace ferrule::data {

using Messages = std::vector<ChatMessage>;

struct Prompt {
  Messages messages;
  std::string key;  // the field that gave it; empty if the record has none
  // Of a lone question: how a model without a chat template gets it.
  std::optional<std::string> plain;
  bool verbatim = false;
};

// The parts that layouts are made of. Throws InputError that names the field at fault.
class RecordParts {
 public:
  RecordParts(const Json& record, std::string_view json, const DataOptions& options, bool has_chat_template);
  RecordParts(const RecordParts&) = delete;
  RecordParts& operator=(const RecordParts&) = delete;
  ~RecordParts();

  // The fields that hold a whole conversation, a question, and its answer. Each is empty if the record has none.
  std::string_view conversation_key() const;
  std::string_view question_key() const;
  std::string_view answer_key(std::string_view question_key) const;

  // Whether a conversation has the question in that field already.
  bool holds_question(const Messages& conversation, std::string_view key) const;
  // The question in that field, after the record's history and with all that it refers to, such as `input`.
  Prompt question(std::string_view key);
  // A field that the user named, as it is: text, or messages.
  Prompt named_prompt(const std::string& column);
  static Prompt lone_question(std::string text);
  Prompt conversation(std::string_view key);
  // The rounds before the question; none without that field.
  Messages history();
  // Text, a message, or several.
  Messages answer(std::string_view key);
  bool holds_messages(std::string_view key) const;
  Messages messages_in(const Json& value, std::string_view key);

  // Adds the record's system message, tools and template variables. Only the answer is trained, and those of the
  // prompt's messages that are marked so.
  Example example(Prompt prompt, Messages answer);
  static Example plain(std::vector<Exchange> exchanges);

  text::LooseFields& fields() { return fields_; }
  const DataOptions& options() const { return options_; }

 private:
  Messages rounds_in(const Json& list, std::string_view key) const;
  std::string passage(std::string_view key);
  const Json& tools();
  Example as_plain_text(const Messages& messages);

  text::NumberSpellings spellings_;
  text::LooseFields fields_;
  const DataOptions& options_;
  bool has_chat_template_;
  std::shared_ptr<const Json> tools_;  // once they are read
};

// The field that mostly holds the answer to a question in this one.
std::string_view usual_answer_key(std::string_view question_key);

// Marks none of them as trained.
void untrain(Messages& messages);

}  // namespace ferrule::data
