#include "text/chat/call_placement.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/added_tokens.h"
#include "text/reply/literals.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

// The mark is kEscape and this, U+FDD2. No message can spell that, since its own kEscape is doubled.
constexpr std::string_view kPlace = "\xEF\xB7\x92";

}  // namespace

void Preambles::take(const ChatMessage& message, Json& for_template) {
  if (markup_.call_start.empty() || message.calls.empty() || message.content.empty()) return;
  for_template["content"] = "";
  if (without_leading_blank(message.content).empty()) return;
  texts_.emplace_back(message.content);
  for_template["tool_calls"][0]["function"]["name"] = format_text("{}{}{}", kEscape, kPlace, message.calls[0].name);
}

std::string Preambles::put_back(std::string rendering) const {
  if (texts_.empty()) return rendering;
  std::string text;
  auto preamble = texts_.begin();
  std::string_view rest = rendering;
  for (size_t at = rest.find(kEscape); at != std::string_view::npos; at = rest.find(kEscape)) {
    const std::string_view escaped = character_at(rest, at + kEscape.size());
    const size_t end = at + kEscape.size() + escaped.size();
    text += rest.substr(0, escaped == kPlace ? at : end);
    rest.remove_prefix(end);
    // A result repeats the name, and its mark is only removed.
    if (escaped != kPlace || !text.ends_with(markup_.call_start) || preamble == texts_.end()) continue;
    text.insert(text.size() - markup_.call_start.size(),
                format_text("{}{}{}", markup_.preamble_open, *preamble++, markup_.preamble_close));
  }
  return text.append(rest);
}

std::string python_calls(const std::vector<ToolCall>& calls, const Markup& markup) {
  std::string list;
  for (const ToolCall& call : calls) {
    const Json arguments = parse_arguments(call.arguments);
    std::string written;
    for (const auto& [key, value] : arguments.items())
      written += (written.empty() ? "" : ", ") + key + '=' + python_literal(value);
    list += format_text("{}{}({})", list.empty() ? "" : ", ", call.name, written);
  }
  return format_text("{}[{}]{}", markup.block_open, list, markup.block_close);
}

}  // namespace ferrule::text
