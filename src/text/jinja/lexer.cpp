#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

#include "core/error.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace ferrule::jinja {
namespace {

using Kind = Token::Kind;
constexpr size_t kNotFound = std::string_view::npos;

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }
bool starts_name(char byte) { return byte == '_' || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z'); }

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), line_(line) {}

  std::vector<Token> run() && {
    while (at_ < source_.size()) {
      const size_t opening = find_opening();
      read_text(opening);
      if (opening == source_.size()) break;
      if (peek(1) == '#') {
        skip_comment();
      } else if (const auto end = end_of_bare_tag(at_, "raw")) {
        read_raw(*end);
      } else {
        read_tag();
      }
    }
    emit(Kind::End);
    return std::move(tokens_);
  }

 private:
  char byte_at(size_t at) const { return at < source_.size() ? source_[at] : '\0'; }
  char peek(size_t ahead = 0) const { return byte_at(at_ + ahead); }
  bool is_sign_at(size_t at) const { return byte_at(at) == '-' || byte_at(at) == '+'; }
  size_t after_space(size_t at) const { return source_.size() - stripped(source_.substr(at), Side::Left).size(); }
  void emit(Kind kind, std::string text = {}) { tokens_.push_back({kind, std::move(text), line_}); }

  void move_to(size_t at) {
    line_ += static_cast<int>(std::ranges::count(source_.substr(at_, at - at_), '\n'));
    at_ = at;
  }

  bool accept(std::string_view text) {
    if (!source_.substr(at_).starts_with(text)) return false;
    move_to(at_ + text.size());
    return true;
  }

  size_t find_opening() const {
    for (size_t at = at_; (at = source_.find('{', at)) != kNotFound; ++at) {
      if (byte_at(at + 1) == '{' || byte_at(at + 1) == '%' || byte_at(at + 1) == '#') return at;
    }
    return source_.size();
  }

  // The text up to the tag at `opening`, less the white space that the tag takes.
  void read_text(size_t opening) {
    std::string_view text = source_.substr(at_, opening - at_);
    const char sign = byte_at(opening + 2);
    if (sign == '-') {
      text = stripped(text, Side::Right);
    } else if (opening < source_.size() && sign != '+' && byte_at(opening + 1) != '{') {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || at_ == 0 || source_[at_ - 1] == '\n';
      if (starts_line && stripped(text.substr(line_start), Side::Left).empty()) text = text.substr(0, line_start);
    }
    if (!text.empty()) emit(Kind::Text, std::string(text));
    move_to(opening);
  }

  void skip_after_block(char sign) {
    if (sign == '-') {
      move_to(after_space(at_));
    } else if (sign != '+') {
      accept("\n");
    }
  }

  void skip_comment() {
    const size_t body = at_ + (is_sign_at(at_ + 2) ? 3 : 2);
    const size_t closing = source_.find("#}", body);
    if (closing == kNotFound) throw InputError("a comment is never closed");
    move_to(closing + 2);
    skip_after_block(closing > body ? source_[closing - 1] : '\0');
  }

  // Where a tag that holds only `name` ends, if one starts at `opening`.
  std::optional<size_t> end_of_bare_tag(size_t opening, std::string_view name) const {
    if (byte_at(opening + 1) != '%') return std::nullopt;
    size_t at = after_space(opening + (is_sign_at(opening + 2) ? 3 : 2));
    if (!source_.substr(at).starts_with(name)) return std::nullopt;
    at = after_space(at + name.size());
    if (is_sign_at(at)) ++at;
    return source_.substr(at).starts_with("%}") ? std::optional(at + 2) : std::nullopt;
  }

  void read_raw(size_t body) {
    move_to(source_[body - 3] == '-' ? after_space(body) : body);
    for (size_t opening = at_; (opening = source_.find("{%", opening)) != kNotFound; ++opening) {
      if (const auto end = end_of_bare_tag(opening, "endraw")) {
        read_text(opening);
        move_to(*end);
        skip_after_block(source_[*end - 3]);
        return;
      }
    }
    throw InputError("'raw' is never closed");
  }

  void read_tag() {
    const bool prints = peek(1) == '{';
    const int first_line = line_;
    emit(prints ? Kind::PrintBegin : Kind::TagBegin, prints ? "{{" : "{%");
    move_to(at_ + (is_sign_at(at_ + 2) ? 3 : 2));
    open_braces_ = 0;
    for (move_to(after_space(at_)); !read_closing(prints); move_to(after_space(at_))) {
      if (at_ == source_.size()) throw InputError("the tag from line {} is never closed", first_line);
      read_word();
    }
  }

  bool read_closing(bool prints) {
    const char sign = peek() == '-' || (peek() == '+' && !prints) ? peek() : '\0';
    const size_t closing = at_ + (sign == '\0' ? 0 : 1);
    if (open_braces_ > 0 || !source_.substr(closing).starts_with(prints ? "}}" : "%}")) return false;
    emit(prints ? Kind::PrintEnd : Kind::TagEnd, prints ? "}}" : "%}");
    move_to(closing + 2);
    if (!prints || sign == '-') skip_after_block(sign);
    return true;
  }

  void read_word() {
    if (peek() == '"' || peek() == '\'') {
      read_string();
    } else if (is_digit(peek())) {
      read_number();
    } else if (starts_name(peek())) {
      std::string name;
      while (starts_name(peek()) || is_digit(peek())) name += source_[at_++];
      emit(Kind::Name, std::move(name));
    } else {
      read_symbol();
    }
  }

  void read_symbol() {
    for (const char* symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (!accept(symbol)) continue;
      emit(Kind::Symbol, symbol);
      return;
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(peek()) == kNotFound) {
      throw InputError("unexpected character '{}'", text::character_at(source_, at_));
    }
    if (peek() == '{' || peek() == '}') open_braces_ += peek() == '{' ? 1 : -1;
    emit(Kind::Symbol, std::string(1, source_[at_++]));
  }

  void read_digits(std::string& digits) {
    for (; is_digit(peek()) || (peek() == '_' && is_digit(peek(1))); ++at_) {
      if (peek() != '_') digits += peek();
    }
  }

  void read_number() {
    const bool is_index = source_[at_ - 1] == '.';  // as in calls.0.name
    std::string digits;
    read_digits(digits);
    const size_t whole_digits = digits.size();
    if (!is_index && peek() == '.' && is_digit(peek(1))) {
      digits += source_[at_++];
      read_digits(digits);
    }
    if (!is_index && (peek() | 0x20) == 'e' && is_digit(peek(is_sign_at(at_ + 1) ? 2 : 1))) {
      while (!is_digit(peek())) digits += source_[at_++];
      read_digits(digits);
    }
    const Kind kind = digits.size() == whole_digits ? Kind::Integer : Kind::Float;
    emit(kind, std::move(digits));
  }

  void read_string() {
    const char quote = source_[at_++];
    const int first_line = line_;
    std::string value;
    while (peek() != quote) {
      if (at_ == source_.size()) throw InputError("the string from line {} is never closed", first_line);
      if (accept("\\")) {
        read_escape(value);
      } else {
        value += peek();
        move_to(at_ + 1);
      }
    }
    ++at_;
    emit(Kind::String, std::move(value));
  }

  // Python's escapes. The backslash of any other stays.
  void read_escape(std::string& value) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    if (const size_t index = kLetters.find(peek()); index != kNotFound) {
      value += kMeanings[index];
      ++at_;
    } else if (const size_t size = std::string_view("xuU").find(peek()); size != kNotFound) {
      ++at_;
      read_code_point(value, 16, size_t{2} << size);
    } else if (peek() >= '0' && peek() <= '7') {
      read_code_point(value, 8, 3);
    } else if (peek() == 'N') {
      throw InputError("the escape '\\N' is not supported");
    } else if (!accept("\n")) {
      value += '\\';
    }
  }

  void read_code_point(std::string& value, int base, size_t most_digits) {
    const std::string_view digits = source_.substr(at_, most_digits);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    const auto used = static_cast<size_t>(end - digits.data());
    if ((base == 16 && used < most_digits) || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
      throw InputError("an escape in a string is not a character");
    }
    text::append_code_point(value, code);
    at_ += used;
  }

  std::string_view source_;
  int& line_;
  size_t at_ = 0;
  int open_braces_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
  std::string plain = text::replaced(text::replaced(source, "\r\n", "\n"), "\r", "\n");
  if (plain.ends_with('\n')) plain.pop_back();
  line = 1;
  return Lexer(plain, line).run();
}

}  // namespace ferrule::jinja
