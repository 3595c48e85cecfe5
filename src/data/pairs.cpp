#include "data/pairs.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "data/text_reader.h"
#include "text/json_values.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

[[noreturn]] void refuse_without_prompt(const text::LooseFields& fields, std::string_view detail = "") {
  throw InputError(
      "the two answers share no prompt{}: the fields are {}. Put it in prompt, question, instruction or "
      "conversations, or name its field with --prompt-column",
      detail, fields.names());
}

Prompt find_prompt(RecordParts& record, const Messages& chosen) {
  text::LooseFields& fields = record.fields();
  if (!record.options().prompt_column.empty()) return record.named_prompt(record.options().prompt_column);
  Prompt prompt;
  const Json* request = fields.peek("input");
  if (request != nullptr && text::member(*request, "messages") != nullptr) {
    prompt = {record.messages_in(fields.take("input")["messages"], "input"), "input"};
  } else if (const auto key = record.conversation_key(); !key.empty() && !record.holds_messages("prompt")) {
    prompt = record.conversation(key);
    Messages& messages = prompt.messages;
    // It may go on with the chosen answer, or be only the rounds before the question.
    const std::string_view question = record.question_key();
    if (!question.empty() && !record.holds_question(messages, question)) {
      std::ranges::move(record.question(question).messages, std::back_inserter(messages));
    } else {
      while (!messages.empty() && messages.back().role == "assistant") messages.pop_back();
    }
  } else if (const auto question = record.question_key(); !question.empty()) {
    prompt = record.question(question);
  } else if (const auto passage = fields.first_of({"context", "text"}); !passage.empty()) {
    const std::string text = fields.spelled(passage, *fields.peek(passage));
    if (!chosen.front().content.starts_with(text) && !text.ends_with(chosen.front().content))
      prompt = record.question(passage);
  }
  untrain(prompt.messages);
  return prompt;
}

// Two whole texts, whose common start is the prompt.
std::vector<Example> split_texts(const text::LooseFields& fields, const std::string& one, const std::string& other) {
  auto shared = static_cast<size_t>(std::ranges::mismatch(one, other).in1 - one.begin());
  while (shared > 0 && shared < one.size() && text::is_continuation_byte(one[shared])) --shared;
  const std::string_view start = std::string_view(one).substr(0, shared);
  // Two words, such as "It is", start many an answer.
  const bool is_prompt = std::ranges::count(text::without_leading_blank(start), ' ') >= 3 ||
                         text::without_leading_blank(start).find_first_of("\n:?=") != std::string_view::npos ||
                         std::ranges::count_if(start, text::is_continuation_byte) > 8;  // a script without spaces
  if (!is_prompt) refuse_without_prompt(fields);
  // Two answers may well start alike, while their question stands in a field whose name we do not know.
  for (const std::string& key : fields.unread()) {
    const Json& value = fields.json()[key];
    const bool is_prose = value.is_string() && value.get_ref<const std::string&>().find(' ') != std::string::npos;
    if (start.find('\n') == std::string_view::npos && (is_prose || value.is_array()))
      refuse_without_prompt(fields, format_text(" but {}, and {} may hold it", text::quoted(start), text::quoted(key)));
  }
  if (one[shared - 1] == ' ') --shared;
  return {RecordParts::plain({{one.substr(0, shared), one.substr(shared)}}),
          RecordParts::plain({{one.substr(0, shared), other.substr(shared)}})};
}

// Takes the messages with which both conversations start off them, and leaves at least one of each.
Messages take_shared(Messages& chosen, Messages& rejected) {
  const auto shared = std::min(
      {std::ranges::mismatch(chosen, rejected).in1 - chosen.begin(), std::ssize(chosen) - 1, std::ssize(rejected) - 1});
  Messages start(chosen.begin(), chosen.begin() + shared);
  chosen.erase(chosen.begin(), chosen.begin() + shared);
  rejected.erase(rejected.begin(), rejected.begin() + shared);
  untrain(start);
  return start;
}

}  // namespace

Reading read_pair(RecordParts& record) {
  text::LooseFields& fields = record.fields();
  const auto key_of = [&](text::LooseFields::Keys keys) {
    return std::string(fields.first_of(keys).empty() ? *keys.begin() : fields.first_of(keys));
  };
  const std::string chosen_key = key_of({"chosen", "preferred_output", "chosen_response"});
  const std::string rejected_key = key_of({"rejected", "non_preferred_output", "rejected_response"});
  const std::string sides = format_text("{}/{}", chosen_key, rejected_key);
  Messages chosen = record.answer(chosen_key);
  Messages rejected = record.answer(rejected_key);
  if (chosen.empty() || rejected.empty())
    throw InputError("'{}' has no message", chosen.empty() ? chosen_key : rejected_key);

  Prompt prompt;
  if (chosen.front().role != "assistant" && rejected.front().role != "assistant") {
    // Whole conversations hold their prompt, whatever a further field repeats of it.
    prompt.messages = take_shared(chosen, rejected);
    if (!prompt.messages.empty() && record.holds_messages("prompt")) {
      // Unless that field holds the turns before them.
      Messages earlier = record.named_prompt("prompt").messages;
      const auto is_shared = [&](const ChatMessage& turn) { return std::ranges::count(prompt.messages, turn) > 0; };
      earlier.erase(std::ranges::find_if(earlier, is_shared), earlier.end());
      prompt.messages.insert(prompt.messages.begin(), earlier.begin(), earlier.end());
    }
  } else if (prompt = find_prompt(record, chosen); prompt.key.empty()) {
    if (!record.holds_messages(chosen_key) && !record.holds_messages(rejected_key))
      return {split_texts(fields, chosen.front().content, rejected.front().content), sides};
    prompt.messages = take_shared(chosen, rejected);
  }
  const auto says_something = [](const ChatMessage& turn) { return !is_blank(turn.content); };
  const bool is_blank_record = prompt.plain && !says_something(chosen.front()) && !says_something(rejected.front());
  if (!std::ranges::any_of(prompt.messages, says_something) && !is_blank_record) refuse_without_prompt(fields);
  if (chosen.front().role != "assistant" || rejected.front().role != "assistant")
    refuse_without_prompt(fields, ", since they differ before the assistant's turn");
  return {{record.example(prompt, std::move(chosen)), record.example(prompt, std::move(rejected))},
          prompt.key.empty() ? sides : format_text("{}/{}", prompt.key, sides)};
}

}  // namespace ferrule::data
