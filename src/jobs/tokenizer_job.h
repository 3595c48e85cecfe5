#pragma once

#include <cstdint>
#include <string>

#include "core/json.h"
#include "data/data_location.h"
#include "settings/table.h"

namespace ferrule {

struct TokenizerOptions {
  DataLocation corpus{.is_corpus = true};
  DataOptions data;
  int64_t size = 32768;
  int64_t threads = 0;  // 0 for all cores
  std::string output;
  bool overwrite = false;
  bool accepts_same = false;  // a tokenizer in the output is no obstacle, if it is the very one that comes out
};

void add_tokenizer_settings(settings::Table& table, TokenizerOptions& options);
// Throws InputError for a setting that is missing.
void check_tokenizer_options(const TokenizerOptions& options);

// Learns a BPE and writes its files. Returns the result as --json prints it.
Json train_tokenizer(TokenizerOptions options);

}  // namespace ferrule
