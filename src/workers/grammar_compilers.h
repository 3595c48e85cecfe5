#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "workers/model_pool.h"

namespace ferrule::workers {

// A grammar is compiled for one tokenizer and one set of stop tokens, and a request's adapter may bring its own of
// both. One thread uses it.
class GrammarCompilers {
 public:
  // Makes the compiler for requests without an adapter, so that a plan made afterwards counts its memory.
  GrammarCompilers(TextOptions options, int64_t vocab_size);

  // Valid until the next call.
  GrammarCompiler& compiler_for(const Order& order);

 private:
  struct Entry {
    FolderVersion tokenizer;  // the text files of the adapter that has it; empty for the model's
    std::vector<int32_t> stop_ids;
    std::unique_ptr<GrammarCompiler> compiler;
  };

  // Which tokenizer the order's adapter uses, as Entry names it.
  FolderVersion tokenizer_of(const Order& order);

  TextOptions options_;  // with the model's tokenizer
  int64_t vocab_size_;
  std::list<Entry> entries_;  // most recently used first
  // By folder: its text files, and whether they hold the model's tokenizer.
  std::map<std::string, std::pair<FolderVersion, bool>> adapters_;
};

}  // namespace ferrule::workers
