#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "generate/request.h"
#include "text/grammar.h"
#include "text/model_text.h"

namespace ferrule::pool {

// A grammar is compiled for one tokenizer and one set of stop tokens, and a request's adapter may bring its own of
// both. One thread uses it.
class GrammarCompilers {
 public:
  // Makes the compiler for requests without an adapter, so that a plan made afterwards counts its memory.
  GrammarCompilers(TextOptions options, int64_t vocab_size);

  // Valid until the next call.
  GrammarCompiler& compiler_for(const GenerationRequest& request);

 private:
  struct Entry {
    std::string tokenizer;  // the text_stamp() of the adapter that has it; empty for the model's
    std::vector<int32_t> stop_ids;
    std::unique_ptr<GrammarCompiler> compiler;
  };

  // Which tokenizer the adapter in that folder uses, as Entry names it.
  std::string tokenizer_of(const std::string& adapter);

  TextOptions options_;  // with the model's tokenizer
  int64_t vocab_size_;
  std::list<Entry> entries_;  // most recently used first
  std::map<std::string, std::pair<std::string, bool>>
      adapters_;  // by folder: its stamp, and if it has the model's tokenizer
};

}  // namespace ferrule::pool
