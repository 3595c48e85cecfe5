#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "text/vocabulary.h"

namespace ferrule::text {

// Pairs of tokens, in order of rank.
class MergeList {
 public:
  // Left and right tokens come in turn.
  void add_half(std::string_view token) {
    characters_ += token;
    ends_.push_back(static_cast<uint32_t>(characters_.size()));
  }
  size_t halves() const { return ends_.size() - 1; }
  size_t size() const { return halves() / 2; }

  std::string_view left(size_t rank) const { return between(2 * rank, 2 * rank + 1); }
  std::string_view right(size_t rank) const { return between(2 * rank + 1, 2 * rank + 2); }
  std::string_view joined(size_t rank) const { return between(2 * rank, 2 * rank + 2); }

 private:
  std::string_view between(size_t first, size_t last) const {
    return {characters_.data() + ends_[first], ends_[last] - ends_[first]};
  }

  std::string characters_;
  std::vector<uint32_t> ends_ = {0};
};

// Parses tokenizer.json. Its two large tables go straight into their compact forms, and the rest is returned.
Json parse_tokenizer_file(std::string_view text, Vocabulary& vocabulary, MergeList& merges);

}  // namespace ferrule::text
