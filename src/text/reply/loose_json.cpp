#include "text/reply/loose_json.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/json_values.h"

namespace ferrule::text {
namespace {

bool is_among(char letter, std::string_view letters) { return letters.find(letter) != std::string_view::npos; }

Match has_hex_digits(const Reply& reply, size_t at, size_t count) {
  const std::string_view digits = std::string_view(reply.text).substr(at, count);
  if (!std::ranges::all_of(digits, [](unsigned char letter) { return std::isxdigit(letter) != 0; })) return Match::No;
  return digits.size() == count ? Match::Yes : reply.ended ? Match::No : Match::Undecided;
}

}  // namespace

bool LooseJson::copy_object(Reply& reply, std::string& copy) {
  while (reply.at < reply.text.size()) {
    const char letter = reply.text[reply.at];
    const bool is_outside = quote_ == 0;
    if (is_outside && is_among(letter, "<`")) return true;
    if (!(is_outside ? copy_outside(reply, copy) : copy_in_string(reply, copy))) return false;
    if (is_outside && letter == '{') ++braces_;
    if (is_outside && letter == '}' && --braces_ == 0) return true;
  }
  return false;
}

std::optional<std::string> LooseJson::mend(std::string_view text) {
  Reply reply{.text = std::string(text), .ended = true};
  LooseJson reader;
  std::string copy;
  while (reply.at < reply.text.size())
    reader.quote_ == 0 ? reader.copy_outside(reply, copy) : reader.copy_in_string(reply, copy);
  Json value;
  return try_parse_json(copy, value) ? std::optional(copy) : std::nullopt;
}

bool LooseJson::copy_in_string(Reply& reply, std::string& copy) {
  const auto take = [&](size_t count, std::string_view spelling) { return copy += spelling, reply.at += count, true; };
  const char letter = reply.text[reply.at];
  if (letter == quote_) return quote_ = 0, take(1, "\"");
  if (letter == '"' || static_cast<uint8_t>(letter) < ' ') return take(1, json_escaped({&letter, 1}));
  if (letter != '\\') return take(1, {&letter, 1});

  if (reply.at + 1 == reply.text.size()) return reply.ended && take(1, "\\");
  const char next = reply.text[reply.at + 1];
  const bool is_python = quote_ == '\'';
  if (is_among(next, "\"\\/bfnrt")) return take(2, reply.between(reply.at, reply.at + 2));
  if (is_python && next == '\'') return take(2, "'");
  if (next == 'u' || (is_python && next == 'x')) {
    const Match is_code = has_hex_digits(reply, reply.at + 2, next == 'u' ? 4 : 2);
    if (is_code == Match::Undecided) return false;
    if (is_code == Match::Yes) return take(2, next == 'u' ? "\\u" : "\\u00");
  }
  return take(1, "\\\\");
}

bool LooseJson::copy_outside(Reply& reply, std::string& copy) {
  char letter = reply.text[reply.at];
  if (letter == ',') {
    const Probe after = reply.probe(reply.at + 1).blank();
    const Match closes = after.literal("}").otherwise(after.literal("]")).otherwise(after.literal(")")).match();
    if (closes == Match::Undecided) return false;
    if (closes == Match::Yes) return ++reply.at, true;
  }
  for (const auto& [python, json] : {std::pair("True", "true"), {"False", "false"}, {"None", "null"}}) {
    const Probe constant = reply.probe().only_if(expects_value_).literal(python);
    if (constant.match() == Match::Undecided) return false;
    if (constant.match() == Match::No) continue;
    copy += json;
    reply.at = constant.at();
    expects_value_ = false;
    return true;
  }
  if (letter == '"' || (letter == '\'' && expects_value_)) {
    quote_ = std::exchange(letter, '"');
  } else if (letter == '(' && expects_value_) {
    letter = '[';
    ++tuples_;
  } else if (letter == ')' && tuples_ > 0) {
    letter = ']';
    --tuples_;
  }
  if (!is_among(letter, kBlank)) expects_value_ = is_among(letter, "{[,:");
  copy += letter;
  ++reply.at;
  return true;
}

}  // namespace ferrule::text
