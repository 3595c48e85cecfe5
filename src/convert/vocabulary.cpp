#include "convert/vocabulary.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_set>

#include "convert/splitting.h"
#include "convert/text_files.h"
#include "core/files.h"
#include "core/log.h"
#include "text/tokenizer.h"
#include "text/tokenizer_config.h"
#include "text/tokenizer_file.h"
#include "text/unicode.h"

namespace ferrule {
namespace {

using text::Component;

enum TokenType : uint8_t { kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5, kByte = 6 };

struct TokenizerFiles {
  explicit TokenizerFiles(const ModelText& loaded)
      : tokenizer(*loaded.tokenizer),
        config(text::TokenizerConfig::read(loaded.config_folder)),
        json(text::parse_tokenizer_file(read_file(loaded.tokenizer_folder / "tokenizer.json"), vocabulary, merges)) {}

  std::optional<int32_t> named_id(const std::string& role) const {
    const auto found = config.named_tokens.find(role);
    return found == config.named_tokens.end() ? std::nullopt : tokenizer.id_of(found->second);
  }
  std::optional<int32_t> unknown_id() const {
    const Component model = Component(json, "file").child("model");
    return model.has("unk_token") ? tokenizer.id_of(model.text("unk_token")) : named_id("unk_token");
  }

  const Tokenizer& tokenizer;
  text::TokenizerConfig config;
  text::Vocabulary vocabulary;
  text::MergeList merges;
  Json json;
};

// One for each row of the embedding.
struct Tokens {
  std::vector<std::string> texts;
  std::vector<int32_t> types;
};

void mark_added_tokens(const TokenizerFiles& files, Tokens& tokens) {
  std::set<std::string> with_rules;
  const auto mark = [&](const text::AddedToken& token, bool special) {
    const auto id = files.tokenizer.id_of(token.content);
    if (token.content.empty() || !id) return;
    tokens.texts[*id] = token.content;
    if (tokens.types[*id] != kControl) tokens.types[*id] = special ? kControl : kUserDefined;
    if (token.lstrip || token.rstrip || token.single_word) with_rules.insert(token.content);
  };
  if (const Component file(files.json, "file"); file.has("added_tokens")) {
    for (const Json& json : file.list("added_tokens")) {
      const Component entry(json, "added token");
      mark(text::AddedToken::read(entry), entry.flag("special", false));
    }
  }
  for (const text::AddedToken& token : files.config.added_tokens) mark(token, token.special);
  for (const text::AddedToken& token : files.config.special_tokens) mark(token, true);
  if (!with_rules.empty()) {
    notice("GGUF cannot say how {} tokens, such as {}, treat the spaces around them", with_rules.size(),
           *with_rules.begin());
  }
}

Tokens list_tokens(const TokenizerFiles& files, int64_t rows) {
  if (std::cmp_greater(files.tokenizer.size(), rows) || rows > text::kMaxTokenId + 1) {
    throw InputError("it has {} tokens, which does not suit a vocab_size of {}", files.tokenizer.size(), rows);
  }
  Tokens tokens{std::vector<std::string>(rows), std::vector<int32_t>(rows, kUnused)};
  for (int32_t id = 0; std::cmp_less(id, files.vocabulary.size()); ++id) {
    if (const auto token = files.vocabulary.token_of(id)) {
      tokens.texts[id] = *token;
      tokens.types[id] = kNormal;
    }
  }
  mark_added_tokens(files, tokens);
  return tokens;
}

// llama.cpp aborts on a token that is listed twice, and one with a NUL would be cut there and may become such a twin.
void name_spare_rows(Tokens& tokens) {
  std::unordered_set<std::string_view> seen;
  for (size_t id = 0; id < tokens.texts.size(); ++id) {
    if (tokens.texts[id].find('\0') != std::string::npos) tokens.texts[id].clear();
    if (!tokens.texts[id].empty() && !seen.insert(tokens.texts[id]).second) {
      throw InputError("the token '{}' has two ids, which GGUF does not allow", tokens.texts[id]);
    }
  }
  for (size_t id = 0; id < tokens.texts.size(); ++id) {
    if (!tokens.texts[id].empty()) continue;
    std::string name = format_text("[PAD{}]", id);
    while (seen.contains(name)) name += '_';
    tokens.texts[id] = name;
    tokens.types[id] = kUnused;
  }
}

void add_byte_level(const TokenizerFiles& files, gguf::Metadata& metadata) {
  metadata.add_text("tokenizer.ggml.model", "gpt2");
  metadata.add_text("tokenizer.ggml.pre", gguf_pre_tokenizer_name(files.json));
  if (files.merges.size() == 0) throw InputError("it has no merges, and llama.cpp needs at least one");
  std::vector<std::string> merges;
  for (size_t rank = 0; rank < files.merges.size(); ++rank) {
    merges.push_back(format_text("{} {}", files.merges.left(rank), files.merges.right(rank)));
  }
  metadata.add_list("tokenizer.ggml.merges", merges);
}

// llama.cpp joins any two neighbours that make a token, as SentencePiece does. Merges that came from it list them all.
void report_unlisted_pairs(const TokenizerFiles& files, const Tokens& tokens) {
  std::set<std::pair<std::string_view, size_t>> listed;
  for (size_t rank = 0; rank < files.merges.size(); ++rank) {
    listed.emplace(files.merges.joined(rank), files.merges.left(rank).size());
  }
  size_t unlisted = 0;
  for (size_t id = 0; id < tokens.texts.size(); ++id) {
    const std::string_view token = tokens.texts[id];
    for (size_t cut = 1; tokens.types[id] == kNormal && cut < std::min<size_t>(token.size(), 256); ++cut) {
      const bool pair = files.vocabulary.id_of(token.substr(0, cut)) && files.vocabulary.id_of(token.substr(cut));
      unlisted += pair && !listed.contains({token, cut}) ? 1 : 0;
    }
  }
  if (unlisted == 0) return;
  notice("llama.cpp will join {} pairs of tokens that this tokenizer does not, so it may split some text otherwise",
         unlisted);
}

void add_byte_fallback(const TokenizerFiles& files, Tokens& tokens, gguf::Metadata& metadata) {
  metadata.add_text("tokenizer.ggml.model", "llama");
  metadata.add_text("tokenizer.ggml.pre", "default");
  metadata.add_flag("tokenizer.ggml.add_space_prefix", gguf_adds_space_prefix(files.json));
  for (int byte = 0; byte < 256; ++byte) {
    const auto id = files.tokenizer.id_of(format_text("<0x{:02X}>", byte));
    if (!id) throw InputError("it lacks the token <0x{:02X}>, and llama.cpp needs one for every byte", byte);
    tokens.types[*id] = kByte;
  }
  if (const auto id = files.unknown_id()) tokens.types[*id] = kUnknown;
  // The pair with the highest score is joined first.
  std::vector<float> scores(tokens.texts.size(), -1e9F);
  for (size_t rank = files.merges.size(); rank-- > 0;) {
    if (const auto id = files.vocabulary.id_of(files.merges.joined(rank))) scores[*id] = -static_cast<float>(rank);
  }
  metadata.add_list("tokenizer.ggml.scores", scores);
  report_unlisted_pairs(files, tokens);
}

// The tokenizer's own comes first, since templates print it as eos_token. The end mark follows, since GGUF has room
// for only three.
std::vector<int32_t> stop_ids(const ModelText& text, int64_t rows) {
  std::vector<int32_t> ids = text.stop_ids;
  std::erase_if(ids, [&](int32_t id) { return id >= rows; });
  if (!ids.empty()) std::stable_partition(ids.begin() + 1, ids.end(), [&](int32_t id) { return id == text.end_mark; });
  return ids;
}

void add_special_ids(const TokenizerFiles& files, const std::vector<int32_t>& stops, int64_t rows,
                     gguf::Metadata& metadata) {
  const auto add_id = [&](std::string_view role, std::optional<int32_t> id) {
    if (id && *id >= rows) throw InputError("its {} token has the id {}, beyond the model's vocab_size", role, *id);
    if (id) metadata.add_count(format_text("tokenizer.ggml.{}_token_id", role), *id);
  };
  const std::span<const int32_t> before = files.tokenizer.leading_ids();
  const std::vector<int32_t> frame = files.tokenizer.encode("", true);
  const std::span<const int32_t> after = std::span(frame).subspan(before.size());
  if (before.size() > 1 || after.size() > 1 || (!after.empty() && (stops.empty() || after[0] != stops[0]))) {
    throw InputError(
        "its post_processor adds more than one token before a text and the end token after it, which "
        "llama.cpp cannot do");
  }
  metadata.add_flag("tokenizer.ggml.add_bos_token", !before.empty());
  metadata.add_flag("tokenizer.ggml.add_eos_token", !after.empty());
  add_id("bos", before.empty() ? files.named_id("bos_token") : before[0]);
  add_id("unknown", files.unknown_id());
  add_id("padding", files.named_id("pad_token"));
  // llama.cpp stops at all three.
  constexpr std::array kStopRoles = {"eos", "eot", "eom"};
  for (size_t i = 0; i < std::min(stops.size(), kStopRoles.size()); ++i) add_id(kStopRoles[i], stops[i]);
  if (stops.size() > kStopRoles.size()) notice("llama.cpp is told only 3 of this model's {} stop tokens", stops.size());
  if (stops.size() > 1) metadata.add_list("tokenizer.ggml.eos_token_ids", stops);  // Ollama's key for them
}

void add_templates(std::map<std::string, std::string> templates, gguf::Metadata& metadata) {
  for (auto& [name, source] : templates) source = text::replaced(source, "\r\n", "\n");
  if (templates.contains("default")) metadata.add_text("tokenizer.chat_template", templates["default"]);
  if (!templates.contains("tool_use")) return;
  metadata.add_text("tokenizer.chat_template.tool_use", templates["tool_use"]);
  metadata.add_list("tokenizer.chat_templates", std::vector<std::string>{"tool_use"});
}

}  // namespace

void add_gguf_vocabulary(const TextOptions& options, const Config& config, gguf::Metadata& metadata) {
  const ModelText loaded = ModelText::load(options);
  const TokenizerFiles files(loaded);
  const std::vector<int32_t> stops = stop_ids(loaded, config.size("vocab_size"));
  try {
    Tokens tokens = list_tokens(files, config.size("vocab_size"));
    if (Component(files.json, "file").child("model").flag("byte_fallback", false)) {
      add_byte_fallback(files, tokens, metadata);
    } else {
      add_byte_level(files, metadata);
    }
    name_spare_rows(tokens);
    metadata.add_list("tokenizer.ggml.tokens", tokens.texts);
    metadata.add_list("tokenizer.ggml.token_type", tokens.types);
    add_special_ids(files, stops, config.size("vocab_size"), metadata);
  } catch (const InputError& error) {
    throw InputError("{} cannot be written as GGUF: {}; use --format hf or mlx",
                     (loaded.tokenizer_folder / "tokenizer.json").string(), error.what());
  }
  add_templates(template_sources(options, loaded), metadata);
}

}  // namespace ferrule
