#include "data/record_parts.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "data/text_reader.h"
#include "text/chat/messages.h"
#include "text/chat/tool_list.h"
#include "text/json_values.h"
#include "text/reply/markup.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

const Json& as_object(const Json&&) = delete;
const Json& as_object(const Json& record) {
  if (!record.is_object()) throw InputError("a record must be an object, not {}", record.type_name());
  return record;
}

// A table's cell holds a list or an object as JSON in a string.
Json structured(const Json& value) {
  Json parsed;
  if (!value.is_string()) return value;
  const std::string_view text = text::without_leading_blank(value.get_ref<const std::string&>());
  const bool is_json = (text.starts_with('[') || text.starts_with('{')) && text::try_parse_json(text, parsed);
  return is_json ? parsed : Json();
}

const text::LooseFields::Keys kAsking = {"human", "user", "input", "question", "query", "prompt", "instruction"};
const text::LooseFields::Keys kAnswering = {"assistant", "gpt", "bot", "output", "answer", "response"};

bool is_round(const Json& value) {
  const auto is_text = [](const Json& side) { return side.is_primitive() && !side.is_null(); };
  if (value.is_array()) return value.size() == 2 && std::ranges::all_of(value, is_text);
  if (!value.is_object() || text::is_message(value)) return false;
  const text::NumberSpellings none;
  const text::LooseFields fields(value, none);
  return !fields.first_of(kAsking).empty() && !fields.first_of(kAnswering).empty();
}

std::string alpaca_prompt(std::string_view instruction, std::string_view input) {
  const std::string input_block = input.empty() ? "" : format_text("### Input:\n{}\n\n", input);
  return format_text("### Instruction:\n{}\n\n{}### Response:\n", instruction, input_block);
}

std::string paragraphs(std::string_view first, std::string_view second) {
  return format_text("{}{}{}", first, first.empty() || second.empty() ? "" : "\n\n", second);
}

bool contains(std::string_view whole, std::string_view part) {
  return whole.find(text::without_outer_blank(part)) != std::string_view::npos;
}

}  // namespace

std::string_view usual_answer_key(std::string_view question_key) {
  if (question_key == "problem") return "solution";
  if (question_key == "prompt") return "completion";
  return question_key == "question" ? "answer" : "output";
}

void untrain(Messages& messages) {
  for (ChatMessage& message : messages) message.trained = false;
}

RecordParts::RecordParts(const Json& record, std::string_view json, const DataOptions& options, bool has_chat_template)
    : spellings_(json),
      fields_(as_object(record), spellings_),
      options_(options),
      has_chat_template_(has_chat_template) {}

RecordParts::~RecordParts() = default;

std::string_view RecordParts::conversation_key() const {
  for (const char* key : {"conversations", "messages", "conversation"}) {
    const Json* value = fields_.peek(key);
    if (value == nullptr) continue;
    if (!(value->is_string() ? value->get_ref<const std::string&>().empty() : value->empty())) return key;
  }
  return fields_.first_of({"conversations", "messages"});
}

std::string_view RecordParts::question_key() const {
  if (holds_messages("prompt")) return "prompt";
  return fields_.first_of({"instruction", "problem", "prompt", "question", "query", "input"});
}

std::string_view RecordParts::answer_key(std::string_view question_key) const {
  // Beside a worked solution, `answer` is only its result.
  const std::string_view own = question_key == "question" ? "response" : usual_answer_key(question_key);
  return fields_.first_of({own, "output", "response", "completion", "solution", "answer"});
}

bool RecordParts::holds_messages(std::string_view key) const {
  const Json* value = fields_.peek(key);
  if (value == nullptr) return false;
  if (value->is_array()) return value->empty() || value->front().is_object();
  if (!value->is_string()) return text::is_message(*value);
  // An answer may well be a JSON object with a role, so one in a string is a message only as a side of a pair.
  const Json parsed = structured(*value);
  return parsed.is_array() ? !parsed.empty() && text::is_message(parsed.front())
                           : options_.kind == RecordKind::Preference && text::is_message(parsed);
}

Messages RecordParts::messages_in(const Json& value, std::string_view key) {
  Messages messages;
  const Json list = value.is_string() ? structured(value) : Json();
  const Json& given = list.is_array() ? list : value;
  if (given.is_array() && !given.empty() && is_round(given.front())) return rounds_in(given, key);
  text::read_messages(value, key, tools(), spellings_, messages);
  return messages;
}

// A list of questions with their answers, as in LLaMA-Factory's history and XTuner's conversation.
Messages RecordParts::rounds_in(const Json& list, std::string_view key) const {
  Messages messages;
  for (const Json& round : list) {
    if (!is_round(round))
      throw InputError("entry {} of '{}' must be a question and its answer", &round - &list.front() + 1, key);
    if (round.is_array()) {
      messages.push_back({.role = "user", .content = fields_.spelled(key, round[0])});
      messages.push_back({.role = "assistant", .content = fields_.spelled(key, round[1]), .trained = true});
      continue;
    }
    text::LooseFields fields(round, spellings_);
    if (std::string system = fields.optional_text("system"); !system.empty())
      messages.push_back({.role = "system", .content = std::move(system)});
    messages.push_back({.role = "user", .content = fields.text(fields.first_of(kAsking))});
    messages.push_back({.role = "assistant", .content = fields.text(fields.first_of(kAnswering)), .trained = true});
    if (const auto unread = fields.unread(); !unread.empty())
      throw InputError("entry {} of '{}' has the field {}, which is not known", &round - &list.front() + 1, key,
                       text::quoted(unread.front()));
  }
  return messages;
}

Prompt RecordParts::conversation(std::string_view key) {
  return {messages_in(fields_.take(key), key), std::string(key)};
}

Messages RecordParts::history() {
  if (!fields_.has("history")) return {};
  const Json& given = fields_.take("history");
  const Json list = structured(given);
  if (given.is_string() && is_blank(given.get_ref<const std::string&>())) return {};
  if (!list.is_array()) throw InputError("'history' must be a list of [question, answer] pairs or of messages");
  return !list.empty() && text::is_message(list.front()) ? messages_in(list, "history") : rounds_in(list, "history");
}

// What a question refers to may be several passages, or data.
std::string RecordParts::passage(std::string_view key) {
  if (!fields_.has(key)) return "";
  const Json& value = fields_.take(key);
  if (!value.is_array() || !std::ranges::all_of(value, &Json::is_string)) return fields_.spelled(key, value);
  std::string joined;
  for (const Json& part : value) joined.append(joined.empty() ? "" : "\n\n").append(part.get_ref<const std::string&>());
  return joined;
}

bool RecordParts::holds_question(const Messages& conversation, std::string_view key) const {
  const std::string asked = fields_.spelled(key, *fields_.peek(key));
  return std::ranges::any_of(conversation, [&](const ChatMessage& turn) {
    return turn.role != "assistant" &&
           (contains(turn.content, asked) || (!is_blank(turn.content) && contains(asked, turn.content)));
  });
}

Prompt RecordParts::question(std::string_view key) {
  if (holds_messages(key)) return named_prompt(std::string(key));
  const std::string question = fields_.text(key);
  std::string rest;
  // Data sets often repeat the question within a further field, laid out for some model. That one is left out. A short
  // question may also turn up in a passage by chance.
  const auto add_unless_repeated = [&](std::string_view other) {
    constexpr size_t kTellingBytes = 30;
    const Json* value = other == key ? nullptr : fields_.peek(other);
    if (value == nullptr || !value->is_string()) return;
    const auto& text = value->get_ref<const std::string&>();
    const std::string& known = is_blank(question) ? rest : question;
    const Json* answer = fields_.peek(answer_key(key));
    const bool is_laid_out = other != "text" || known.size() >= kTellingBytes ||
                             text.find_first_of("#<[\n") != std::string::npos ||
                             (answer != nullptr && text.ends_with(fields_.spelled("", *answer)));
    if (is_blank(known) || !contains(text, known) || !is_laid_out) rest = paragraphs(rest, fields_.text(other));
  };
  for (const char* other : {"problem", "prompt", "question", "query"}) {
    const Json* value = fields_.peek(other);
    if (value != nullptr && value->is_string() && !contains(question, value->get_ref<const std::string&>()))
      add_unless_repeated(other);
  }
  for (const char* other : {"input", "context"}) {
    std::string text = other == key ? "" : passage(other);
    // A `prompt` is often made from the other fields.
    if (key != "prompt" || !contains(question, text)) rest = paragraphs(rest, text);
  }
  if (const Json* text = fields_.peek("text");
      text != nullptr && text->is_string() &&
      !contains(paragraphs(question, rest), text->get_ref<const std::string&>()))
    add_unless_repeated("text");

  Prompt prompt = lone_question(paragraphs(question, rest));
  prompt.key = key;
  prompt.verbatim = key != "instruction" && key != "problem";
  if (!prompt.verbatim) prompt.plain = key == "instruction" ? alpaca_prompt(question, rest) : *prompt.plain + "\n\n";
  if (Messages earlier = history(); !earlier.empty()) {
    prompt.messages.insert(prompt.messages.begin(), earlier.begin(), earlier.end());
    prompt.plain.reset();
  }
  return prompt;
}

Prompt RecordParts::named_prompt(const std::string& column) {
  Prompt prompt = holds_messages(column) ? conversation(column) : lone_question(fields_.text(column));
  prompt.key = column;
  untrain(prompt.messages);
  return prompt;
}

Prompt RecordParts::lone_question(std::string text) {
  return {.messages = {{.role = "user", .content = text}}, .plain = std::move(text), .verbatim = true};
}

Messages RecordParts::answer(std::string_view key) {
  if (holds_messages(key)) return conversation(key).messages;
  std::string content = fields_.text(key);
  if (const Json* thinking = fields_.peek("thinking");
      options_.kind == RecordKind::Answer && thinking != nullptr && thinking->is_string()) {
    if (const std::string thought = fields_.text("thinking");
        !thought.empty() && !content.starts_with(text::kThinkOpen))
      content = format_text("{}\n{}\n{}\n\n{}", text::kThinkOpen, thought, text::kThinkClose, content);
  }
  Messages messages;
  messages.push_back({.role = "assistant", .content = std::move(content), .trained = true});
  return messages;
}

const Json& RecordParts::tools() {
  if (tools_) return *tools_;
  const std::string_view key = fields_.first_of({"tools", "functions"});
  const Json* request = fields_.peek("input");  // OpenAI's pairs keep them beside the prompt's messages
  const Json* nested =
      request != nullptr && text::member(*request, "messages") != nullptr ? text::member(*request, "tools") : nullptr;
  tools_ = std::make_shared<const Json>(text::standard_tools(!key.empty()        ? fields_.take(key)
                                                             : nested != nullptr ? *nested
                                                                                 : Json()));
  return *tools_;
}

Example RecordParts::plain(std::vector<Exchange> exchanges) {
  std::erase_if(exchanges, [](const Exchange& each) { return is_blank(each.prompt) && is_blank(each.answer); });
  return {.exchanges = std::move(exchanges), .verbatim = true};
}

Example RecordParts::example(Prompt prompt, Messages answer) {
  const bool is_lone = prompt.plain && answer.size() == 1 && answer.front().calls.empty();
  if (is_lone && is_blank(prompt.messages.front().content) && is_blank(answer.front().content)) return {};
  Messages messages = std::move(prompt.messages);
  std::ranges::move(answer, std::back_inserter(messages));
  const bool has_system = !messages.empty() && messages.front().role == "system";
  const std::string system = has_system ? "" : fields_.optional_text(fields_.first_of({"system", "system_prompt"}));
  if (is_lone && !has_chat_template_ && tools().empty()) {
    Example example =
        plain({{system + (system.empty() ? "" : "\n\n") + *prompt.plain, std::move(messages.back().content)}});
    example.verbatim = prompt.verbatim;
    return example;
  }
  if (!system.empty() && !messages.empty()) messages.insert(messages.begin(), {.role = "system", .content = system});
  if (!messages.empty()) messages.front().trained = false;  // an opening turn of the assistant's follows no prompt
  if (!has_chat_template_) return as_plain_text(messages);

  Example example{.chat = {.messages = std::move(messages)}};
  if (!tools().empty()) example.chat.tools = tools_;
  if (fields_.has("chat_template_kwargs")) {
    Json variables = structured(fields_.take("chat_template_kwargs"));
    if (!variables.is_object()) throw InputError("'chat_template_kwargs' must be an object");
    // Null is a table's padding, and the server drops it too.
    for (auto field = variables.begin(); field != variables.end();)
      field = field->is_null() ? variables.erase(field) : std::next(field);
    example.chat.variables = std::make_shared<const Json>(std::move(variables));
  }
  return example;
}

Example RecordParts::as_plain_text(const Messages& messages) {
  Example example;
  std::string prompt;
  for (const ChatMessage& message : messages) {
    if (message.role == "tool" || !message.calls.empty() || !tools().empty())
      throw InputError("tools, calls and results need a chat template; name one with --chat-template");
    if (message.trained) {
      example.exchanges.push_back({std::exchange(prompt, {}), message.content});
    } else {
      prompt += message.role == "user" ? alpaca_prompt(message.content, "") : message.content + "\n\n";
    }
  }
  return example;
}

}  // namespace ferrule::data
