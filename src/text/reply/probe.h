#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "text/unicode.h"

namespace ferrule::text {

// The longest name, and the longest run of blank space, in or around a marker.
constexpr size_t kMaxRun = 256;

enum class Match : uint8_t { No, Undecided, Yes };

// Tries a pattern at one place of a text that may still grow. Patterns have a bounded length, so trying one again for
// each new piece of text keeps the time linear. A step does nothing once an earlier one has failed or run out of text.
class Probe {
 public:
  Probe(std::string_view text, size_t at, bool ended) : text_(text), at_(at), ended_(ended) {}

  Match match() const { return match_; }
  size_t at() const { return at_; }

  Probe literal(std::string_view wanted) const {
    if (match_ != Match::Yes) return *this;
    const std::string_view found = text_.substr(at_, wanted.size());
    if (found == wanted) return advanced(found.size());
    return with(!ended_ && wanted.starts_with(found) ? Match::Undecided : Match::No);
  }
  Probe optional(std::string_view wanted) const { return literal(wanted).otherwise(*this); }
  Probe blank() const { return run(window().find_first_not_of(kBlank)); }
  // Blank space, then the literal.
  Probe tag(std::string_view wanted) const { return blank().literal(wanted); }
  // At least one character, up to any of `stops`.
  Probe word(std::string_view stops, std::string_view& found) const {
    const Probe after = run(window().find_first_of(stops));
    found = text_.substr(at_, after.at_ - at_);
    return after.only_if(!found.empty());
  }
  Probe end() const { return only_if(at_ == text_.size()); }

  Probe only_if(bool condition) const { return match_ == Match::Yes && !condition ? with(Match::No) : *this; }
  Probe otherwise(const Probe& other) const { return match_ == Match::No ? other : *this; }
  // Stays here, provided that `ahead` matches.
  Probe before(const Probe& ahead) const { return with(ahead.match_); }

 private:
  std::string_view window() const { return match_ == Match::Yes ? text_.substr(at_, kMaxRun + 1) : ""; }

  Probe run(size_t length) const {
    if (match_ != Match::Yes) return *this;
    if (length != std::string_view::npos) return advanced(length);
    if (window().size() > kMaxRun) return with(Match::No);
    return ended_ ? advanced(window().size()) : with(Match::Undecided);
  }
  Probe advanced(size_t length) const { return {text_, at_ + length, ended_}; }
  Probe with(Match match) const {
    Probe result = *this;
    result.match_ = match;
    return result;
  }

  std::string_view text_;
  size_t at_;
  bool ended_;
  Match match_ = Match::Yes;
};

}  // namespace ferrule::text
