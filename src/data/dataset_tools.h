#pragma once

#include <string>
#include <vector>

#include "data/dataset.h"

// What `ferrule dataset` does, beside reading records as training does.
namespace ferrule {

// Checks each record's layout, which needs no model. Bad ones go to options.on_bad_record. Returns the count of others.
size_t check_layouts(const DataSource& source, const DataOptions& options, bool is_corpus);

struct LengthFigures {
  int64_t total = 0;
  int64_t least = 0;
  int64_t median = 0;
  int64_t p90 = 0;
  int64_t p99 = 0;
  int64_t most = 0;

  static LengthFigures of(std::vector<int64_t> lengths);
};

// A run of tokens that are all trained, or all not.
struct Stretch {
  std::string text;
  bool trained = false;
};
std::vector<Stretch> stretches_of(const Sequence& sequence, const Tokenizer& tokenizer);

}  // namespace ferrule
