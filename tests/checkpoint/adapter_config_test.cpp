#include "checkpoint/adapter/adapter_config.h"

#include <gtest/gtest.h>

#include "core/error.h"
#include "core/files.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace ferrule {
namespace {

class AdapterConfigs : public ::testing::Test {
 protected:
  AdapterConfig read_text(const std::string& text) {
    write_file(path, text);
    return AdapterConfig::read(path);
  }
  AdapterConfig read_with(const std::string& settings) { return read_text(R"({"peft_type":"LORA",)" + settings + "}"); }

  testing::ScratchFolder folder;
  std::filesystem::path path = folder / "adapter_config.json";
};

TEST_F(AdapterConfigs, SurvivesWritingAndReading) {
  const AdapterConfig written{"org/model",
                              16,
                              0.5,
                              0.1,
                              true,
                              {"q_proj"},
                              {"gate.weight"},
                              {{"b", 2}, {"a", 4}},
                              {{"a", 3}},
                              {{"layers_to_transform", "0"}},
                              {"norm"},
                              {7, 2},
                              {3},
                              true};
  written.write(path);
  const auto fields = [](const AdapterConfig& c) {
    return std::tie(c.base_model, c.rank, c.alpha, c.dropout, c.rslora, c.target_modules, c.target_parameters,
                    c.rank_pattern, c.alpha_pattern, c.kept, c.modules_to_save, c.embedding_tokens, c.head_tokens,
                    c.ties_tables);
  };
  EXPECT_EQ(fields(AdapterConfig::read(path)), fields(written));
}

TEST_F(AdapterConfigs, PatternsMatchWholeEndings) {
  const AdapterConfig config =
      read_with(R"("r":4,"lora_alpha":8,"rank_pattern":{"1.up":2},"alpha_pattern":{"up|down":32})");
  EXPECT_EQ(config.scale_for("layers.1.up", 2), 16);
  EXPECT_EQ(config.scale_for("layers.11.up", 4), 8);
  EXPECT_EQ(config.scale_for("layers.1.upper", 4), 2);
  EXPECT_ERROR(config.scale_for("layers.1.up", 4), InputError,
               "layers.1.up have rank 4, but adapter_config.json says 2");
}

TEST_F(AdapterConfigs, RefusesWhatWouldChangeTheResult) {
  const std::vector<std::pair<std::string, std::string>> settings = {{"use_dora", "true"},
                                                                     {"bias", R"("all")"},
                                                                     {"lora_bias", "true"},

                                                                     {"init_lora_weights", R"("pissa_niter_4")"},
                                                                     {"task_type", R"("SEQ_CLS")"},
                                                                     {"layer_replication", "[[0,2]]"},

                                                                     {"alora_invocation_tokens", "[5]"},
                                                                     {"a_future_variant", "true"}};
  for (const auto& [key, value] : settings) {
    EXPECT_ERROR(read_with(format_text(R"("{}":{})", key, value)), InputError,
                 format_text("{} = {} is not supported", key, value));
  }
  EXPECT_ERROR(read_text(R"({"num_virtual_tokens":8,"peft_type":"IA3"})"), InputError, R"(peft_type = "IA3")");
  EXPECT_ERROR(read_text(R"({"lora_parameters":{"rank":8}})"), InputError, "peft_type");
  EXPECT_EQ(read_with(R"("r":2,"use_dora":false,"modules_to_save":[],"a_future_variant":null)").rank, 2);
}

TEST_F(AdapterConfigs, NamesTheFileAndTheBadValue) {
  EXPECT_ERROR(read_with(R"("r":0)"), InputError, path.string() + ": 'r' must be a whole number");
  EXPECT_ERROR(read_with(R"("r":"8")"), InputError, R"('r' must be a number, not "8")");
  EXPECT_ERROR(read_with(R"("lora_alpha":null)"), InputError, "'lora_alpha' must be a number, not null");
  EXPECT_ERROR(read_with(R"("lora_dropout":1)"), InputError, "'lora_dropout' must be at least 0 and below 1");
  EXPECT_ERROR(read_with(R"("target_modules":[1])"), InputError, "'target_modules' must be");
  EXPECT_ERROR(read_with(R"("rank_pattern":{"q[":4})"), InputError, "the module pattern 'q[' cannot be used");
  EXPECT_ERROR(read_with(R"("trainable_token_indices":[1,-1])"), InputError, "a list of token ids");
  EXPECT_ERROR(read_with(R"("trainable_token_indices":[1,1])"), InputError, "repeated ids");
  EXPECT_ERROR(read_with(R"("trainable_token_indices":{"q_proj":[1]})"), InputError, "embed_tokens or lm_head");
  EXPECT_ERROR(read_text("[]"), InputError, "not a PEFT adapter");
}

}  // namespace
}  // namespace ferrule
