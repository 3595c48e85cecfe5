#include "train/answer_value.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <numbers>
#include <string>
#include <utility>

#include "text/regex.h"
#include "text/unicode.h"

namespace ferrule {
namespace {

using Value = std::optional<double>;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_letter(char letter) { return std::isalpha(static_cast<unsigned char>(letter)) != 0; }

// One spelling for each sign, and none of what only lays a formula out.
std::string simplified(std::string_view text) {
  std::string plain(text);
  for (const auto& [from, to] : std::initializer_list<std::pair<const char*, const char*>>{{"−", "-"},
                                                                                           {"–", "-"},
                                                                                           {"×", "*"},
                                                                                           {"\\times", "*"},
                                                                                           {"\\cdot", "*"},
                                                                                           {"÷", "/"},
                                                                                           {"\\div", "/"},
                                                                                           {"⁄", "/"},
                                                                                           {"π", "\\pi"},
                                                                                           {"√", "\\sqrt "},
                                                                                           {"½", "\\frac12"},
                                                                                           {"¼", "\\frac14"},
                                                                                           {"¾", "\\frac34"},
                                                                                           {"²", "^2"},
                                                                                           {"³", "^3"},
                                                                                           {"\\dfrac", "\\frac"},
                                                                                           {"\\tfrac", "\\frac"},
                                                                                           {"\\left", ""},
                                                                                           {"\\right", ""},
                                                                                           {"\\!", ""},
                                                                                           {"\\,", ""},
                                                                                           {"{,}", ","},
                                                                                           {"\\$", ""},
                                                                                           {"$", ""},
                                                                                           {"€", ""},
                                                                                           {"£", ""},
                                                                                           {"¥", ""},
                                                                                           {"\\%", "%"},
                                                                                           {"^\\circ", ""},
                                                                                           {"^{\\circ}", ""},
                                                                                           {"°", ""},
                                                                                           {"**", ""},
                                                                                           {"\\(", " "},
                                                                                           {"\\)", " "},
                                                                                           {"\\[", " "},
                                                                                           {"\\]", " "}})
    plain = text::replaced(plain, from, to);
  return plain;
}

// Reads arithmetic by recursive descent. A step that finds no value leaves the place undefined.
class Formula {
 public:
  Formula(std::string_view text, size_t at) : text_(text), at_(at) {}

  size_t at() const { return at_; }

  Value sum() {
    skip_spaces();
    Value value = term();
    while (value) {
      skip_spaces();
      const double sign = take("+") ? 1 : take("-") ? -1 : 0;
      if (sign == 0) break;
      skip_spaces();
      const Value next = term();
      value = next ? Value(*value + sign * *next) : next;
    }
    return value;
  }

  // It ends before an operator that no value follows.
  Value term() {
    const double sign = take("-") ? -1 : 1;
    Value value = power();
    while (value) {
      Formula ahead = *this;
      const bool divides = ahead.take("/") || ahead.take(" / ");
      const bool multiplies =
          !divides && (ahead.take("*") || ahead.take(" * ") || ahead.sees("\\sqrt") || ahead.sees("\\pi"));
      const Value next = divides || multiplies ? ahead.power() : Value();
      if (!next) break;
      value = divides ? *value / *next : *value * *next;
      at_ = ahead.at_;
    }
    return value && std::isfinite(*value) ? Value(sign * *value) : Value();
  }

 private:
  static constexpr int kMaxDepth = 12;

  bool sees(std::string_view wanted) const { return text_.substr(at_).starts_with(wanted); }
  bool sees_digit(size_t ahead = 0) const { return at_ + ahead < text_.size() && is_digit(text_[at_ + ahead]); }
  bool take(std::string_view wanted) { return sees(wanted) && (at_ += wanted.size(), true); }
  void skip_spaces() {
    while (take(" ")) continue;
  }
  std::string digits() {
    const size_t begin = at_;
    while (sees_digit()) ++at_;
    return std::string(text_.substr(begin, at_ - begin));
  }

  Value power() {
    const Value base = factor();
    if (!base || !take("^")) return base;
    const double sign = take("-") ? -1 : 1;
    const Value exponent = factor();
    return exponent ? Value(std::pow(*base, sign * *exponent)) : exponent;
  }

  Value factor() {
    if (take("\\pi")) return std::numbers::pi;
    if (take("\\frac")) return fraction();
    if (take("\\sqrt") || take("sqrt")) {
      const Value degree = sees("[") ? group("[", "]") : 2;
      const Value inside = !take(" ") || sees("{") ? argument() : sees("(") ? group("(", ")") : number();
      return degree && inside ? Value(std::pow(*inside, 1 / *degree)) : Value();
    }
    if (sees("(")) return group("(", ")");
    return sees("{") ? group("{", "}") : mixed_number();
  }

  Value group(std::string_view open, std::string_view close) {
    if (++depth_ > kMaxDepth || !take(open)) return {};
    const Value value = sum();
    --depth_;
    return take(close) ? value : Value();
  }

  // LaTeX takes a group, or one digit.
  Value argument() {
    skip_spaces();
    if (sees_digit()) return text_[at_++] - '0';
    return sees("(") ? group("(", ")") : group("{", "}");
  }

  Value fraction() {
    const Value above = argument();
    const Value below = above ? argument() : above;
    return below ? Value(*above / *below) : below;
  }

  // As in 1 1/2.
  Value mixed_number() {
    const Value whole = number();
    if (!whole || *whole != std::floor(*whole)) return whole;
    Formula ahead = *this;
    Value part;
    if (ahead.take("\\frac") || ahead.take(" \\frac")) {
      part = ahead.fraction();
    } else if (const Value above = ahead.take(" ") ? ahead.number() : Value(); above && ahead.take("/")) {
      if (const Value below = ahead.number()) part = *above / *below;
    }
    if (!part || !(*part > 0 && *part < 1)) return whole;
    at_ = ahead.at_;
    return *whole + *part;
  }

  // Commas may group thousands.
  Value number() {
    std::string whole = digits();
    const bool may_group = !whole.empty() && whole.size() <= 3;
    while (may_group && sees(",") && sees_digit(1) && sees_digit(2) && sees_digit(3) && !sees_digit(4)) {
      ++at_;
      whole += digits();
    }
    const std::string decimals = sees(".") && sees_digit(1) ? (++at_, digits()) : "";
    if (whole.empty() && decimals.empty()) return {};
    int64_t exponent = 0;
    const size_t sign = sees("e-") || sees("E-") || sees("e+") || sees("E+") ? 1 : 0;
    if ((sees("e") || sees("E")) && sees_digit(1 + sign)) {
      const bool is_negative = text_[at_ + 1] == '-';
      at_ += 1 + sign;
      exponent = std::stoll(digits().substr(0, 6)) * (is_negative ? -1 : 1);
    }
    // Without a decimal point, so that the locale has no say.
    return std::strtod((whole + decimals + 'e' + std::to_string(exponent - std::ssize(decimals))).c_str(), nullptr);
  }

  std::string_view text_;
  size_t at_;
  int depth_ = 0;
};

// A formula that has a value as a whole, perhaps as in "x = 3", or with a unit.
Value whole_value(std::string_view text) {
  static const text::Regex wrapper =
      text::Regex::of_user(R"(\\(?:text|textbf|mathrm|mathbf|mbox)\{[^{}]*\}(?:\^\{?[23]\}?)?)");
  static const text::Regex unit =
      text::Regex::of_user(R"(\A(?:\s*%|\s*[A-Za-z]{2,}(?:[ /][A-Za-z]+)*(?:\^[23])?|\s[gmslLh](?:\^[23])?)?[\s.]*\z)");
  std::string plain(text.substr(text.rfind('=') + 1));
  if (const auto match = wrapper.find(plain)) {
    const size_t open = plain.find('{', match->begin);
    const std::string inside = plain.substr(open + 1, plain.find('}', open) - open - 1);
    plain.replace(match->begin, match->end - match->begin, std::ranges::any_of(inside, is_digit) ? inside : "");
  }
  Formula formula(text::without_leading_blank(plain), 0);
  const Value value = formula.sum();
  return value && unit.occurs_in(text::without_leading_blank(plain).substr(formula.at())) ? value : Value();
}

// What the last \boxed{} holds.
std::optional<std::string_view> boxed(std::string_view text) {
  constexpr std::string_view kOpen = "\\boxed{";
  const size_t at = text.rfind(kOpen);
  if (at == std::string_view::npos) return std::nullopt;
  text.remove_prefix(at + kOpen.size());
  int depth = 1;
  const auto closes = [&](char letter) { return (depth += letter == '{' ? 1 : letter == '}' ? -1 : 0) == 0; };
  return text.substr(0, std::ranges::find_if(text, closes) - text.begin());
}

// Whether a term is only a part of something else, as in 2x, x^2 and \frac{x}{2}.
bool is_part(std::string_view before, std::string_view after) {
  const bool has_variable = !after.empty() && std::string_view("abiknxyz").find(after[0]) != std::string_view::npos &&
                            (after.size() == 1 || !is_letter(after[1]));
  return has_variable || before.ends_with('^') || before.ends_with("^{") || before.ends_with('_') ||
         before.ends_with("}{") || after.starts_with("}{") || after.starts_with('^') ||
         (before.ends_with('/') && !before.ends_with(" /"));
}

Value last_term(std::string_view text) {
  Value last;
  for (size_t at = 0; at < text.size();) {
    const char before = at > 0 ? text[at - 1] : ' ';
    // After a word or a number, these are a hyphen and a full stop.
    const bool is_punctuation = (text[at] == '-' || text[at] == '.') &&
                                (is_letter(before) || is_digit(before) || before == ')' || before == text[at]);
    Formula formula(text, at);
    const Value value = is_punctuation || text[at] == '{' ? Value() : formula.term();
    if (!value) {
      // A number that has no value here, as in 1/0, is passed whole.
      const bool is_number = is_digit(text[at]);
      at = is_number ? std::max(at + 1, formula.at()) : at + 1;
      if (is_number) last.reset();
      continue;
    }
    // The power of a unit, as in 5 cm^2.
    const bool is_unit = text.substr(0, at).ends_with("m^") && last;
    if (!is_unit) last = is_part(text.substr(0, at), text.substr(formula.at())) ? Value() : value;
    at = formula.at();
  }
  return last;
}

}  // namespace

std::optional<double> final_value(std::string_view text) {
  const std::string plain = simplified(text);
  if (const auto inside = boxed(plain)) return whole_value(*inside);
  const Value whole =
      plain.find('=') == std::string::npos && plain.find('\\') != std::string::npos ? whole_value(plain) : Value();
  return whole ? whole : last_term(plain);
}

std::optional<double> reference_value(std::string_view text) {
  static const text::Regex word = text::Regex::of_user(R"((?<![\\A-Za-z])[A-Za-z]{3,}|[^\x00-\x7F]|####)");
  const std::string plain = simplified(text);
  if (const auto inside = boxed(plain)) return whole_value(*inside);
  const size_t mark = plain.rfind("####");  // GSM8K's, before the result
  if (const Value whole = whole_value(mark == std::string::npos ? plain : plain.substr(mark + 4))) return whole;
  return word.occurs_in(plain) ? last_term(plain) : Value();
}

bool same_value(double left, double right) {
  return std::abs(left - right) <= 1e-14 * std::max(std::abs(left), std::abs(right));
}

}  // namespace ferrule
