#include "text/rules/pattern.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "core/error.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

constexpr size_t kMaxPatternBytes = size_t{8} << 10;

int64_t capped(int64_t count) { return std::min(count, kUnbounded); }

// Something repeated.
struct Term {
  Expression unit;
  Count unit_length = {1, 1};
  Count times = {1, 1};
  // If the unit is a class: its characters that every spelling writes as they are, and how the others are written.
  Characters plain;
  Expression special;

  static Term of(const Characters& set, Count times, const Spelling& spell) {
    if (times.most <= 1) return {.unit = spell(set), .times = times};
    // A slash and a bar stay with the "<" that a spelling may drop beside them.
    const Characters plain = set - (Characters(0, 0x1F) | Characters::of("\"'\\</|"));
    return {.unit = spell(set), .times = times, .plain = plain, .special = spell(set - plain)};
  }

  bool has_runs() const { return !plain.expression().empty(); }
  // Any number of units. Masks are cached within a run of a class, but not across repetitions of a rule.
  Expression any_number() const {
    if (!has_runs() || unit.starts_with('[')) return repeated(unit, {});
    const Expression run = repeated(plain.expression(), {});
    return sequence({run, repeated(sequence({special, run}), {})});
  }
  Expression at_least() const { return sequence({repeated(unit, {times.least, times.least}), any_number()}); }
};

struct Branch {
  std::vector<Term> terms;
  bool anchored_start = false;
  bool anchored_end = false;

  Count length() const {
    Count sum = {0, 0};
    for (const Term& term : terms) {
      sum.least = capped(sum.least + term.unit_length.least * term.times.least);
      sum.most = capped(sum.most + term.unit_length.most * term.times.most);
    }
    return sum;
  }

  Expression expression(Rules& rules) const {
    std::vector<Expression> parts;
    for (const Term& term : terms) {
      // Counting characters is far quicker than counting repetitions.
      const auto [least, most] = term.times;
      const bool counts = term.unit_length.least == 1 && term.unit_length.most == 1 && most > kUnrolledRepeats &&
                          most < kUnbounded && least < most;
      if (term.has_runs() && (counts || most == kUnbounded)) {
        parts.push_back(counts ? rules.named(term.at_least(), most) : term.at_least());
      } else {
        parts.push_back(counts ? rules.named(repeated(term.unit, {.least = least}), most)
                               : repeated(term.unit, term.times));
      }
    }
    return sequence(parts);
  }
};

class PatternParser {
 public:
  PatternParser(std::string_view pattern, Rules& rules, const Spelling& spell)
      : pattern_(pattern), rest_(pattern), rules_(rules), spell_(spell) {
    if (pattern.size() > kMaxPatternBytes) {
      throw InputError("a pattern has {}; the limit is {}", format_bytes(pattern.size()),
                       format_bytes(kMaxPatternBytes));
    }
    if (valid_utf8_length(pattern) < pattern.size()) throw InputError("a pattern must be UTF-8 text");
    rules.spend(16 * pattern.size());
  }

  std::vector<Branch> parse() {
    std::vector<Branch> all = branches(0, true);
    if (!rest_.empty()) throw error("a ')' that closes nothing");
    return all;
  }

  InputError error(std::string_view what) const {
    return InputError("the pattern '{}' has {}, which cannot be enforced", pattern_, what);
  }

 private:
  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take_character() {
    if (rest_.empty()) throw error("an unfinished class or escape");
    const std::string_view character = character_at(rest_, 0);
    rest_.remove_prefix(character.size());
    return code_point(character);
  }

  bool at_branch_end() const { return rest_.empty() || rest_[0] == '|' || rest_[0] == ')'; }

  std::vector<Branch> branches(int depth, bool at_start) {
    if (depth > kMaxNesting) throw error(format_text("groups over {} levels deep", kMaxNesting));
    std::vector<Branch> all;
    do {
      Branch& branch = all.emplace_back();
      while (!at_branch_end()) {
        if (branch.anchored_end) throw error("'$' before its end");
        const bool leads = at_start && branch.terms.empty();
        if (take("^")) {
          if (!leads) throw error("'^' after its start");
          branch.anchored_start = true;
        } else if (take("$")) {
          branch.anchored_end = true;
        } else if (take("(")) {
          add_group(branch, depth, leads);
        } else {
          const Characters set = atom();
          branch.terms.push_back(Term::of(set, quantifier(), spell_));
        }
      }
    } while (take("|"));
    return all;
  }

  void add_group(Branch& outer, int depth, bool leads) {
    if (take("?=") || take("?!") || take("?<=") || take("?<!")) throw error("a lookahead or lookbehind");
    if (take("?<") || take("?P<")) {
      rest_.remove_prefix(std::min(rest_.find('>'), rest_.size() - 1) + 1);
    } else if (!take("?:") && take("?")) {
      throw error("flags");
    }
    const std::vector<Branch> inner = branches(depth + 1, leads);
    if (!take(")")) throw error("a '(' that is not closed");
    Term group = {.unit_length = {kUnbounded, 0}, .times = quantifier()};
    std::vector<Expression> alternatives;
    for (const Branch& branch : inner) {
      alternatives.push_back(branch.expression(rules_));
      group.unit_length.least = std::min(group.unit_length.least, branch.length().least);
      group.unit_length.most = std::max(group.unit_length.most, branch.length().most);
      if ((branch.anchored_start || branch.anchored_end) && group.times.most > 1) throw error("a repeated anchor");
      outer.anchored_start |= branch.anchored_start;
      outer.anchored_end |= branch.anchored_end;
    }
    group.unit = choice(alternatives);
    outer.terms.push_back(std::move(group));
  }

  std::optional<int64_t> take_number() {
    const std::string_view digits = rest_.substr(0, rest_.find_first_not_of("0123456789"));
    if (digits.empty()) return std::nullopt;
    int64_t number = kUnbounded;
    std::from_chars(digits.data(), digits.data() + digits.size(), number);
    rest_.remove_prefix(digits.size());
    return std::min(number, kUnbounded - 1);
  }

  std::optional<Count> take_count() {
    if (take("*")) return Count{};
    if (take("+")) return Count{.least = 1};
    if (take("?")) return Count{0, 1};
    const std::string_view before = rest_;
    if (!take("{")) return std::nullopt;
    const std::optional<int64_t> least = take_number();
    const std::optional<int64_t> most = take(",") ? take_number() : least;
    if ((least || most) && take("}")) {
      if (!least || *least > most.value_or(kUnbounded)) throw error("a count that is not {least,most}");
      return Count{*least, most.value_or(kUnbounded)};
    }
    rest_ = before;  // a plain brace
    return std::nullopt;
  }

  Count quantifier() {
    const std::optional<Count> count = take_count();
    if (count) take("?");  // laziness does not change what matches
    return count.value_or(Count{1, 1});
  }

  Characters atom() {
    if (take_count()) throw error("a repetition of nothing, or of a repetition");
    if (take(".")) return ~Characters::of("\n\r\u2028\u2029");
    if (!take("[")) return character(false);
    const bool negated = take("^");
    Characters set;
    while (!take("]")) {
      Characters item = character(true);
      if (item.single() && !rest_.starts_with("-]") && take("-")) {
        const Characters last = character(true);
        if (last.single() && *last.single() < *item.single()) throw error("a range that runs backwards");
        item = last.single() ? Characters(*item.single(), *last.single()) : item | Characters::of("-") | last;
      }
      set = set | item;
    }
    return negated ? ~set : set;
  }

  Characters character(bool in_class) {
    const bool is_escape = take("\\");
    char32_t code = take_character();
    if (is_escape && code < 0x80 && std::isalnum(static_cast<int>(code)) != 0) {
      const char letter = static_cast<char>(code);
      if (const std::optional<Characters> set = shorthand(static_cast<char>(std::tolower(letter)))) {
        return std::isupper(letter) != 0 ? ~*set : *set;
      }
      code = escaped_character(letter, in_class);
    }
    return {code, code};
  }

  static std::optional<Characters> shorthand(char letter) {
    Characters digits('0', '9');
    if (letter == 'd') return digits;
    if (letter == 'w') return digits | Characters('a', 'z') | Characters('A', 'Z') | Characters::of("_");
    if (letter != 's') return std::nullopt;
    return Characters::of(" \t\n\v\f\r\u00a0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff") | Characters(0x2000, 0x200A);
  }

  char32_t escaped_character(char letter, bool in_class) {
    if (const size_t index = std::string_view("tnvfr").find(letter); index != std::string_view::npos)
      return '\t' + index;
    if (letter == 'b' && in_class) return '\b';
    if (letter == '0' && !take_number()) return 0;
    if (letter == 'x') return take_hex(2);
    if (letter != 'u') throw error(format_text("the escape \\{}", letter));
    if (take("{")) {
      const char32_t code = take_hex(rest_.find('}'));
      take("}");
      return code;
    }
    const char32_t code = take_hex(4);
    if (code < 0xD800 || code > 0xDFFF) return code;
    const char32_t low = code < 0xDC00 && take("\\u") ? take_hex(4) : 0;
    if (low < 0xDC00 || low > 0xDFFF) throw error("half of a surrogate pair");
    return 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
  }

  char32_t take_hex(size_t digits) {
    uint32_t code = 0;
    const std::string_view hex = rest_.substr(0, digits);
    const auto [stop, failure] = std::from_chars(hex.data(), hex.data() + hex.size(), code, 16);
    if (hex.size() < digits || stop != hex.data() + hex.size() || failure != std::errc() || code > 0x10FFFF) {
      throw error("a malformed character code");
    }
    rest_.remove_prefix(digits);
    return code;
  }

  std::string_view pattern_;
  std::string_view rest_;
  Rules& rules_;
  const Spelling& spell_;
};

// Narrows the counts of single characters until every match has a length that is wanted. False if more than one
// part varies.
bool fit_length(Branch& branch, Count wanted, Rules& rules) {
  const auto varies = [](const Term& term) {
    return term.times.least < term.times.most || term.unit_length.least < term.unit_length.most;
  };
  const Count length = branch.length();
  if (wanted.contains(length.least) && wanted.contains(length.most)) return true;
  if (length.most < wanted.least || length.least > wanted.most) {
    branch.terms = {Term{}};
    return true;
  }
  if (std::ranges::count_if(branch.terms, varies) != 1) return false;
  Term& term = *std::ranges::find_if(branch.terms, varies);
  if (term.unit_length.least != 1 || term.unit_length.most != 1) return false;
  const int64_t others = length.least - term.times.least;
  const bool is_raised = wanted.least - others > term.times.least;
  term.times.least = std::max(term.times.least, wanted.least - others);
  if (wanted.most < kUnbounded) term.times.most = std::min(term.times.most, wanted.most - others);
  if (is_raised && term.has_runs())
    term = {.unit = rules.with_length(term.times, term.plain, term.special, term.any_number())};
  return true;
}

}  // namespace

Expression whole_matches(std::string_view pattern, Rules& rules, const Spelling& spell) {
  std::vector<Expression> alternatives;
  for (const Branch& branch : PatternParser(pattern, rules, spell).parse())
    alternatives.push_back(branch.expression(rules));
  return choice(alternatives);
}

Expression texts_with_match(std::string_view pattern, Count length, Rules& rules, const Spelling& spell) {
  PatternParser parser(pattern, rules, spell);
  std::vector<Expression> alternatives;
  for (Branch& branch : parser.parse()) {
    const Term anything = Term::of(~Characters(), {}, spell);
    if (!branch.anchored_start) branch.terms.insert(branch.terms.begin(), anything);
    if (!branch.anchored_end) branch.terms.push_back(anything);
    if (!fit_length(branch, length, rules))
      throw parser.error("several parts of varying length beside 'minLength' or 'maxLength'");
    alternatives.push_back(branch.expression(rules));
  }
  return choice(alternatives);
}

Expression texts_of_format(std::span<const StringFormat> format, Count length, Rules& rules, const Spelling& spell) {
  for (const StringFormat& form : format) {
    if (length.contains(form.length.least) && length.contains(form.length.most))
      return rules.named(texts_with_match(form.pattern, {}, rules, spell));
  }
  const StringFormat& shortest = format.back();
  throw InputError("the format '{}' can be enforced only if 'minLength' and 'maxLength' allow {} to {} characters",
                   shortest.name, shortest.length.least, shortest.length.most);
}

}  // namespace ferrule::text
