#include "text/tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/files.h"
#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/decoder.h"
#include "text/normalizer.h"
#include "text/pre_tokenizer.h"
#include "text/tokenizer_config.h"
#include "text/tokenizer_file.h"
#include "text/unicode.h"

namespace ferrule {
namespace {

using text::AddedToken;
using text::Component;
using text::Place;

constexpr size_t kMaxTextBytes = size_t{256} << 20;
constexpr size_t kMaxFileBytes = size_t{128} << 20;
constexpr size_t kMaxFrameIds = 64;

// The ids that the post-processor puts around a text.
struct Frame {
  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

void apply_template_processing(const Component& step, Frame& frame) {
  Frame outer;
  int texts = 0;
  const auto bound = [](size_t ids) {
    if (ids > kMaxFrameIds) throw InputError("the post_processor adds more than {} tokens", kMaxFrameIds);
  };
  bound(step.list("single").size());
  for (const Json& entry : step.list("single")) {
    const Component piece(entry, "piece of the post_processor");
    if (piece.has("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = piece.child("SpecialToken").text("id");
    const Component token = step.child("special_tokens").child(name.c_str());
    for (const Json& id : token.list("ids")) {
      if (!id.is_number_integer() || id < 0 || id > text::kMaxTokenId) {
        throw InputError("the post_processor gives '{}' the bad id {}", name, json_text(id));
      }
      (texts == 0 ? outer.before : outer.after).push_back(id.get<int32_t>());
      bound(frame.before.size() + frame.after.size() + outer.before.size() + outer.after.size());
    }
  }
  if (texts != 1) throw step.unsupported("that does not hold the text once");
  frame.before.insert(frame.before.begin(), outer.before.begin(), outer.before.end());
  frame.after.insert(frame.after.end(), outer.after.begin(), outer.after.end());
}

Frame read_frame(const Json& file) {
  Frame frame;
  for (const Component& step : Component::steps(file, "post_processor", "processors")) {
    if (step.type() == "TemplateProcessing") {
      apply_template_processing(step, frame);
    } else if (step.type() != "ByteLevel") {  // That one changes only offsets.
      throw step.unsupported();
    }
  }
  return frame;
}

// The config's list overrides the file's flags. A token that is only named as special joins if neither has it.
std::vector<AddedToken> gather_added_tokens(const Component& file, const text::TokenizerConfig& config) {
  std::vector<AddedToken> tokens;
  std::unordered_map<std::string, size_t> index_of;
  const auto gather = [&](const AddedToken& token, bool overrides) {
    if (token.content.empty()) return;
    const auto [found, is_new] = index_of.try_emplace(token.content, tokens.size());
    if (is_new) {
      tokens.push_back(token);
    } else if (overrides) {
      const auto id = tokens[found->second].id;
      tokens[found->second] = token;
      tokens[found->second].id = id;
    }
  };
  if (file.has("added_tokens")) {
    for (const Json& entry : file.list("added_tokens")) gather(AddedToken::read({entry, "added token"}), true);
  }
  for (const AddedToken& token : config.added_tokens) gather(token, true);
  for (const AddedToken& token : config.special_tokens) gather(token, false);
  return tokens;
}

}  // namespace

struct Tokenizer::Parts {
  text::Bpe bpe;
  text::Normalizer normalizer;
  text::PreTokenizer pre_tokenizer;
  text::Decoder decoder;
  Frame frame;
  text::Vocabulary added;
  text::AddedTokenFinder raw_tokens;
  text::AddedTokenFinder normalized_tokens;
  std::unordered_set<int64_t> special_ids;
  std::vector<Added> added_list;
  std::optional<int32_t> eos_id;

  size_t size() const { return std::max(bpe.vocabulary().size(), added.size()); }

  std::optional<int32_t> id_of(std::string_view token) const {
    const auto id = added.id_of(token);
    return id ? id : bpe.vocabulary().id_of(token);
  }

  void add(const AddedToken& token) {
    const auto known = bpe.vocabulary().id_of(token.content);
    const int64_t id = known ? *known : token.id.value_or(static_cast<int64_t>(size()));
    added.add(token.content, id);
    added_list.push_back({token.content, static_cast<int32_t>(id), token.special});
    if (token.special) special_ids.insert(id);
    if (token.normalized) {
      // It decodes to its normalized spelling, which may include the space that matching it took.
      const std::string spelling = normalizer.apply(token.content, Place::Start);
      normalized_tokens.add(spelling, token, static_cast<int32_t>(id));
      if (!added.id_of(spelling)) added.add(spelling, id);
    } else {
      raw_tokens.add(token.content, token, static_cast<int32_t>(id));
    }
  }

  void encode(std::string_view input, Place start, bool escaped, std::vector<int32_t>& ids) const {
    if (input.size() > kMaxTextBytes) {
      throw InputError("the text has {}; encode at most {} at a time", format_bytes(input.size()),
                       format_bytes(kMaxTextBytes));
    }
    if (const size_t valid = text::valid_utf8_length(input); valid < input.size()) {
      throw InputError("the text is not UTF-8: byte 0x{:02X} at offset {}; save it as UTF-8",
                       static_cast<uint8_t>(input[valid]), valid);
    }
    text::Bpe::Workspace workspace;
    const text::PreTokenizer::Sink encode_word = [&](std::string_view word, Place) {
      bpe.encode(word, workspace, ids);
    };
    const auto encode_piece = [&](std::string_view piece, Place place) {
      if (!escaped || piece.find(text::kEscape) == std::string_view::npos)
        return pre_tokenizer.split(piece, place, encode_word);
      pre_tokenizer.split(text::unescaped(piece), place, encode_word);
    };
    raw_tokens.split(input, start, escaped, ids, [&](std::string_view raw, Place raw_place) {
      normalized_tokens.split(normalizer.apply(raw, raw_place), raw_place, escaped, ids, encode_piece);
    });
  }

  std::optional<std::string_view> token_of(int32_t id) const {
    const auto token = added.token_of(id);
    return token ? token : bpe.vocabulary().token_of(id);
  }

  void decode(int32_t id, text::Decoder::Progress& progress, std::string& output) const {
    if (const auto token = token_of(id)) decoder.push(*token, progress, output);
  }
};

Tokenizer Tokenizer::load(const std::filesystem::path& folder, const std::filesystem::path& config_folder) {
  const std::filesystem::path path = folder / "tokenizer.json";
  if (text::is_absent(path)) {
    throw InputError("{} is missing; transformers' save_pretrained writes one from a tokenizer in another format",
                     path.string());
  }
  const auto config = text::TokenizerConfig::read(config_folder);
  std::string contents = read_regular_file(path, kMaxFileBytes);
  try {
    text::Vocabulary vocabulary;
    text::MergeList merges;
    const Json json = text::parse_tokenizer_file(std::exchange(contents, {}), vocabulary, merges);
    const Component file(json, "file");
    auto parts = std::make_unique<Parts>(Parts{.bpe = {file.child("model"), std::move(vocabulary), merges},
                                               .normalizer = text::Normalizer(json),
                                               .pre_tokenizer = text::PreTokenizer(json),
                                               .decoder = text::Decoder(json),
                                               .frame = read_frame(json)});
    for (const AddedToken& token : gather_added_tokens(file, config)) parts->add(token);
    if (const auto eos = config.named_tokens.find("eos_token"); eos != config.named_tokens.end()) {
      parts->eos_id = parts->id_of(eos->second);
    }
    return Tokenizer(std::move(parts));
  } catch (const InputError& error) {
    throw InputError("{}: {}", path.string(), error.what());
  }
}

Tokenizer::Tokenizer(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  return encode_as(text, {.add_special_tokens = add_special_tokens});
}

std::vector<int32_t> Tokenizer::encode_continuation(std::string_view text) const {
  return encode_as(text, {.continuation = true});
}

std::vector<int32_t> Tokenizer::encode_as(std::string_view text, const Encoding& encoding) const {
  // A cut changes only the tokens next to it, so a start of the text that gives this many more is long enough.
  constexpr size_t kSpareIds = 1024;
  constexpr size_t kUsualTokenBytes = 6;
  const size_t wanted = std::min(encoding.limit, text.size()) + kSpareIds;
  std::vector<int32_t> ids;
  for (size_t bytes = wanted * kUsualTokenBytes;; bytes *= 4) {
    const std::string_view start = text::whole_characters(text, bytes);
    ids = encoding.add_special_tokens ? parts_->frame.before : std::vector<int32_t>();
    parts_->encode(start, encoding.continuation ? Place::Continuation : Place::Start, encoding.escaped, ids);
    if (start.size() == text.size() || ids.size() >= wanted + kMaxFrameIds) break;
  }
  if (encoding.add_special_tokens) ids.insert(ids.end(), parts_->frame.after.begin(), parts_->frame.after.end());
  if (ids.size() > encoding.limit) ids.resize(encoding.limit);
  return ids;
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string output;
  text::Decoder::Progress progress;
  for (const int32_t id : ids) parts_->decode(id, progress, output);
  parts_->decoder.finish(progress, output);
  return output;
}

std::string Tokenizer::bytes_of(int32_t id) const {
  const auto token = parts_->token_of(id);
  return token ? parts_->decoder.bytes_of(*token) : "";
}

bool Tokenizer::is_special(int32_t id) const { return parts_->special_ids.contains(id); }
std::span<const Tokenizer::Added> Tokenizer::added_tokens() const { return parts_->added_list; }
std::optional<int32_t> Tokenizer::id_of(std::string_view token) const { return parts_->id_of(token); }
size_t Tokenizer::size() const { return parts_->size(); }
std::optional<int32_t> Tokenizer::eos_id() const { return parts_->eos_id; }
std::span<const int32_t> Tokenizer::leading_ids() const { return parts_->frame.before; }

struct StreamDecoder::State {
  const Tokenizer::Parts* parts;
  text::Decoder::Progress progress;
};

StreamDecoder::StreamDecoder(const Tokenizer& tokenizer)
    : state_(std::make_unique<State>(State{.parts = tokenizer.parts_.get()})) {}
StreamDecoder::StreamDecoder(StreamDecoder&&) noexcept = default;
StreamDecoder& StreamDecoder::operator=(StreamDecoder&&) noexcept = default;
StreamDecoder::~StreamDecoder() = default;

std::string StreamDecoder::push(int32_t id) {
  std::string output;
  state_->parts->decode(id, state_->progress, output);
  return output;
}

std::string StreamDecoder::finish() {
  std::string output;
  state_->parts->decoder.finish(state_->progress, output);
  return output;
}

}  // namespace ferrule
