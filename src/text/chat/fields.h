#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/json.h"

namespace ferrule::text {

// How the numbers with a fraction or an exponent were spelled in a JSON text, which parsing forgets: 3.10 is not 3.1 to
// someone who trains on it. The text is read again only if such a number is asked for, and must outlive this.
class NumberSpellings {
 public:
  explicit NumberSpellings(std::string_view json = {}) : json_(json) {}

  // `key` is the last one before the number.
  std::string of(std::string_view key, const Json& number) const;

 private:
  std::string_view json_;
  mutable std::optional<std::map<std::pair<std::string, double>, std::string>> found_;
};

// The fields of a JSON object as people write it: keys match in any letter case, and null counts as missing, since
// tables put it where a row has nothing. It remembers which fields were read. Keys are asked for in lower case.
class LooseFields {
 public:
  using Keys = std::initializer_list<std::string_view>;

  // Throws InputError unless it is an object. Both must outlive this.
  LooseFields(const Json& object, const NumberSpellings& spellings);

  bool has(std::string_view key) const { return peek(key) != nullptr; }
  // The first of the keys that it has, or an empty one.
  std::string_view first_of(Keys keys) const;
  // Null if it is missing. The field does not count as read.
  const Json* peek(std::string_view key) const;
  // These throw InputError if it is missing.
  const Json& take(std::string_view key);
  std::string text(std::string_view key);
  std::string optional_text(std::string_view key) { return has(key) ? text(key) : ""; }
  // A string as it is, and any other value as JSON.
  std::string spelled(std::string_view key, const Json& value) const;

  // Those that hold something and were not read, as the object spells them.
  std::vector<std::string> unread() const;
  // For messages, as in "'a', 'b' (null)".
  std::string names() const;
  const Json& json() const { return object_; }

 private:
  const Json& object_;
  const NumberSpellings& spellings_;
  std::vector<const Json*> read_;
};

// In lower case, and without the spaces around it.
std::string folded_name(std::string_view name);
// A text in quotes for a message, cut if it is long.
std::string quoted(std::string_view text);

}  // namespace ferrule::text
