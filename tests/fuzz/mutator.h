#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "fuzz/target.h"

namespace ferrule::fuzz {

// Changes whole numbers, strings, names, brackets and lines. Unlike a change of bytes, that mostly leaves JSON and
// Jinja well formed, so the input gets past the syntax to the code that gives it meaning.
class Mutator {
 public:
  explicit Mutator(const Target& target);

  std::string mutated(std::string text, uint64_t seed) const;

 private:
  class Dice;

  void mutate(std::string& text, Dice& dice) const;

  std::array<std::vector<std::string>, 5> pieces_;  // by kind
  std::vector<std::string> lines_;
};

}  // namespace ferrule::fuzz
