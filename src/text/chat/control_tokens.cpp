#include "text/chat/control_tokens.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/reply/markup.h"
#include "text/unicode.h"

namespace ferrule::text {

ControlTokens::ControlTokens(const Tokenizer& tokenizer, std::span<const int32_t> further) {
  for (const Tokenizer::Added& token : tokenizer.added_tokens()) {
    const bool marks_reply = is_marker(token.content);
    const bool is_further = !marks_reply && std::ranges::find(further, token.id) != further.end();
    // LFM2.5 does not mark <|tool_call_start|> as special.
    const bool is_special = token.special || (marks_reply && token.content.starts_with("<|"));
    if ((!is_special && !is_further) || without_leading_blank(token.content).empty()) continue;
    all_.add(token.content, {}, token.id);
    if (!marks_reply) in_answers_.add(token.content, {}, token.id);
  }
}

std::string ControlTokens::escape(std::string_view text, bool is_answer) const {
  return (is_answer ? in_answers_ : all_).escape(text);
}

Json ControlTokens::escape_json(const Json& value) const {
  if (value.is_string()) return all_.escape(value.get_ref<const std::string&>());
  if (!value.is_structured()) return value;
  Json escaped(value.type());
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (value.is_array()) {
      escaped.push_back(escape_json(*item));
    } else {
      escaped.get_ref<Json::object_t&>().emplace_back(all_.escape(item.key()), escape_json(*item));
    }
  }
  return escaped;
}

}  // namespace ferrule::text
