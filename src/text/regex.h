#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "text/growth.h"

namespace ferrule::text {

// A pattern from a tokenizer file, which is written for Oniguruma and runs here on PCRE2.
// Copies share the compiled code, and several threads may search at once.
class Regex {
 public:
  struct Match {
    size_t begin;
    size_t end;
  };

  // Throws InputError for a bad pattern, or for syntax that the two engines read differently.
  explicit Regex(std::string_view pattern);
  static Regex literal(std::string_view text);

  // The first match from `from` on that is not empty. The text must be valid UTF-8.
  std::optional<Match> find(std::string_view text, size_t from = 0) const;
  std::string replace_all(std::string_view text, std::string_view replacement, const GrowthLimit& limit) const;

 private:
  struct Compiled;

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace ferrule::text
