// The fuzzers' targets on their seeds and on seeded mutations, without coverage guidance or sanitizers, and on the
// kinds of input that once broke a reader.

#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/files.h"
#include "fuzz/mutator.h"
#include "support/scratch_folder.h"

namespace ferrule::fuzz {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

void check(const Target& target) {
  const testing::ScratchFolder folder;
  for (const std::string& seed : target.seeds) EXPECT_EQ(refusal_of(target, seed, folder.path()), "") << seed;

  constexpr size_t kMutations = 400;
  const Mutator mutator(target);
  size_t accepted = 0;
  for (size_t round = 0; round < kMutations; ++round) {
    const std::string input = mutator.mutated(target.seeds[round % target.seeds.size()], round);
    ASSERT_NO_THROW(accepted += refusal_of(target, input, folder.path()).empty() ? 1 : 0) << input;
  }
  // Otherwise the mutations are too mild or too wild to show anything.
  EXPECT_GT(accepted, kMutations / 20);
  EXPECT_LT(accepted, kMutations - kMutations / 20);
}

TEST(AnyInputIsReadOrRefused, Safetensors) { check(safetensors_target()); }
TEST(AnyInputIsReadOrRefused, Config) { check(config_target()); }
TEST(AnyInputIsReadOrRefused, Tokenizer) { check(tokenizer_target()); }
TEST(AnyInputIsReadOrRefused, Template) { check(template_target()); }
TEST(AnyInputIsReadOrRefused, Adapter) { check(adapter_target()); }

struct Change {
  const char* from;
  std::string to;
  const char* refusal;
};

// Each change is made to the first seed that has its text.
void expect_refusals(const Target& target, std::initializer_list<Change> changes) {
  const testing::ScratchFolder folder;
  for (const auto& [from, to, refusal] : changes) {
    const auto seed = std::ranges::find_if(target.seeds, [&](auto& text) { return text.find(from) != text.npos; });
    ASSERT_NE(seed, target.seeds.end()) << from;
    const std::string input = std::string(*seed).replace(seed->find(from), std::strlen(from), to);
    EXPECT_THAT(refusal_of(target, input, folder.path()), HasSubstr(refusal)) << to.substr(0, 200);
  }
}

TEST(Limits, OfAConfig) {
  expect_refusals(config_target(),
                  {{"500000.0", "1e-320", "'rope_theta' is 1e-320, but must be within the range of float32"},
                   {"1e-6", "1e39", "'rms_norm_eps' is 1e+39, but must be within"},
                   {R"("factor": 2})", R"("factor": 1e-30}, "rope_theta": 1e-30)", "rotations that are not finite"},
                   {R"("truncate": false)", R"("mscale": 1e38, "mscale_all_dim": 1e-9, "factor": 1e38)",
                    "rotations that are not finite"},
                   {R"("mlp_bias": true)", R"("vocab_size": 1e9, "hidden_size": 1e9, "head_dim": 8)", "weights, but"},
                   {R"("max_window_layers": 1)", R"("num_hidden_layers": 1e9)", "at most 4096"}});
}

TEST(Limits, OfAnAdaptersPatterns) {
  std::string many;
  for (int index = 0; index < 5000; ++index) many += format_text(R"("layer{}": 1, )", index);
  expect_refusals(adapter_target(), {{R"("up_proj": 3)", many + R"("up_proj": 3)", "at most 4096 patterns"},
                                     {R"("up_proj": 3)", R"("(.*){5}[#%]": 1)", "match limit exceeded"}});
}

// Reading one of these to its end would take all memory, or never end.
TEST(Limits, AHugeFileOrADeviceIsRefusedUnread) {
  for (const auto& [target, name] : {std::pair(config_target(), "config.json"),
                                     {safetensors_target(), "model.safetensors.index.json"},
                                     {tokenizer_target(), "tokenizer.json"},
                                     {template_target(), "tokenizer_config.json"},
                                     {template_target(), "special_tokens_map.json"},
                                     {template_target(), "chat_template.jinja"},
                                     {adapter_target(), "adapter_config.json"}}) {
    const testing::ScratchFolder folder;
    const std::filesystem::path path = folder / name;
    const auto refusal = [&] {
      const std::string reason = refusal_of(target, "", folder.path());
      std::filesystem::remove(path);
      return reason;
    };
    write_file(path, "{}");
    std::filesystem::resize_file(path, size_t{1} << 30);
    EXPECT_THAT(refusal(), AllOf(HasSubstr(name), HasSubstr("over the limit")));
    std::filesystem::create_symlink("/dev/zero", path);
    EXPECT_THAT(refusal(), AllOf(HasSubstr(name), HasSubstr("not a regular file")));
    std::filesystem::create_symlink(name, path);
    EXPECT_THAT(refusal(), AllOf(HasSubstr(name), HasSubstr("cannot open")));
  }
}

}  // namespace
}  // namespace ferrule::fuzz
