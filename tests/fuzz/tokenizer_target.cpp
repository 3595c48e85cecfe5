// tokenizer.json and its configs, then encoding and decoding the file "text".

#include "core/files.h"
#include "fuzz/target.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

namespace ferrule::fuzz {
namespace {

void read(const std::filesystem::path& folder) {
  const Tokenizer tokenizer = Tokenizer::load(folder);
  const std::string input = read_file(folder / "text");
  for (const int32_t id : tokenizer.encode_continuation(input)) {
    require(id >= 0 && static_cast<size_t>(id) < tokenizer.size(), "a text's ids are below the tokenizer's size");
  }

  // A model can give any id, in any order.
  std::vector<int32_t> ids = tokenizer.encode(input, true);
  for (int32_t id = 24; id >= -1; --id) ids.push_back(id);
  StreamDecoder stream(tokenizer);
  std::string streamed;
  for (const int32_t id : ids) {
    const std::string piece = stream.push(id);
    require(text::valid_utf8_length(piece) == piece.size(), "a streamed piece is UTF-8");
    streamed += piece;
  }
  require(streamed + stream.finish() == tokenizer.decode(ids), "streaming and decoding agree");
}

constexpr const char* kByteLevel = R"seed(==> tokenizer.json
{
"added_tokens": [
{"id": 12, "content": "<s>", "special": true},
{"id": 13, "content": "ab", "single_word": true, "lstrip": true, "rstrip": true, "normalized": true}],
"normalizer": {"type": "NFC"},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
{"type": "Split", "pattern": {"Regex": "(?i:'s)|\\p{L}+| ?[^\\s\\p{L}]+|\\s+(?!\\S)"}, "behavior": "Isolated"},
{"type": "Digits", "individual_digits": true},
{"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]},
"post_processor": {"type": "ByteLevel"},
"decoder": {"type": "ByteLevel"},
"model": {"type": "BPE",
"ignore_merges": true,
"vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4, "aa": 5, "Ã": 6, "©": 7, "1": 8, "Ã©": 9},
"merges": [["a", "b"], ["Ġ", "ab"], ["a", "a"], ["Ã", "©"]]}}
==> tokenizer_config.json
{
"added_tokens_decoder": {"14": {"content": "</s>", "special": true}},
"additional_special_tokens": ["<x>", {"content": "<y>"}],
"eos_token": "</s>"}
==> text
<s>aab ab  é é 11's aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaab</s>
)seed";

constexpr const char* kByteFallback = R"seed(==> tokenizer.json
{
"normalizer": {"type": "Sequence", "normalizers": [
{"type": "Prepend", "prepend": "▁"},
{"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
{"type": "NFKC"}]},
"post_processor": {"type": "TemplateProcessing", "single": [
{"SpecialToken": {"id": "<s>"}},
{"Sequence": {"id": "A"}}],
"special_tokens": {"<s>": {"ids": [1]}}},
"decoder": {"type": "Sequence", "decoders": [
{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
{"type": "ByteFallback"},
{"type": "Fuse"},
{"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
"model": {
"byte_fallback": true,
"fuse_unk": true,
"unk_token": "<unk>",
"dropout": null,
"vocab": {"<unk>": 0, "<s>": 1, "<0xC3>": 2, "<0xA9>": 3, "▁": 4, "a": 5, "▁a": 6, "<0x0A>": 7},
"merges": ["#version: 0.2", "▁ a"]}}
==> special_tokens_map.json
{"bos_token": {"content": "<s>", "normalized": true}, "extra_special_tokens": {"image_token": "<i>"}}
==> text
a é <s> a ﷺ 한 ﬁ😀<i>
)seed";

constexpr const char* kMetaspace = R"seed(==> tokenizer.json
{
"normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
{"type": "Punctuation", "behavior": "MergedWithPrevious"},
{"type": "Split", "pattern": {"String": "b"}, "behavior": "Removed", "invert": false},
{"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": true},
{"type": "ByteLevel"}]},
"decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
"model": {"type": "BPE", "vocab": {"▁": 0, "a": 1, "▁a": 2, ",": 3}, "merges": []}}
==> text
a,  aba, é a
)seed";

}  // namespace

Target tokenizer_target() {
  return {read,
          {kByteLevel, kByteFallback, kMetaspace},
          words_in(R"words("NFD" "NFKD" "MergedWithNext" "Contiguous" "never" "split_special_tokens" "aaaaaaaa"
            "end_of_word_suffix" "." ".*" "(a*)*c" "(?<=a)" "a\\K" "(?=.*b)" "\\X" "\\R" "^" "$" "(*ACCEPT)" "(?R)"
            \\K \\G \\Q \\E \\c \\x{ \\1 (?: (?= (?<= (?<! (?> (?1) (*SKIP) (*COMMIT) {1,9} *? ++ [^ \u0301)words")};
}

}  // namespace ferrule::fuzz
