#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// Constraints are written in XGrammar's EBNF. Its own converters are not used; docs/tools.md says why.
namespace ferrule::text {

// A piece of EBNF that can stand in a sequence. Empty if it matches nothing.
using Expression = std::string;

constexpr std::string_view kRootRule = "ferrule.reply";
constexpr std::string_view kEmptyText = "\"\"";
constexpr int64_t kUnbounded = INT32_MAX;
constexpr int kMaxNesting = 64;
// XGrammar writes out this many copies of what is repeated, each in a rule of its own.
constexpr int64_t kUnrolledRepeats = 128;

struct Count {
  int64_t least = 0;
  int64_t most = kUnbounded;

  bool contains(int64_t count) const { return least <= count && count <= most; }
  bool is_free() const { return least == 0 && most == kUnbounded; }
};

Expression literal(std::string_view text);
Expression sequence(const std::vector<Expression>& parts);
Expression choice(const std::vector<Expression>& alternatives);
// Throws InputError for a count past the limit.
Expression repeated(const Expression& unit, Count count);
inline Expression maybe(const Expression& part) { return repeated(part, {0, 1}); }

// A set of Unicode scalar values.
class Characters {
 public:
  Characters() = default;
  Characters(char32_t first, char32_t last);
  static Characters of(std::string_view text);

  Characters operator|(const Characters& other) const;
  Characters operator~() const;
  Characters operator-(const Characters& other) const { return ~(~*this | other); }
  bool contains(char32_t code) const;
  std::optional<char32_t> single() const;

  Expression expression() const;

 private:
  std::vector<std::pair<char32_t, char32_t>> ranges_;  // in order, and apart
};

// The rules of one constraint. Throws InputError once they, or the work of making them, pass the limits.
class Rules {
 public:
  // Starts with rules that a user wrote, so that errors in them name the right line.
  explicit Rules(std::string_view written = "");

  // Equal bodies share a name.
  Expression named(const Expression& body, int64_t most_characters = kUnbounded);
  // For a rule that refers to itself.
  std::string reserve();
  void define(std::string_view name, const Expression& body);
  // Any bytes that hold none of the markers. Its masks cost least.
  Expression bytes_without(const std::vector<std::string_view>& markers);
  // The same in whole characters of a set. Each marker has one '<', at its start.
  Expression text_without(const std::vector<std::string_view>& markers, const Characters& letters);
  // Text of that length: `length.least` characters, each in `plain` or else matched by `special`, and then `rest`,
  // which must take any run of plain characters. Its masks cost far less than those of a repetition.
  Expression with_length(Count length, const Characters& plain, const Expression& special, const Expression& rest);
  // The same where `rest` avoids closing tags. The first characters, which are `letters` or special, hold none either.
  Expression with_length_in_tags(Count length, const Characters& letters, const Expression& special,
                                 const Expression& rest);
  // Text that departs from each of the words at some letter and goes on with `rest`, or that stops short of one.
  // With `extends`, it may also begin with a whole word.
  Expression other_than(const std::vector<std::string_view>& words, const Characters& letters, const Expression& rest,
                        bool extends);

  void spend(size_t steps);
  const std::string& text() const { return text_; }
  std::string finish(const Expression& reply);

 private:
  // A run of the letters, after which nothing can follow.
  Expression dead_end(const Characters& letters, int64_t most_characters);

  std::string text_;
  std::string never_;  // a rule that matches nothing
  size_t size_ = 0;
  size_t steps_ = 0;
  size_t names_ = 0;
  std::map<std::pair<Expression, int64_t>, std::string> name_of_;
};

}  // namespace ferrule::text
