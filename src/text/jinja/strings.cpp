#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>

#include "text/jinja/budget.h"
#include "text/jinja/print.h"
#include "text/unicode.h"

namespace ferrule::jinja {
namespace {

using text::character_at;
using text::character_before;
constexpr size_t kNotFound = std::string_view::npos;

// The length of the run of characters at one end of `text` that `accept` takes.
template <class Accept>
size_t run_length(std::string_view text, Side side, const Accept& accept) {
  size_t length = 0;
  while (length < text.size()) {
    const auto character =
        side == Side::Left ? character_at(text, length) : character_before(text, text.size() - length);
    if (!accept(character)) break;
    length += character.size();
  }
  return length;
}

std::string_view take(std::string_view& text, size_t length, Side side) {
  const std::string_view taken = text.substr(side == Side::Left ? 0 : text.size() - length, length);
  text = text.substr(side == Side::Left ? length : 0, text.size() - length);
  return taken;
}

bool is_python_space(std::string_view character) {
  const char32_t code = text::code_point(character);
  return text::is_white_space(code) || (code >= 0x1C && code <= 0x1F);
}

bool is_line_break(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 || code == 0x2028 ||
         code == 0x2029;
}

bool starts_word(Casing casing, std::string_view previous) {
  if (previous.empty()) return true;
  if (casing == Casing::TitleAfterSpaces) return is_python_space(previous) || previous.find_first_of("-({[<") == 0;
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(text::code_point(previous)));
  return casing == Casing::TitleAfterNonLetters && (category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT);
}

const Value& format_field(std::string_view field, const Arguments& arguments, size_t& next_index) {
  size_t index = field.empty() ? next_index++ : kNotFound;
  if (std::from_chars(field.data(), field.data() + field.size(), index).ptr == field.data() + field.size()) {
    if (index >= arguments.positional.size()) throw InputError("format lacks an argument for a field");
    return arguments.positional[index];
  }
  if (const Value* named = find_entry(arguments.named, Value::of_view(field))) return *named;
  throw InputError("the format field '{{{}}}' has no argument or is not supported", field);
}

}  // namespace

std::string_view stripped(std::string_view text, Side side, const Value& characters) {
  const auto unwanted = [&](std::string_view character) {
    if (characters.absent()) return is_python_space(character);
    spend(characters.text().size());
    return characters.text().find(character) != kNotFound;
  };
  if (side != Side::Right) text.remove_prefix(run_length(text, Side::Left, unwanted));
  if (side != Side::Left) text.remove_suffix(run_length(text, Side::Right, unwanted));
  return text;
}

Items split(std::string_view text, const Value& separator, int64_t limit, Side from) {
  Items parts;
  if (separator.absent()) {
    const auto in_word = [](std::string_view character) { return !is_python_space(character); };
    for (text = stripped(text, from); !text.empty(); text = stripped(text, from)) {
      const size_t length = std::ssize(parts) == limit ? text.size() : run_length(text, from, in_word);
      parts.push_back(Value::of_view(take(text, length, from)));
    }
  } else {
    const std::string& mark = separator.text();
    if (mark.empty()) throw InputError("split needs a separator that is not empty");
    spend_on_search(text, mark);
    while (std::ssize(parts) != limit) {
      const size_t at = from == Side::Left ? text.find(mark) : text.rfind(mark);
      if (at == kNotFound) break;
      parts.push_back(Value::of_view(take(text, from == Side::Left ? at : text.size() - at - mark.size(), from)));
      take(text, mark.size(), from);
    }
    parts.push_back(Value::of_view(text));
  }
  if (from == Side::Right) std::ranges::reverse(parts);
  return parts;
}

Items split_lines(std::string_view text, bool keep_ends) {
  Items lines;
  while (!text.empty()) {
    const size_t end = run_length(
        text, Side::Left, [](std::string_view character) { return !is_line_break(text::code_point(character)); });
    const size_t next = end + (text.substr(end).starts_with("\r\n") ? 2 : character_at(text, end).size());
    lines.push_back(Value::of_view(text.substr(0, keep_ends ? next : end)));
    text.remove_prefix(next);
  }
  return lines;
}

std::string joined(const Items& items, std::string_view separator) {
  spend(items.size() * kStepWork);
  std::string result;
  for (const Value& item : items) {
    if (&item != items.data()) result += separator;
    result += to_text(item);
    check_text_size(result.size());
  }
  return result;
}

std::string repeated(std::string_view text, int64_t count) {
  std::string result;
  if (text.empty() || count <= 0) return result;
  check_text_size(std::min(static_cast<size_t>(count), kMaxTextBytes + 1) * text.size());
  while (count-- > 0) result += text;
  return result;
}

std::string with_replacements(std::string_view text, std::string_view pattern, std::string_view replacement,
                              int64_t limit) {
  spend_on_search(text, pattern);
  std::string result;
  for (int64_t count = 0; count != limit; ++count) {
    size_t at = text.find(pattern);
    // An empty pattern matches before each character and at the end.
    if (pattern.empty() && count > 0) at = text.empty() ? kNotFound : character_at(text, 0).size();
    if (at == kNotFound) break;
    result.append(text, 0, at).append(replacement);
    check_text_size(result.size());
    text.remove_prefix(at + pattern.size());
  }
  return result.append(text);
}

void spend_on_search(std::string_view text, std::string_view pattern) {
  if (pattern.size() <= text.size()) spend((text.size() - pattern.size() + 1) * (1 + pattern.size() / 64));
}

std::string recased(std::string_view text, Casing casing) {
  spend(4 * text.size());
  std::string result;
  std::string_view previous;
  for (size_t at = 0; at < text.size(); at += previous.size()) {
    const std::string_view character = character_at(text, at);
    const auto code = static_cast<utf8proc_int32_t>(text::code_point(character));
    const bool upper = casing == Casing::Upper || (casing != Casing::Lower && starts_word(casing, previous));
    const bool is_sharp_s = code == 0xDF;
    const auto changed = upper && !is_sharp_s ? utf8proc_toupper(code) : utf8proc_tolower(code);
    text::append_code_point(result, static_cast<char32_t>(changed));
    previous = character;
  }
  return result;
}

std::string percent_formatted(std::string_view pattern, const Items& values) {
  spend(pattern.size());
  std::string result;
  size_t used = 0;
  for (size_t at = 0; (at = pattern.find('%')) != kNotFound; pattern.remove_prefix(at + 2)) {
    result += pattern.substr(0, at);
    const std::string_view conversion = character_at(pattern, at + 1);
    if (conversion == "%") {
      result += '%';
      continue;
    }
    if (used == values.size()) throw InputError("the format string has more fields than values");
    const Value& value = values[used++];
    if (conversion == "s" || conversion == "r") {
      result += conversion == "s" ? to_text(value) : to_repr(value);
    } else if (conversion == "d") {
      result += std::to_string(value.integer());
    } else {
      throw InputError("the format '%{}' is not supported", conversion);
    }
    check_text_size(result.size());
  }
  if (used < values.size()) throw InputError("the format string has fewer fields than values");
  return result.append(pattern);
}

std::string brace_formatted(std::string_view pattern, const Arguments& arguments) {
  std::string result;
  size_t next_index = 0;
  for (size_t at = 0; (at = pattern.find_first_of("{}")) != kNotFound;) {
    result += take(pattern, at, Side::Left);
    if (pattern.starts_with("{{") || pattern.starts_with("}}")) {
      result += take(pattern, 2, Side::Left)[0];
      continue;
    }
    const size_t end = pattern.find('}');
    if (end == 0 || end == kNotFound) throw InputError("the format string has a single '{}'", pattern[0]);
    result += to_text(format_field(take(pattern, end + 1, Side::Left).substr(1, end - 1), arguments, next_index));
    check_text_size(result.size());
  }
  return result.append(pattern);
}

}  // namespace ferrule::jinja
