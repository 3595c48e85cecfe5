#include "data/layouts.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "data/pairs.h"
#include "data/record_parts.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

using text::LooseFields;

bool is_answer(const ChatMessage& message) { return message.role == "assistant"; }

// Whether the text in the field `whole` holds that of `part`.
bool repeats(const LooseFields& fields, std::string_view whole, std::string_view part) {
  const Json* outer = fields.peek(whole);
  const Json* inner = fields.peek(part);
  if (outer == nullptr || inner == nullptr || !outer->is_string()) return false;
  const std::string text = fields.spelled(part, *inner);
  return outer->get_ref<const std::string&>().find(text::without_outer_blank(text)) != std::string::npos;
}

// Whether `text` is the whole record, laid out for some model: it ends in the answer, after a break or a mark.
bool ends_in_answer(const LooseFields& fields, std::string_view answer_key) {
  const std::string whole = fields.spelled("text", *fields.peek("text"));
  const std::string spelled = fields.spelled(answer_key, *fields.peek(answer_key));
  const std::string_view answer = text::without_outer_blank(spelled);
  const size_t at = whole.rfind(answer);
  if (at == std::string::npos) return false;
  const std::string_view after = text::without_leading_blank(std::string_view(whole).substr(at + answer.size()));
  const size_t before = at == 0 ? std::string::npos : whole.find_last_not_of(' ', at - 1);
  return (after.empty() || after.starts_with('<') || after.starts_with('#')) &&
         (before == std::string::npos || std::string_view("\n:>]?").find(whole[before]) != std::string_view::npos);
}

std::string named_text(LooseFields& fields, const DataOptions& options) {
  if (options.text_columns.empty()) return fields.text(options.text_column);
  std::string text;
  for (const std::string& column : options.text_columns) {
    const std::string part = fields.json().contains(column) ? fields.optional_text(column) : fields.text(column);
    if (!text.empty() && !part.empty()) text += options.column_separator;
    text += part;
  }
  return text;
}

// KTO's data sets hold good and bad answers side by side.
bool is_labelled_bad(LooseFields& fields) {
  const std::string_view key = fields.first_of({"label", "kto_tag"});
  const std::vector<std::string> unread = fields.unread();
  const auto is_label = [&](const std::string& name) { return text::folded_name(name) == key; };
  if (std::ranges::none_of(unread, is_label)) return false;  // there is none, or it is what is trained
  const std::string label = text::folded_name(fields.spelled(key, *fields.peek(key)));
  if (label == "0" || label == "0.0" || label == "-1" || label == "no" || label == "negative") {
    throw InputError(
        "'{}' is {}, which may mark a bad answer or name a class. Write true or false if it judges the answer, and "
        "else rename the field",
        key, label);
  }
  const bool is_bad = label == "false" || label == "bad" || label == "rejected" || label == "undesirable";
  if (is_bad || label == "true") fields.take(key);
  return is_bad;
}

Reading answered(RecordParts& record, Prompt prompt, std::string_view answer_key) {
  Reading reading{.layout = format_text("{}/{}", prompt.key, answer_key)};
  reading.examples.push_back(record.example(std::move(prompt), record.answer(answer_key)));
  return reading;
}

Reading whole_text(std::string text, std::string layout) {
  std::vector<Exchange> exchanges(1);
  exchanges.front().answer = std::move(text);
  Reading reading{.layout = std::move(layout)};
  reading.examples.push_back(RecordParts::plain(std::move(exchanges)));
  return reading;
}

// The text columns stand in for whichever side has no column of its own.
Reading read_named_columns(RecordParts& record) {
  const DataOptions& options = record.options();
  if (options.response_column.empty()) {
    Prompt prompt = record.named_prompt(options.prompt_column);
    const ChatMessage answer{.role = "assistant", .content = named_text(record.fields(), options), .trained = true};
    return {{record.example(std::move(prompt), {answer})}, options.prompt_column + "/text"};
  }
  if (!options.prompt_column.empty())
    return answered(record, record.named_prompt(options.prompt_column), options.response_column);
  Prompt prompt = RecordParts::lone_question(named_text(record.fields(), options));
  prompt.key = "text";
  return answered(record, std::move(prompt), options.response_column);
}

// Beside a conversation, a question and its answer mostly repeat one of its rounds. If not, they are its last.
Reading read_conversation(RecordParts& record, std::string_view key) {
  const std::string_view question = record.question_key();
  const std::string_view answer = record.answer_key(question);
  Prompt prompt = record.conversation(key);
  Messages& messages = prompt.messages;
  if (!answer.empty() && !question.empty()) {
    if (messages.empty() || record.holds_messages(question)) return answered(record, record.question(question), answer);
    if (!record.holds_question(messages, question))
      std::ranges::move(record.question(question).messages, std::back_inserter(messages));
  }
  if (const Messages earlier = record.history(); !earlier.empty() && std::ranges::count(messages, earlier.front()) == 0)
    messages.insert(messages.begin() + (!messages.empty() && messages.front().role == "system" ? 1 : 0),
                    earlier.begin(), earlier.end());
  if (!answer.empty() && !messages.empty() && !is_answer(messages.back()))
    return answered(record, std::move(prompt), answer);
  Reading reading{.layout = std::string(key)};
  reading.examples.push_back(record.example(std::move(prompt), {}));
  return reading;
}

Reading read_answer(RecordParts& record) {
  const DataOptions& options = record.options();
  LooseFields& fields = record.fields();
  if (!options.prompt_column.empty() || !options.response_column.empty()) return read_named_columns(record);
  if (!options.text_column.empty() || !options.text_columns.empty())
    return whole_text(named_text(fields, options), "text");
  if (const auto key = record.conversation_key(); !key.empty()) return read_conversation(record, key);

  const std::string_view question = record.question_key();
  const std::string_view answer = record.answer_key(question);
  if (!answer.empty() && !question.empty()) return answered(record, record.question(question), answer);
  if (fields.has("text")) {
    if (!answer.empty() && !ends_in_answer(fields, answer)) return answered(record, record.question("text"), answer);
    if (question != "instruction" || repeats(fields, "text", question)) return whole_text(fields.text("text"), "text");
  }
  if (fields.has("chosen")) {
    throw InputError(
        "the record is a pair of answers, which dpo and orpo train on; or name one with --prompt-column "
        "and --response-column");
  }
  if (!question.empty())
    throw InputError("'{}' is missing; the fields are {}", usual_answer_key(question), fields.names());
  throw InputError(
      "no known layout: the fields are {}. Use messages, conversations, instruction and output, prompt and completion, "
      "question and answer, problem and solution, or text; or name the fields with --text-column, or --prompt-column "
      "and --response-column",
      fields.names());
}

Reading read_prompt(RecordParts& record) {
  LooseFields& fields = record.fields();
  const std::string& column = record.options().prompt_column;
  const std::string_view question = record.question_key();
  const std::string_view conversation = record.conversation_key();
  if (column.empty() && question.empty() && conversation.empty()) {
    throw InputError(
        "no prompt: the fields are {}. Use prompt, question, instruction, problem, messages or conversations, or name "
        "the field with --prompt-column",
        fields.names());
  }
  Prompt prompt = !column.empty() && column != question ? record.named_prompt(column)
                  : !question.empty()                   ? record.question(question)
                                                        : record.conversation(conversation);
  Messages& messages = prompt.messages;
  // A finished conversation gives its first prompt.
  if (!messages.empty() && is_answer(messages.back()))
    messages.erase(std::ranges::find_if(messages, is_answer), messages.end());
  untrain(messages);
  Reading reading{.layout = prompt.key};
  if (prompt.plain && text::without_leading_blank(messages.front().content).empty()) return {{Example{}}, prompt.key};
  const Messages end_of_prompt = {{.role = "assistant", .content = ".", .trained = true}};
  reading.examples.push_back(record.example(std::move(prompt), end_of_prompt));
  return reading;
}

}  // namespace

void check_columns(const DataOptions& options) {
  if (options.kind != RecordKind::Answer) return;
  if (!options.text_column.empty() && !options.text_columns.empty()) {
    throw InputError("give --text-column or --text-columns, not both");
  }
  const bool has_text = !options.text_column.empty() || !options.text_columns.empty();
  const bool has_prompt = !options.prompt_column.empty();
  const bool has_response = !options.response_column.empty();
  if (has_prompt != has_response && !has_text) throw InputError("give --prompt-column and --response-column together");
  if (has_prompt && has_response && has_text) {
    throw InputError("--prompt-column and --response-column leave no use for a text column; drop one of them");
  }
}

Reading read_layout(const Json& record, std::string_view json, const DataOptions& options, bool has_chat_template) {
  RecordParts parts(record, json, options, has_chat_template);
  // Rewards see all of a prompt's record, so none of its fields is left out.
  if (options.kind == RecordKind::Prompt) return read_prompt(parts);
  Reading reading = options.kind == RecordKind::Preference ? read_pair(parts) : read_answer(parts);
  // The label of a plain text is its class.
  reading.labelled_bad =
      options.kind == RecordKind::Answer && reading.layout != "text" && is_labelled_bad(parts.fields());
  if (reading.labelled_bad) reading.examples.clear();
  reading.left_out = parts.fields().unread();
  return reading;
}

std::optional<std::string> read_reference(const Json& record, const std::string& column) {
  const DataOptions options{.kind = RecordKind::Prompt};
  RecordParts parts(record, {}, options, true);
  LooseFields& fields = parts.fields();
  std::string_view key = column;
  if (key.empty()) key = fields.first_of({"answer", "solution", "output", "completion", "response", "ground_truth"});
  if (key.empty()) key = parts.conversation_key();
  if (!fields.has(key)) return std::nullopt;
  if (!parts.holds_messages(key)) return fields.text(key);
  const Messages messages = parts.conversation(key).messages;
  const auto first = std::ranges::find_if(messages, is_answer);
  return first != messages.end() ? std::optional(first->content) : std::nullopt;
}

std::string read_document(const Json& record, const DataOptions& options) {
  RecordParts parts(record, {}, options, false);
  const bool is_named = !options.text_column.empty() || !options.text_columns.empty();
  return is_named ? named_text(parts.fields(), options) : parts.fields().text("text");
}

}  // namespace ferrule::data
