#include "text/rules/rules.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <iterator>

#include "core/error.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

constexpr size_t kMaxWrittenBytes = size_t{64} << 10;
constexpr size_t kMaxSize = size_t{512} << 10;
constexpr size_t kMaxSteps = 4'000'000;
constexpr int64_t kMaxRepeats = 1'000'000;
constexpr size_t kSizeOfCopy = 16;
constexpr int64_t kLongestToken = 256;  // characters, in the vocabularies of today
constexpr char32_t kLastCode = 0x10FFFF;

std::string escaped(char32_t code, std::string_view special) {
  if (code >= ' ' && code <= '~' && special.find(static_cast<char>(code)) == std::string_view::npos) {
    return {static_cast<char>(code)};
  }
  const auto number = static_cast<uint32_t>(code);
  return code <= 0xFFFF ? format_text("\\u{:04x}", number) : format_text("\\U{:08x}", number);
}

void check_repeats(int64_t count) {
  if (count > kMaxRepeats) throw InputError("a constraint can count to {}, not to {}", kMaxRepeats, count);
}

bool is_name_character(char letter) {
  return std::isalnum(static_cast<uint8_t>(letter)) != 0 || letter == '_' || letter == '-' || letter == '.';
}

// Refuses what XGrammar adds to plain EBNF: its cost is not bounded here, and some of it is only advice.
// Returns how much of the text it has read.
size_t refuse_extension(std::string_view rest) {
  if (rest.starts_with("(=")) throw InputError("a lookahead, (=...), is not supported in a grammar");
  const std::string_view name(rest.begin(), std::ranges::find_if_not(rest, is_name_character));
  for (const std::string_view macro :
       {"TagDispatch", "TokenTagDispatch", "Token", "ExcludeToken", "Regex", "Substring"}) {
    if (name == macro) throw InputError("the macro {} is not supported in a grammar; write it out as rules", macro);
  }
  if (!name.empty() && rest.substr(name.size()).starts_with('[')) {
    const size_t after = rest.find_first_not_of(kBlank, rest.find(']') + 1);
    if (after != std::string_view::npos && rest.substr(after).starts_with("::=")) {
      throw InputError("the options of the rule '{}' are not supported", name);
    }
  }
  return name.size();
}

// Bytes, with repetitions as they are written out. Checks the limits that hold within a rule.
size_t measure(std::string_view rules, bool written) {
  size_t size = rules.size();
  int depth = 0;
  for (size_t at = 0; at < rules.size(); ++at) {
    if (written) at += refuse_extension(rules.substr(at));
    const char letter = at < rules.size() ? rules[at] : ' ';
    if (letter == '"' || letter == '[' || letter == '#') {
      const char closer = letter == '"' ? '"' : letter == '[' ? ']' : '\n';
      for (++at; at < rules.size() && rules[at] != closer; ++at) {
        if (letter == '#' && rules[at] == '\r') break;
        if (letter != '#' && rules[at] == '\\') ++at;
      }
    } else if (letter == '(' && ++depth > (written ? 1 : 3) * kMaxNesting) {
      throw InputError("a constraint can nest {} levels deep, and this one goes deeper", kMaxNesting);
    } else if (letter == ')') {
      --depth;
    } else if (letter == '{' || letter == ',') {
      at = std::min(rules.find_first_not_of(kBlank, at + 1), rules.size());
      int64_t count = 0;
      at = std::from_chars(rules.data() + at, rules.data() + rules.size(), count).ptr - rules.data() - 1;
      check_repeats(count);
      size += kSizeOfCopy * std::clamp<int64_t>(count, 0, 2 * kUnrolledRepeats);
    }
  }
  return size;
}

}  // namespace

Expression literal(std::string_view text) {
  Expression quoted = "\"";
  for (size_t at = 0; at < text.size();) {
    const std::string_view character = character_at(text, at);
    quoted += character == "\"" ? "\\\"" : escaped(code_point(character), "\\");
    at += character.size();
  }
  return quoted + '"';
}

Expression sequence(const std::vector<Expression>& parts) {
  Expression joined;
  for (const Expression& part : parts) {
    if (part.empty()) return "";
    if (part != kEmptyText) joined += (joined.empty() ? "" : " ") + part;
  }
  return joined.empty() ? Expression(kEmptyText) : joined;
}

Expression choice(const std::vector<Expression>& alternatives) {
  Expression joined;
  size_t count = 0;
  for (const Expression& alternative : alternatives) {
    if (!alternative.empty()) joined += (count++ == 0 ? "" : " | ") + alternative;
  }
  return count > 1 ? '(' + joined + ')' : joined;
}

Expression repeated(const Expression& unit, Count count) {
  if (count.least > count.most || (unit.empty() && count.least > 0)) return "";
  if (unit.empty() || unit == kEmptyText || count.most == 0) return Expression(kEmptyText);
  if (count.least == 1 && count.most == 1) return unit;
  check_repeats(count.most == kUnbounded ? count.least : count.most);
  const bool is_class = unit.starts_with('[') && unit.find(']') == unit.size() - 1;
  const Expression group = is_class ? unit : '(' + unit + ')';
  if (count.is_free()) return group + '*';
  if (count.least == 0 && count.most == 1) return group + '?';
  if (count.most == kUnbounded) return format_text("{}{{{},}}", group, count.least);
  return format_text("{}{{{},{}}}", group, count.least, count.most);
}

Characters::Characters(char32_t first, char32_t last) : ranges_{{first, last}} {}

Characters Characters::of(std::string_view text) {
  Characters set;
  for (size_t at = 0; at < text.size(); at += character_at(text, at).size()) {
    const char32_t code = code_point(character_at(text, at));
    set = set | Characters(code, code);
  }
  return set;
}

Characters Characters::operator|(const Characters& other) const {
  decltype(ranges_) all;
  std::ranges::merge(ranges_, other.ranges_, std::back_inserter(all));
  Characters joined;
  for (const auto& [first, last] : all) {
    if (!joined.ranges_.empty() && first <= joined.ranges_.back().second + 1) {
      joined.ranges_.back().second = std::max(joined.ranges_.back().second, last);
    } else {
      joined.ranges_.emplace_back(first, last);
    }
  }
  return joined;
}

Characters Characters::operator~() const {
  Characters rest;
  char32_t next = 0;
  for (const auto& [first, last] : (*this | Characters(0xD800, 0xDFFF)).ranges_) {
    if (first > next) rest.ranges_.emplace_back(next, first - 1);
    next = last + 1;
  }
  if (next <= kLastCode) rest.ranges_.emplace_back(next, kLastCode);
  return rest;
}

bool Characters::contains(char32_t code) const {
  return std::ranges::any_of(ranges_, [&](const auto& range) { return range.first <= code && code <= range.second; });
}

std::optional<char32_t> Characters::single() const {
  if (ranges_.size() != 1 || ranges_[0].first != ranges_[0].second) return std::nullopt;
  return ranges_[0].first;
}

Expression Characters::expression() const {
  Expression listed;
  for (const auto& [first, last] : (~~*this).ranges_) {  // without surrogates
    listed += escaped(first, "\\[]^-") + (last > first ? '-' + escaped(last, "\\[]^-") : "");
  }
  return listed.empty() ? "" : '[' + listed + ']';
}

Rules::Rules(std::string_view written) : text_(without_byte_order_mark(written)) {
  if (text_.size() > kMaxWrittenBytes) {
    throw InputError("the grammar has {}; the limit is {}", format_bytes(text_.size()), format_bytes(kMaxWrittenBytes));
  }
  if (valid_utf8_length(text_) < text_.size() || text_.find('\0') != std::string::npos) {
    throw InputError("the grammar must be UTF-8 text, without zero bytes");
  }
  size_ = measure(text_, true);
  text_ += '\n';
}

Expression Rules::named(const Expression& body, int64_t most_characters) {
  if (body.empty()) return "";
  const auto [entry, is_new] = name_of_.try_emplace({body, most_characters});
  if (is_new) {
    entry->second = reserve();
    define(entry->second + (most_characters < kUnbounded ? format_text("[max_chars={}]", most_characters) : ""), body);
  }
  spend(body.size() / 16);
  return entry->second;
}

std::string Rules::reserve() { return format_text("f.{}", ++names_); }

void Rules::define(std::string_view name, const Expression& body) {
  size_ += name.size() + measure(body, false);
  if (size_ > kMaxSize) {
    throw InputError("the constraint takes over {} of grammar rules; offer fewer tools, or a simpler schema or pattern",
                     format_bytes(kMaxSize));
  }
  text_ += format_text("{} ::= {}\n", name, body);
}

Expression Rules::bytes_without(const std::vector<std::string_view>& markers) {
  std::string listed;
  for (const std::string_view marker : markers) listed += literal(marker) + ',';
  return named(format_text("TagDispatch(excludes=({}))", listed));
}

Expression Rules::text_without(const std::vector<std::string_view>& markers, const Characters& letters) {
  if (markers.empty()) return repeated(letters.expression(), {});
  const Characters inner = letters - Characters::of("<");
  const Expression run = repeated(inner.expression(), {});
  std::vector<std::string_view> endings;
  for (const std::string_view marker : markers) endings.push_back(marker.substr(1));
  return sequence({run, repeated(sequence({literal("<"), other_than(endings, inner, run, false)}), {})});
}

Expression Rules::dead_end(const Characters& letters, int64_t most_characters) {
  if (never_.empty()) {
    never_ = reserve();
    define(never_, never_);
  }
  return named(sequence({named(repeated(letters.expression(), {}), most_characters), never_}));
}

// While XGrammar counts characters, it parses every token of the vocabulary again for each mask, except those that
// another branch has already allowed. So a branch that does not count, and whose mask is cached, runs beside the count.
// It can never finish, and allows only tokens that the count allows too, so the language stays the same.
Expression Rules::with_length(Count length, const Characters& plain, const Expression& special,
                              const Expression& rest) {
  const auto [least, most] = length;
  if (least > most) return "";
  // The count stays outside the limit on characters, near whose end no token is skipped.
  const int64_t further = most == kUnbounded ? kUnbounded : most - least;
  Expression tail = further == 0 ? Expression(kEmptyText) : further == kUnbounded ? rest : named(rest, further);
  if (least == 0) return tail;
  // The branch ends at a special character, so another starts there. With two alternatives, the rule is not copied
  // into each place of the count, where it would need a mask of its own.
  const Characters ascii(0, 0x7F);
  const Expression restart = further == 0 ? Expression(kEmptyText) : maybe(dead_end(plain, further));
  const Expression unit =
      named(choice({(plain - ascii).expression(), (plain - ~ascii).expression(), sequence({special, restart})}));
  const Expression whole = sequence({maybe(dead_end(plain, most)), repeated(unit, {least, least}), tail});
  // XGrammar's mask does not hold a token to the tail's limit if it starts within the count, but does to an outer one.
  return further > 0 && further < kLongestToken ? named(whole, most) : whole;
}

Expression Rules::with_length_in_tags(Count length, const Characters& letters, const Expression& special,
                                      const Expression& rest) {
  const auto [least, most] = length;
  const Characters plain = letters - Characters::of("<");
  // A "<" is counted as one with the character after it. The limit must then cover the count as well, which is slow
  // near the limit.
  const bool has_room = most - 2 * least > (least <= 2 ? 1 : kLongestToken);
  if (!has_room) return with_length(length, plain, special, rest);
  const Expression tag_start = sequence({literal("<"), (plain - Characters::of("/|")).expression()});
  return named(with_length({.least = least}, plain, choice({special, tag_start}), rest), most);
}

Expression Rules::other_than(const std::vector<std::string_view>& words, const Characters& letters,
                             const Expression& rest, bool extends) {
  spend(words.size());
  const bool is_word = std::ranges::find(words, "") != words.end();
  if (is_word && !extends) return "";
  std::map<std::string_view, std::vector<std::string_view>> by_letter;
  for (const std::string_view word : words) {
    const std::string_view letter = character_at(word, 0);
    if (!word.empty() && letters.contains(code_point(letter))) by_letter[letter].push_back(word.substr(letter.size()));
  }
  std::vector<Expression> texts = {Expression(is_word ? "" : kEmptyText)};
  Characters others = letters;
  for (const auto& [letter, endings] : by_letter) {
    texts.push_back(sequence({literal(letter), other_than(endings, letters, rest, extends)}));
    others = others - Characters::of(letter);
  }
  texts.push_back(sequence({others.expression(), named(rest)}));
  return named(choice(texts));
}

void Rules::spend(size_t steps) {
  steps_ += steps;
  if (steps_ > kMaxSteps) {
    throw InputError("the schemas are too large, or have too many combinations of 'anyOf', 'oneOf' and 'allOf'");
  }
}

std::string Rules::finish(const Expression& reply) {
  define(kRootRule, reply);
  return std::move(text_);
}

}  // namespace ferrule::text
