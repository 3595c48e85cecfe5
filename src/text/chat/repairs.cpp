#include "text/chat/repairs.h"

#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <utility>

#include "core/error.h"
#include "text/reply/markup.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

using Messages = std::vector<ChatMessage>;

bool is_system(const ChatMessage& message) { return message.role == "system"; }

std::string example_call(const Markup& markup) {
  if (markup.format == CallFormat::Gemma4) return R"(<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:NUMBER}<tool_call|>)";
  if (markup.format == CallFormat::Harmony) return "a JSON object on the commentary channel, to=functions.NAME";
  if (markup.format == CallFormat::Lfm2) return "<|tool_call_start|>[NAME(KEY=VALUE)]<|tool_call_end|>";
  if (!markup.arguments_key.empty()) {
    const std::string call = format_text(R"({{"name": NAME, "{}": OBJECT}})", markup.arguments_key);
    if (markup.lists_calls) return format_text("{}[{}]", markup.block_open, call);
    return markup.block_close.empty() ? call : format_text("{}\n{}\n{}", markup.block_open, call, markup.block_close);
  }
  const std::string arguments =
      markup.names_outside
          ? "OBJECT"
          : format_text("{}KEY{}{}VALUE{}", markup.key_open, markup.key_close, markup.value_open, markup.value_close);
  return format_text("{}{}NAME{}{}{}{}", markup.block_open, markup.name_open, markup.name_close, arguments,
                     markup.call_close, markup.block_close);
}

void append_paragraph(std::string& text, std::string_view paragraph) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

}  // namespace

void separate_reasoning(ChatMessage& message) {
  if (message.role != "assistant" || !message.reasoning.empty()) return;
  const std::string_view content = without_leading_blank(message.content);
  if (content.starts_with("<|channel|>")) {  // a whole Harmony reply, as `infer` and the library give it
    ReplyParser parser({.format = CallFormat::Harmony}, Json::array());
    std::vector<ReplyPiece> pieces = parser.push(content);
    std::ranges::move(parser.finish(), std::back_inserter(pieces));
    if (pieces.empty()) return;
    message.content.clear();
    for (const auto& [kind, piece] : pieces)
      (kind == ReplyPiece::Kind::Reasoning ? message.reasoning : message.content) += piece;
    return;
  }
  for (const ReasoningFormat format : {ReasoningFormat::Think, ReasoningFormat::Gemma4}) {
    const ReasoningMarks& marks = marks_of(format);
    const size_t end = content.starts_with(marks.open) ? content.find(marks.close) : std::string_view::npos;
    if (end == std::string_view::npos) continue;
    message.reasoning = without_outer_blank(content.substr(marks.open.size(), end - marks.open.size()));
    message.content = std::string(without_leading_blank(content.substr(end + marks.close.size())));
    return;
  }
}

void link_results(Messages& messages) {
  std::unordered_map<std::string_view, std::string_view> names;
  std::deque<const ToolCall*> unanswered;
  size_t count = 0;
  for (ChatMessage& message : messages) {
    if (!message.calls.empty()) unanswered.clear();
    for (ToolCall& call : message.calls) {
      ++count;
      if (call.id.empty()) call.id = format_text("call_{}", count);
      names[call.id] = call.name;
      unanswered.push_back(&call);
    }
    if (message.role != "tool") continue;
    if (!unanswered.empty()) {
      if (message.call_id.empty()) message.call_id = unanswered.front()->id;
      unanswered.pop_front();
    }
    if (const auto name = names.find(message.call_id); message.name.empty() && name != names.end())
      message.name = name->second;
  }
}

void spell_out_tools(Conversation& conversation) {
  Messages& messages = conversation.messages;
  for (ChatMessage& message : messages) {
    for (const ToolCall& call : std::exchange(message.calls, {})) {
      append_line(message.content, format_text("<tool_call>\n{{\"name\": {}, \"arguments\": {}}}\n</tool_call>",
                                               json_text(call.name), call.arguments));
    }
    if (message.role != "tool") continue;
    message = {.role = "user",
               .content = format_text("<tool_response>\n{}\n</tool_response>", message.content),
               .number = message.number};
  }
  describe_tools(conversation, CallFormat::Qwen3);
}

void describe_tools(Conversation& conversation, CallFormat format) {
  Messages& messages = conversation.messages;
  const auto tools = std::exchange(conversation.tools, nullptr);
  if (!tools) return;
  std::string guide = "You can use these tools:\n";
  for (const Json& tool : *tools) guide += json_text(tool.at("function")) + '\n';
  guide += "To use one, write the following, then wait for its result:\n" + example_call(markup_of(format));
  messages.insert(std::ranges::find_if_not(messages, is_system), {.role = "system", .content = guide});
  join_opening_instructions(messages);
}

void separate_calls(Messages& messages) {
  Messages given = std::exchange(messages, {});
  for (auto next = given.begin(); next != given.end();) {
    ChatMessage& message = *next++;
    if (message.calls.size() < 2) {
      messages.push_back(std::move(message));
      continue;
    }
    std::unordered_map<std::string, Messages> results;
    const std::vector<ToolCall> calls = std::exchange(message.calls, {});
    for (const ToolCall& call : calls) results[call.id];
    for (; next != given.end() && next->role == "tool" && results.contains(next->call_id); ++next)
      results[next->call_id].push_back(std::move(*next));
    for (const ToolCall& call : calls) {
      messages.emplace_back(message).calls = {call};
      message.content.clear();
      message.reasoning.clear();
      std::ranges::move(std::exchange(results[call.id], {}), std::back_inserter(messages));
    }
  }
}

void separate_text_from_calls(Messages& messages) {
  for (ChatMessage& message : std::exchange(messages, {})) {
    if (!message.calls.empty() && !without_leading_blank(message.content).empty()) {
      if (message.trained) {
        throw InputError(
            "the chat template leaves out the text beside the call in message {}; remove that text, or name another "
            "template with --chat-template",
            message.number);
      }
      messages.push_back(
          {.role = "assistant", .content = std::exchange(message.content, {}), .number = message.number});
    }
    messages.push_back(std::move(message));
  }
}

void join_opening_instructions(Messages& messages) {
  const auto end = std::ranges::find_if_not(messages, is_system);
  if (end - messages.begin() < 2) return;
  for (auto later = messages.begin() + 1; later != end; ++later) messages.front().content += "\n\n" + later->content;
  messages.erase(messages.begin() + 1, end);
}

void give_late_instructions_to_user(Messages& messages) {
  for (size_t index = 1; index < messages.size(); ++index) {
    if (is_system(messages[index])) messages[index].role = "user";
  }
}

void give_opening_instructions_to_user(Messages& messages) {
  if (messages.empty() || !is_system(messages.front())) return;
  messages.front().role = "user";
  if (messages.size() < 2 || messages[1].role != "user") return;
  append_paragraph(messages.front().content, messages[1].content);
  messages.erase(messages.begin() + 1);
}

void alternate_roles(Messages& messages) {
  for (ChatMessage& message : std::exchange(messages, {})) {
    if (message.role == "assistant" && (messages.empty() || (messages.size() == 1 && is_system(messages.front()))))
      messages.push_back({.role = "user"});
    ChatMessage* before = messages.empty() ? nullptr : &messages.back();
    if (before == nullptr || before->role != message.role || message.role == "tool" || !before->calls.empty() ||
        !message.calls.empty()) {
      messages.push_back(std::move(message));
      continue;
    }
    append_paragraph(before->content, message.content);
    append_paragraph(before->reasoning, message.reasoning);
    before->trained = before->trained && message.trained;
  }
}

}  // namespace ferrule::text
