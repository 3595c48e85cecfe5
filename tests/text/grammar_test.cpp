// tests/oracle/test_constraints.py checks the rules themselves, against a validator.
#include "text/grammar.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <thread>

#include "core/error.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"
#include "text/constraints.h"
#include "text/rules/meter.h"
#include "tiny_tokenizer.h"

namespace ferrule {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using testing::kEndOfTurn;
using testing::kEos;
using ::testing::Not;

constexpr int32_t kVocabSize = 300;
constexpr int32_t kThink = 261;
constexpr std::array kStops = {kEos, kEndOfTurn};
constexpr ReplyShape kPlain = {.may_reason = false};

Tokenizer load(const Json& file) {
  const testing::ScratchFolder folder;
  write_json_file(folder / "tokenizer.json", file);
  return Tokenizer::load(folder.path());
}

Tokenizer with_special_tokens() {
  Json file = testing::tiny_tokenizer_file();
  file["added_tokens"].push_back({{"id", kThink}, {"content", "<think>"}});
  for (Json& token : file["added_tokens"]) token["special"] = true;
  return load(file);
}

std::vector<int32_t> allowed_after(const Grammar& grammar, const std::vector<int32_t>& ids) {
  GrammarMatcher matcher(grammar);
  for (const int32_t id : ids) EXPECT_TRUE(matcher.accept(id)) << id;
  std::vector<uint32_t> mask((kVocabSize + 31) / 32, ~0U);
  EXPECT_TRUE(matcher.fill_mask(mask));
  std::vector<int32_t> allowed;
  for (int32_t id = 0; id < kVocabSize; ++id) {
    if ((mask[id / 32] >> (id % 32) & 1) != 0) allowed.push_back(id);
  }
  return allowed;
}

class GrammarTest : public ::testing::Test {
 protected:
  Tokenizer tokenizer = with_special_tokens();
  GrammarCompiler compiler{tokenizer, kVocabSize, kStops};
};

TEST_F(GrammarTest, StopsAreAllowedJustWhereTheAnswerMayEnd) {
  const auto grammar = compiler.compile(constrain_to_regex("abc?|</s>x", kPlain));
  EXPECT_THAT(allowed_after(*grammar, {}), ElementsAre('<', 'a', 256, 257));
  EXPECT_THAT(allowed_after(*grammar, {256}), ElementsAre('c', kEos, kEndOfTurn));
  EXPECT_THAT(allowed_after(*grammar, {'a', 'b', 'c'}), ElementsAre(kEos, kEndOfTurn));
  GrammarMatcher matcher(*grammar);
  for (const int32_t id : {kEos, int32_t{'b'}, kVocabSize - 1, kVocabSize, -1}) EXPECT_FALSE(matcher.accept(id));
  EXPECT_TRUE(matcher.accept('a'));
}

TEST_F(GrammarTest, OfTheSpecialTokensOnlyMarkersAreText) {
  const auto grammar = compiler.compile(constrain_to_regex("x", {}));
  EXPECT_THAT(allowed_after(*grammar, {}), ElementsAre('\n', '<', 'x', kThink));
  const std::vector<int32_t> in_reasoning = allowed_after(*grammar, {kThink});
  EXPECT_THAT(in_reasoning, Contains(257));
  for (const int32_t id : {testing::kBos, kEos, kEndOfTurn, kVocabSize - 1})
    EXPECT_THAT(in_reasoning, Not(Contains(id)));
}

TEST_F(GrammarTest, ReasoningCanBeClosedAtAnyPoint) {
  const auto grammar = compiler.compile(constrain_to_regex("x", {.starts_in_reasoning = true}));
  for (std::vector<int32_t> ids : {std::vector<int32_t>{}, {'<', '/', 't'}, {0xE2}}) {
    for (const int32_t id : tokenizer.encode_continuation("\n</think>\n\n")) ids.push_back(id);
    EXPECT_THAT(allowed_after(*grammar, ids), ElementsAre('x'));
  }
}

TEST(Grammar, ReadsByteFallbackVocabularies) {
  const Tokenizer tokenizer = load(Json::parse(R"({
    "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                                                 {"type": "ByteFallback"}, {"type": "Fuse"}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": [],
              "vocab": {"a": 0, "▁a": 1, "<0xC3>": 2, "<0xA9>": 3, "é": 4, "▁": 5}}})"));
  const auto grammar = GrammarCompiler(tokenizer, kVocabSize, kStops).compile(constrain_to_regex("é ax", kPlain));
  EXPECT_THAT(allowed_after(*grammar, {}), ElementsAre(2, 4));
  EXPECT_THAT(allowed_after(*grammar, {2, 3}), ElementsAre(1, 5));
  EXPECT_ERROR(allowed_after(*grammar, {4, 1}), InputError, "no token of the model");
}

TEST(Grammar, CountingToAMinLengthDoesNotParseEachTokenAgain) {
  Json vocabulary = {{"\"", 0}, {"a", 1}, {"\\n", 2}};
  constexpr int32_t kWords = 26 * 26 * 26;
  for (int32_t word = 0; word < kWords; ++word) {
    const auto letter = [&](int32_t place) { return static_cast<char>('a' + word / place % 26); };
    vocabulary.get_ref<Json::object_t&>().emplace_back(std::string{letter(1), letter(26), letter(26 * 26)}, 3 + word);
  }
  const Tokenizer tokenizer = load({{"decoder", {{"type", "Fuse"}}},
                                    {"model", {{"type", "BPE"}, {"merges", Json::array()}, {"vocab", vocabulary}}}});
  const std::array stops = {kWords + 3};
  GrammarCompiler compiler(tokenizer, kWords + 4, stops);
  std::vector<uint32_t> mask((kWords + 4 + 31) / 32);
  for (const char* more : {"{}", R"({"maxLength": 900})", R"({"pattern": "^[^@]+$"})"}) {
    Json schema = {{"type", "string"}, {"minLength", 200}};
    schema.update(Json::parse(more));
    GrammarMatcher matcher(*compiler.compile(constrain_to_schema(schema, kPlain)));
    for (const int32_t id : {0, 1, 2, 1, 1}) {
      matcher.fill_mask(mask);
      ASSERT_TRUE(matcher.accept(id));
    }
    const size_t before = text::Meter::charges();
    matcher.fill_mask(mask);
    EXPECT_EQ(mask[1], ~0U) << more;
    EXPECT_LT(text::Meter::charges() - before, kWords / 10) << more;
  }
}

TEST_F(GrammarTest, RemembersOnlyRecentGrammars) {
  const GrammarSource source = constrain_to_regex("a", kPlain);
  const auto first = compiler.compile(source);
  EXPECT_EQ(compiler.compile(source), first);
  for (int count = 0; count < 64; ++count) compiler.compile(constrain_to_regex(std::to_string(count), kPlain));
  EXPECT_NE(compiler.compile(source), first);
}

TEST_F(GrammarTest, ThreadsShareAGrammar) {
  const GrammarSource source = constrain_to_schema({{"type", "object"}}, {});
  std::array<std::vector<int32_t>, 4> results;
  std::vector<std::thread> threads;
  for (auto& result : results) {
    threads.emplace_back([&] { result = allowed_after(*compiler.compile(source), {'{', '"', '"'}); });
  }
  for (std::thread& thread : threads) thread.join();
  for (const auto& result : results) EXPECT_THAT(result, ElementsAre(':'));
}

TEST_F(GrammarTest, AnyPatternOrRulesCompileOrAreRefused) {
  const std::vector<std::string> words = {"a", "(", ")", "[", "]",  "{", "}",    "2",   ",",    "|",
                                          "*", "?", "^", "$", "\\", "-", "\"",   "é",   "u",    "x",
                                          "d", ".", "<", "#", "\n", " ", "root", "::=", "\xFF", "+"};
  EXPECT_TRUE(rc::check([&] {
    for (int round = 0; round < 10; ++round) {
      std::string text;
      for (const auto& word :
           *rc::gen::resize(8, rc::gen::container<std::vector<std::string>>(rc::gen::elementOf(words)))) {
        text += word;
      }
      for (const bool is_pattern : {true, false}) {
        GrammarSource source;
        try {
          source = is_pattern ? constrain_to_regex(text, {}) : constrain_to_ebnf("root ::= " + text, {});
        } catch (const InputError& error) {
          RC_ASSERT(!std::string_view(error.what()).empty());
          continue;
        }
        RC_ASSERT(compiler.compile(source).use_count() > 0);
      }
    }
  }));
}

}  // namespace
}  // namespace ferrule
