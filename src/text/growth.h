#pragma once

#include <cstddef>

#include "core/error.h"

namespace ferrule::text {

// Steps that each lengthen a text would together do so exponentially. This bounds what all of a component's steps
// make of one input. Real tokenizers stay below it: NFKD gives at most 11 bytes for each.
class GrowthLimit {
 public:
  GrowthLimit(const char* role, size_t input_bytes) : role_(role), most_bytes_(kFactor * (input_bytes + 4)) {}

  void check(size_t bytes) const {
    if (bytes > most_bytes_) throw InputError("the {} makes a text more than {} times as long", role_, kFactor);
  }

 private:
  static constexpr size_t kFactor = 16;

  const char* role_;
  size_t most_bytes_;
};

}  // namespace ferrule::text
