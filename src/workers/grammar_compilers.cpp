#include "workers/grammar_compilers.h"

#include <algorithm>
#include <utility>

#include "convert/text_files.h"
#include "workers/discovery.h"

namespace ferrule::pool {
namespace {

// Each holds a vocabulary, and only the first is in the worker's plan.
constexpr size_t kMostCompilers = 3;

std::vector<int32_t> as_set(std::vector<int32_t> ids) {
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  return ids;
}

}  // namespace

GrammarCompilers::GrammarCompilers(TextOptions options, int64_t vocab_size)
    : options_(std::move(options)), vocab_size_(vocab_size) {
  const ModelText text = ModelText::load(options_);
  options_.tokenizer = text.tokenizer;
  compiler_for({.stop_ids = text.stop_ids});
}

std::string GrammarCompilers::tokenizer_of(const std::string& adapter) {
  if (adapter.empty()) return "";
  const std::string stamp = text_stamp(adapter);
  if (stamp.empty()) return "";
  auto& [known, is_models] = adapters_[adapter];
  if (known != stamp) is_models = uses_models_tokenizer({options_.model, adapter});
  known = stamp;
  return is_models ? "" : stamp;
}

GrammarCompiler& GrammarCompilers::compiler_for(const GenerationRequest& request) {
  Entry wanted{tokenizer_of(request.adapter), as_set(request.stop_ids)};
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.tokenizer == wanted.tokenizer && entry.stop_ids == wanted.stop_ids;
  });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
    return *found->compiler;
  }
  if (entries_.size() == kMostCompilers) entries_.pop_back();
  const auto tokenizer =
      wanted.tokenizer.empty() ? options_.tokenizer : ModelText::load({options_.model, request.adapter}).tokenizer;
  wanted.compiler = std::make_unique<GrammarCompiler>(*tokenizer, vocab_size_, wanted.stop_ids);
  return *entries_.emplace_front(std::move(wanted)).compiler;
}

}  // namespace ferrule::pool
