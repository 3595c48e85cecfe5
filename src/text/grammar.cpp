#include "text/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <vector>

#include "core/error.h"
#include "text/reply/harmony.h"
#include "text/reply/markup.h"
#include "text/rules/meter.h"
#include "text/rules/rules.h"

namespace ferrule {
namespace {

constexpr size_t kMaxCachedGrammars = 64;
constexpr size_t kMaxCachedBytes = size_t{32} << 20;
constexpr size_t kMaxGrammarBytes = size_t{128} << 20;
constexpr double kCompileSeconds = 5;
constexpr size_t kCompileBytes = size_t{32} << 20;
// Other requests wait for a mask. An answer may use up a reserve of time, and each token adds some to it again.
constexpr double kReserveSeconds = 3;
constexpr double kSecondsPerToken = 0.2;
constexpr size_t kAnswerBytes = size_t{128} << 20;

// To the library, a token without text is never allowed, unless it is a stop token.
xgrammar::TokenizerInfo describe(const Tokenizer& tokenizer, int64_t vocab_size, std::span<const int32_t> stop_ids) {
  const bool has_harmony = std::ranges::all_of(
      text::harmony::kTokens, [&](std::string_view token) { return tokenizer.id_of(token).has_value(); });
  const auto may_write = [&](std::string_view token) {
    return text::is_marker(token) || (has_harmony && std::ranges::count(text::harmony::kTokens, token) > 0);
  };
  std::vector<std::string> texts(vocab_size);
  for (int32_t id = 0; id < vocab_size; ++id) {
    texts[id] = tokenizer.bytes_of(id);
    const bool stops = std::ranges::find(stop_ids, id) != stop_ids.end();
    if (stops || (tokenizer.is_special(id) && !may_write(texts[id]))) texts[id].clear();
  }
  return {texts, xgrammar::VocabType::RAW, static_cast<int>(vocab_size), std::vector(stop_ids.begin(), stop_ids.end())};
}

}  // namespace

class Grammar {
 public:
  GrammarSource source;
  xgrammar::CompiledGrammar compiled;

  // It grows, since the mask of each place in the grammar is made when it is first needed.
  size_t bytes() const { return source.size() + compiled.MemorySizeBytes(); }
};

void check_grammar_syntax(const std::string& rules) { xgrammar::Grammar::FromEBNF(rules); }

struct GrammarCompiler::Parts {
  explicit Parts(const xgrammar::TokenizerInfo& vocabulary)
      : compiler(vocabulary, /*max_threads=*/1, /*cache_enabled=*/false, /*max_memory_bytes=*/0,
                 /*enable_dynamic_compilation=*/true) {}

  // Returns the remembered grammar of this source, after adding `fresh` if there is none.
  std::shared_ptr<const Grammar> recall(const GrammarSource& source, const std::shared_ptr<const Grammar>& fresh) {
    const std::lock_guard lock(mutex);
    const auto known = std::ranges::find_if(recent, [&](const auto& grammar) { return grammar->source == source; });
    if (known == recent.end() && !fresh) return nullptr;
    if (known == recent.end()) {
      recent.push_front(fresh);
    } else {
      recent.splice(recent.begin(), recent, known);
    }
    std::shared_ptr<const Grammar> grammar = recent.front();
    size_t bytes = 0;
    size_t count = 0;
    recent.remove_if(
        [&](const auto& kept) { return ++count > kMaxCachedGrammars || (bytes += kept->bytes()) > kMaxCachedBytes; });
    return grammar;
  }

  xgrammar::GrammarCompiler compiler;
  std::mutex mutex;
  std::list<std::shared_ptr<const Grammar>> recent;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int64_t vocab_size, std::span<const int32_t> stop_ids)
    : parts_(std::make_unique<Parts>(describe(tokenizer, vocab_size, stop_ids))) {}
GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSource& source) {
  if (auto known = parts_->recall(source, nullptr)) return known;
  const text::Meter meter("to compile", kCompileSeconds, kCompileBytes);
  const auto compiled = parts_->compiler.CompileGrammar(source, std::string(text::kRootRule));
  return parts_->recall(source, std::make_shared<const Grammar>(Grammar{source, compiled}));
}

struct GrammarMatcher::State {
  explicit State(const xgrammar::CompiledGrammar& grammar) : compiled(grammar), matcher(grammar) {}

  xgrammar::CompiledGrammar compiled;
  xgrammar::GrammarMatcher matcher;
  double seconds_left = kReserveSeconds;
  size_t bytes_left = kAnswerBytes;  // the parser keeps its states at every byte
  size_t masks = 0;
};

GrammarMatcher::GrammarMatcher(const Grammar& grammar) : state_(std::make_unique<State>(grammar.compiled)) {}
GrammarMatcher::~GrammarMatcher() = default;

bool GrammarMatcher::fill_mask(std::span<uint32_t> mask) {
  int64_t words = xgrammar::GetBitmaskSize(state_->compiled.GetTokenizerInfo().GetVocabSize());
  if (std::ssize(mask) < words) throw Error("a token mask needs {} words, not {}", words, mask.size());
  std::ranges::fill(mask, 0);
  if (state_->matcher.IsTerminated()) return true;

  const text::Meter meter("for each token", state_->seconds_left, SIZE_MAX);
  DLTensor tensor = {
      .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
  const bool needed = state_->matcher.FillNextTokenBitmask(&tensor);
  state_->seconds_left = meter.seconds_left();
  if (++state_->masks % 64 == 0 && state_->compiled.MemorySizeBytes() > kMaxGrammarBytes) {
    throw InputError("the token masks of the constraint take over {}; simplify it", format_bytes(kMaxGrammarBytes));
  }
  if (std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) {
    throw InputError("no token of the model can carry on the answer within the constraint");
  }
  return needed;
}

bool GrammarMatcher::accept(int32_t token) {
  const text::Meter meter("to follow this answer", state_->seconds_left, state_->bytes_left);
  const bool accepted = state_->matcher.AcceptToken(token);
  state_->seconds_left = std::min(meter.seconds_left() + kSecondsPerToken, kReserveSeconds);
  state_->bytes_left = meter.bytes_left();
  return accepted;
}

}  // namespace ferrule
