#include "text/tokenizer.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "core/error.h"
#include "core/files.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"
#include "tiny_tokenizer.h"

namespace ferrule {
namespace {

using ::testing::ElementsAre;
using testing::kBos;
using testing::kEos;

class TokenizerTest : public ::testing::Test {
 protected:
  Tokenizer load_text(std::string_view contents) const {
    os::File(folder / "tokenizer.json", os::File::Mode::Replace).write(contents);
    return Tokenizer::load(folder.path());
  }

  Tokenizer load(const std::string& patch = "{}") const {
    Json patched = file;
    patched.merge_patch(Json::parse(patch));
    return load_text(patched.dump());
  }

  testing::ScratchFolder folder;
  Json file = testing::tiny_tokenizer_file();
};

rc::Gen<std::string> any_text() {
  const auto code = rc::gen::oneOf(rc::gen::element<int>('a', 'b', 'c', ' ', '\n'), rc::gen::inRange(0, 0xD800),
                                   rc::gen::inRange(0xE000, 0x110000));
  return rc::gen::map(rc::gen::container<std::vector<int>>(rc::gen::resize(100, code)), [](const auto& codes) {
    std::string text;
    for (const int each : codes) text::append_code_point(text, static_cast<char32_t>(each));
    return text;
  });
}

TEST_F(TokenizerTest, MergesByRankAndFramesOnRequest) {
  const Tokenizer tokenizer = load();
  EXPECT_THAT(tokenizer.encode("abcab</s>b", false), ElementsAre(257, 256, kEos, 'b'));
  EXPECT_THAT(tokenizer.encode("c", true), ElementsAre(kBos, 'c'));
  EXPECT_EQ(tokenizer.size(), 261);
  EXPECT_EQ(tokenizer.id_of("abc"), 257);
  EXPECT_EQ(tokenizer.id_of("abcd"), std::nullopt);
  EXPECT_EQ(tokenizer.eos_id(), std::nullopt);
}

TEST_F(TokenizerTest, AContinuationGetsNoLeadingSpace) {
  for (const char* patch :
       {R"({"pre_tokenizer": {"add_prefix_space": true}})", R"({"normalizer": {"type": "Prepend", "prepend": " "}})"}) {
    const Tokenizer tokenizer = load(patch);
    EXPECT_THAT(tokenizer.encode("x", false), ElementsAre(' ', 'x'));
    EXPECT_THAT(tokenizer.encode_continuation("x</s>y"), ElementsAre('x', kEos, ' ', 'y'));
  }
}

TEST_F(TokenizerTest, AnyTextSurvivesARoundTrip) {
  const Tokenizer tokenizer = load();
  EXPECT_TRUE(rc::check([&] {
    const std::string text = *any_text();
    RC_ASSERT(tokenizer.decode(tokenizer.encode(text, false)) == text);
  }));
}

TEST_F(TokenizerTest, AnyIdsStreamAsWholeCharacters) {
  const Tokenizer tokenizer = load();
  StreamDecoder stream(tokenizer);
  EXPECT_TRUE(rc::check([&] {
    const auto ids = *rc::gen::container<std::vector<int32_t>>(rc::gen::resize(100, rc::gen::inRange(-5, 270)));
    std::string text;
    for (const int32_t id : ids) {
      text += stream.push(id);
      RC_ASSERT(text::valid_utf8_length(text) == text.size());
    }
    RC_ASSERT(text + stream.finish() == tokenizer.decode(ids));
  }));
}

TEST_F(TokenizerTest, StreamHoldsBackOnlyAnIncompleteCharacter) {
  const Tokenizer tokenizer = load();
  StreamDecoder stream(tokenizer);
  EXPECT_EQ(stream.push(0xE2), "");
  EXPECT_EQ(stream.push(0x82), "");
  EXPECT_EQ(stream.push(1000), "");
  EXPECT_EQ(stream.push(0xAC), "€");
  EXPECT_EQ(stream.push(0xFF), "\uFFFD");
  EXPECT_EQ(stream.push(0xE2), "");
  EXPECT_EQ(stream.finish(), "\uFFFD");
}

TEST_F(TokenizerTest, RefusesTextThatIsNotUtf8) {
  const Tokenizer tokenizer = load();
  for (const char* text : {"ab\xFF", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80", "ab\xE2\x82"}) {
    EXPECT_ERROR(tokenizer.encode(text, false), InputError, "at offset 2");
  }
}

// Quadratic work or recursion on these would take hours or overflow the stack.
TEST_F(TokenizerTest, EncodesVeryLongRuns) {
  const Tokenizer tokenizer = load(R"({"normalizer": {"type": "NFC"}})");
  for (const auto& [unit, tokens] : {std::pair("abc", 1), {" ", 1}, {"<e", 2}, {"\u0307\u0323", 4}}) {
    std::string text;
    for (int count = 0; count < 300'000; ++count) text += unit;
    EXPECT_EQ(tokenizer.encode(text, false).size(), 300'000 * tokens);
  }
}

TEST_F(TokenizerTest, StopsAPatternThatExplodes) {
  const Tokenizer tokenizer = load(R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a+)+$"}}})");
  EXPECT_ERROR(tokenizer.encode(std::string(100, 'a') + "b", false), InputError, "gave up");
}

TEST_F(TokenizerTest, StopsStepsThatMultiplyAText) {
  const Json doubling = Json::parse(R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"})");
  for (const auto& [role, list, step] : {std::tuple("normalizer", "normalizers", doubling),
                                         {"decoder", "decoders", doubling},
                                         {"pre_tokenizer", "pretokenizers", Json{{"type", "ByteLevel"}}}}) {
    const Json patch = {{role, {{"type", "Sequence"}, {list, std::vector(60, step)}}}};
    const Tokenizer tokenizer = load(patch.dump());
    EXPECT_ERROR(tokenizer.decode(tokenizer.encode("a é", false)), InputError,
                 format_text("the {} makes a text more than 16 times as long", role));
  }
  const Tokenizer widest = load(R"({"normalizer": {"type": "NFKD"}})");
  EXPECT_EQ(widest.decode(widest.encode("\uFDFA\uFDFA\uFDFA", false)).size(), 99);
}

TEST_F(TokenizerTest, BoundsItsTokens) {
  const std::string word(20'000, 'x');
  EXPECT_ERROR(load(R"({"model": {"vocab": {")" + word + R"(": 300}}})"), InputError, "token 300 has over 16384 bytes");
  EXPECT_ERROR(load(R"({"added_tokens": [{"id": 300, "content": ")" + word.substr(0, 2000) + R"("}]})"), InputError,
               "added token 300 has over 1024 bytes");
  file["post_processor"]["special_tokens"]["<s>"]["ids"] = std::vector(100, kBos);
  EXPECT_ERROR(load(), InputError, "adds more than 64 tokens");
}

TEST_F(TokenizerTest, RefusesByName) {
  for (const auto& [patch, message] : {
           std::pair(R"({"normalizer": {"type": "Precompiled"}})", "normalizer 'Precompiled' is not supported"),
           {R"({"pre_tokenizer": {"type": "Whitespace"}})", "pre_tokenizer 'Whitespace' is not supported"},
           {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[a&&b]"}}})", "'&&' in the pattern"},
           {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "\\w"}}})", "'\\w' in the pattern"},
           {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}}})", "pattern '(' is not valid"},
           {R"x({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(*NO_JIT)"}}})x", "'(*' in the pattern"},
           {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "\\c\\\\C"}}})", "using \\C is disabled"},
           {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "  "}})", "anything but one character"},
           {R"({"post_processor": {"type": "BertProcessing"}})", "'BertProcessing' is not supported"},
           {R"({"decoder": {"type": "WordPiece"}})", "decoder 'WordPiece' is not supported"},
           {R"({"decoder": {"type": "Strip"}})", "'Strip' at this place"},
           {R"({"model": {"type": "Unigram", "vocab": [["a", 0.5]]}})", "model 'Unigram' is not supported"},
           {R"({"model": {"type": null}})", "not BPE"},
           {R"({"model": {"dropout": 0.1}})", "with dropout"},
           {R"({"model": {"end_of_word_suffix": "</w>"}})", "with end_of_word_suffix"},
           {R"({"model": {"merges": ["x y"]}})", "merge 1 needs the token 'xy'"},
           {R"({"model": {"merges": ["a b", ["a", "b", "c"]]}})", "merge 2 is not a pair"},
           {R"({"model": {"vocab": {"ab": -1}}})", "'ab' has the id -1"},
           {R"({"model": {"vocab": {"ab": 4000000000}}})", "'ab' has the id 4000000000"},
           {R"({"model": {"vocab": {"ab": "1"}}})", "'ab' is not an integer"},
           {R"({"model": {"ignore_merges": 1}})", "'ignore_merges' of the model must be true or false"},
           {R"({"added_tokens": [{"id": 1}]})", "'content' of the added token"},
       }) {
    EXPECT_ERROR(load(patch), InputError, message);
  }
}

TEST_F(TokenizerTest, NamesTheFileAtFault) {
  EXPECT_ERROR(Tokenizer::load(folder.path()), InputError, "tokenizer.json is missing");
  EXPECT_ERROR(load_text(R"({"model": {"vocab": {"a": 1)"), InputError, "tokenizer.json: not valid JSON");
  EXPECT_ERROR(load_text(std::string(100'000, '[')), InputError, "nested more than");
  write_file(folder / "tokenizer_config.json", R"({"eos_token": {"content": 1}})");
  EXPECT_ERROR(load(), InputError, "tokenizer_config.json: 'content' of the eos_token");
}

TEST_F(TokenizerTest, ADamagedFileLoadsOrIsRefused) {
  file["model"]["vocab"] = {{"a", 0}, {"b", 1}, {"c", 2}, {"ab", 3}, {"abc", 4}};
  const Json flat = file.flatten();
  const Json replacements = Json::parse(R"([null, true, -1, 1.5, 1e99, 5000000, "", "a", [], [[]], {}, {"a": {}}])");
  int refused = 0;
  for (const auto& leaf : flat.items()) {
    for (auto place = Json::json_pointer(leaf.key()); !place.empty(); place = place.parent_pointer()) {
      for (const Json& replacement : replacements) {
        Json damaged = file;
        damaged[place] = replacement;
        try {
          const Tokenizer tokenizer = load_text(damaged.dump());
          tokenizer.decode(tokenizer.encode("abc <s>é", true));
        } catch (const InputError&) {
          ++refused;
        }
      }
    }
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace ferrule
