#include "workers/grammar_compilers.h"

#include <algorithm>
#include <utility>

#include "convert/text_files.h"

namespace ferrule::workers {
namespace {

// Each holds a vocabulary, and only the first is in the worker's plan.
constexpr size_t kMostCompilers = 3;

std::vector<int32_t> as_set(std::vector<int32_t> ids) {
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  return ids;
}

void read_text_files(const Order& order, const std::function<void(const TextOptions&)>& use) {
  order.base_text.read([&](const std::filesystem::path& base) {
    order.adapter.read([&](const std::filesystem::path& adapter) { use({base, adapter}); });
  });
}

}  // namespace

GrammarCompilers::GrammarCompilers(TextOptions options, int64_t vocab_size)
    : options_(std::move(options)), vocab_size_(vocab_size) {
  const ModelText text = ModelText::load(options_);
  options_.tokenizer = text.tokenizer;
  compiler_for({.request = {.stop_ids = text.stop_ids}});
}

FolderVersion GrammarCompilers::tokenizer_of(const Order& order) {
  const FolderVersion own = order.adapter.only(FolderVersion::Part::Text);
  if (!own.has_any_file()) return {};
  std::pair<FolderVersion, bool>& known = adapters_[own.folder];
  if (known.first != own) {
    bool is_models = false;
    read_text_files(order, [&](const TextOptions& files) { is_models = uses_models_tokenizer(files); });
    known = {own, is_models};
  }
  return known.second ? FolderVersion() : own;
}

GrammarCompiler& GrammarCompilers::compiler_for(const Order& order) {
  Entry wanted{tokenizer_of(order), as_set(order.request.stop_ids)};
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.tokenizer == wanted.tokenizer && entry.stop_ids == wanted.stop_ids;
  });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
    return *found->compiler;
  }
  if (entries_.size() == kMostCompilers) entries_.pop_back();
  std::shared_ptr<const Tokenizer> tokenizer = options_.tokenizer;
  if (wanted.tokenizer.has_any_file())
    read_text_files(order, [&](const TextOptions& files) { tokenizer = ModelText::load(files).tokenizer; });
  wanted.compiler = std::make_unique<GrammarCompiler>(*tokenizer, vocab_size_, wanted.stop_ids);
  return *entries_.emplace_front(std::move(wanted)).compiler;
}

}  // namespace ferrule::workers
