#include "text/jinja/print.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "text/jinja/budget.h"
#include "text/unicode.h"

namespace ferrule::jinja {
namespace {

using Kind = Value::Kind;

// fmt, like Python, gives the shortest digits, with an exponent below 1e-4 and from 1e16 on.
std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  const std::string digits = format_text("{}", number);
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

bool is_printable(char32_t code) {
  const char group = utf8proc_category_string(static_cast<utf8proc_int32_t>(code))[0];
  return code == ' ' || (group != 'C' && group != 'Z');
}

// `short_escapes` holds the first few of \n, \r, \t, \b and \f. `escape` appends any other character.
template <class Escape>
void append_quoted(std::string& output, std::string_view text, char quote, std::string_view short_escapes,
                   const Escape& escape) {
  constexpr std::string_view kLetters = "nrtbf";
  output += quote;
  for (size_t at = 0; at < text.size();) {
    const std::string_view character = text::character_at(text, at);
    at += character.size();
    if (character[0] == quote || character[0] == '\\') {
      output.append({'\\', character[0]});
    } else if (const size_t index = short_escapes.find(character[0]); index != std::string_view::npos) {
      output.append({'\\', kLetters[index]});
    } else {
      escape(character, text::code_point(character));
    }
    check_text_size(output.size());
  }
  output += quote;
}

void append_python_string(std::string& output, std::string_view text) {
  const bool prefers_double = text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  append_quoted(output, text, prefers_double ? '"' : '\'', "\n\r\t", [&](std::string_view character, uint32_t code) {
    if (is_printable(code)) {
      output += character;
    } else if (code <= 0xFF) {
      output += format_text("\\x{:02x}", code);
    } else {
      output += code <= 0xFFFF ? format_text("\\u{:04x}", code) : format_text("\\U{:08x}", code);
    }
  });
}

void append_repr(std::string& output, const Value& value) {
  spend(kStepWork);
  check_text_size(output.size());
  if (value.is_text()) {
    append_python_string(output, value.text());
  } else if (value.is_indexable()) {
    output += value.is(Kind::List) ? '[' : '(';
    for (const Value& item : value.items()) {
      if (&item != value.items().data()) output += ", ";
      append_repr(output, item);
    }
    if (value.is(Kind::Tuple) && value.length() == 1) output += ',';
    output += value.is(Kind::List) ? ']' : ')';
  } else if (value.is(Kind::Dict)) {
    output += '{';
    for (const auto& entry : value.entries()) {
      if (&entry != value.entries().data()) output += ", ";
      append_repr(output, entry.first);
      output += ": ";
      append_repr(output, entry.second);
    }
    output += '}';
  } else {
    output += value.defined() ? to_text(value) : "Undefined";
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, std::string& output) : style_(style), output_(output) {}

  void write(const Value& value, size_t level) {
    spend(kStepWork);
    if (value.is_text()) {
      write_string(value.text());
    } else if (value.is_indexable()) {
      write_container("[]", value.items(), level, [&](const Value& item) { write(item, level + 1); });
    } else if (value.is(Kind::Dict)) {
      Entries entries = value.entries();
      if (style_.sort_keys) std::ranges::stable_sort(entries, less, &Entries::value_type::first);
      write_container("{}", entries, level, [&](const auto& entry) {
        write_string(entry.first.is_text() ? entry.first.text() : scalar_text(entry.first));
        output_ += style_.key_separator;
        write(entry.second, level + 1);
      });
    } else {
      output_ += scalar_text(value);
    }
  }

 private:
  static std::string scalar_text(const Value& value) {
    if (value.is(Kind::None)) return "null";
    if (value.is(Kind::Bool)) return value.truthy() ? "true" : "false";
    if (!value.is_number()) throw value.not_a("a value that JSON can hold");
    if (std::isnan(value.real())) return "NaN";
    if (std::isinf(value.real())) return value.real() < 0 ? "-Infinity" : "Infinity";
    return to_text(value);
  }

  void write_string(std::string_view text) {
    append_quoted(output_, text, '"', "\n\r\t\b\f", [&](std::string_view character, uint32_t code) {
      if (code >= ' ' && (code < 0x7F || !style_.ensure_ascii)) {
        output_ += character;
      } else if (code <= 0xFFFF) {
        output_ += format_text("\\u{:04x}", code);
      } else {
        output_ += format_text("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
      }
    });
  }

  void break_line(size_t level) {
    if (style_.indent) check_text_size(output_.size() + level * style_.indent->size());
    if (style_.indent) output_ += '\n';
    for (size_t step = 0; style_.indent && step < level; ++step) output_ += *style_.indent;
  }

  template <class Member, class WriteMember>
  void write_container(std::string_view brackets, const std::vector<Member>& members, size_t level,
                       const WriteMember& write_member) {
    output_ += brackets[0];
    for (const Member& member : members) {
      if (&member != members.data()) output_ += style_.item_separator;
      break_line(level + 1);
      write_member(member);
      check_text_size(output_.size());
    }
    if (!members.empty()) break_line(level);
    output_ += brackets[1];
  }

  const JsonStyle& style_;
  std::string& output_;
};

}  // namespace

std::string to_text(const Value& value) {
  if (value.is_text()) {
    spend(value.text().size());
    return value.text();
  }
  if (!value.defined()) return "";
  if (value.is(Kind::None)) return "None";
  if (value.is(Kind::Bool)) return value.truthy() ? "True" : "False";
  if (value.is(Kind::Int)) return std::to_string(value.integer());
  if (value.is(Kind::Float)) return float_text(value.real());
  if (value.is_indexable() || value.is(Kind::Dict)) return to_repr(value);
  throw InputError("printing a {} is not supported", value.type_name());
}

std::string to_repr(const Value& value) {
  std::string output;
  append_repr(output, value);
  spend(output.size());
  return output;
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string output;
  JsonWriter(style, output).write(value, 0);
  return output;
}

std::string to_escaped(const Value& value) {
  std::string result = to_text(value);
  if (value.is(Kind::Markup)) return result;
  for (const auto& [character, entity] :
       {std::pair("&", "&amp;"), {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}) {
    result = text::replaced(result, character, entity);
  }
  return result;
}

}  // namespace ferrule::jinja
