// Goes through each stage's table, so that a new setting is covered as soon as it is declared.
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "api/tiny_job.h"
#include "jobs/tables/training.h"
#include "support/expect_error.h"

namespace ferrule {
namespace {

using settings::Changes;
using settings::Setting;
using ::testing::AllOf;
using ::testing::HasSubstr;
using Words = std::vector<std::string>;

class Resuming : public testing::TinyJob, public ::testing::WithParamInterface<Stage> {
 protected:
  Resuming() {
    const bool prefers = GetParam() == Stage::Dpo || GetParam() == Stage::Orpo;
    const char* record = prefers                     ? R"({{"prompt": "{0}", "chosen": "yes", "rejected": "no"}})"
                         : GetParam() == Stage::Grpo ? R"({{"prompt": "{0}", "answer": "1", "other": "2"}})"
                                                     : R"({{"text": "some {0}", "other": "more"}})";
    for (const char* name : {"a", "b"}) {
      const auto line = [&](const std::string& text) { return format_text(fmt::runtime(record), text + name) + '\n'; };
      write_file(folder / (name + std::string(".jsonl")), line("one") + line("two") + line("three of them"));
    }
    v1::train(
        {.stage = "pretrain",
         .flags = {"--model", model, "--output", folder / "other", "--device=cpu", "--max-steps=1", "--max-seq-len=8"},
         .records = records});
    flags = {{"--model", model},   {"--output", folder / "run"}, {"--dataset", folder / "a.jsonl"},
             {"--device", "cpu"},  {"--threads", "1"},           {"--epochs", "1"},
             {"--batch-size", "3"}};
    if (GetParam() == Stage::Pretraining) flags["--max-seq-len"] = "16";
    if (GetParam() == Stage::Distillation) flags["--teacher"] = model;
    if (GetParam() == Stage::Grpo) flags.insert({{"--reward", "number"}, {"--max-completion-length", "2"}});
    resume({});
  }

  void resume(std::map<std::string, std::string> changes) const {
    changes.insert(flags.begin(), flags.end());
    Words words = {"--resume"};
    for (const auto& [flag, value] : changes) {
      if (!value.empty()) words.push_back(flag + '=' + value);
    }
    v1::train({.stage = name_of(GetParam()), .flags = words});
  }

  // A value that the run does not have. Empty for a setting that this stage refuses.
  std::string other_value(const Setting& setting) const {
    const bool is_pretraining = GetParam() == Stage::Pretraining;
    const bool prefers = GetParam() == Stage::Dpo || GetParam() == Stage::Orpo;
    const std::map<std::string, std::string> special = {{"--model", folder / "other"},
                                                        {"--teacher", folder / "other"},
                                                        {"--student", folder / "other"},
                                                        {"--dataset", folder / "b.jsonl"},
                                                        {"--set", "rms_norm_eps=0.1"},
                                                        {"--dtype", "bfloat16"},
                                                        {"--quantize", is_pretraining ? "" : "mxfp8"},
                                                        {"--teacher-quantize", "mxfp8"},
                                                        {"--quantization", "int8"},
                                                        {"--max-context", "64"},
                                                        {"--max-seq-len", "12"},
                                                        {"--target-modules", "v_proj"},
                                                        {"--lora-dropout", prefers ? "" : "0.5"},
                                                        {"--tokens-per-step", GetParam() == Stage::Grpo ? "" : "64"},
                                                        {"--embedding-lr", is_pretraining ? "0.5" : ""},
                                                        {"--response-column", "other"},
                                                        {"--reward", "regex:a"}};
    if (const auto found = special.find(setting.flag()); found != special.end()) return found->second;
    if (setting.takes == settings::Takes::Nothing) return "true";
    for (const std::string& choice : setting.choices) {
      if (choice != setting.shown_default) return choice;
    }
    return setting.label == "N" ? "7" : "0.375";
  }

  void edit_saved_settings(const std::function<void(Json&)>& edit) const {
    const auto file = RunFolder::newest_checkpoint(folder / "run").value() / "state.json";
    Json state = read_json_file(file);
    edit(state["settings"]);
    write_json_file(file, state);
  }

  std::map<std::string, std::string> flags;
};

TEST_P(Resuming, RefusesEverySettingThatChangesTheResult) {
  // These act only through the files that they choose or read, which the same check covers for --model and --dataset.
  const std::set<std::string> indirect = {"--lora", "--model-config", "--quant-block-size"};
  const std::set<std::string> direct_data = {"--dataset", "--max-seq-len", "--no-document-masking"};
  const TrainingTable declared(GetParam());
  int checked = 0;
  for (const Setting& setting : declared.table.rows()) {
    const std::string flag = setting.flag();
    if (setting.changes == Changes::Nothing || indirect.contains(flag) ||
        (setting.effect == "dataset" && !direct_data.contains(flag)) || other_value(setting).empty())
      continue;
    SCOPED_TRACE(flag);
    std::map<std::string, std::string> changes = {{flag, other_value(setting)}};
    if (flag == "--time-budget") changes["--epochs"] = "";
    if (flag == "--quantization") changes["--quant-block-size"] = "32";
    const auto names_it = AllOf(HasSubstr("cannot resume, since"), HasSubstr(setting.effect.empty() ? flag : ""));
    EXPECT_THAT([&] { resume(changes); }, ::testing::ThrowsMessage<v1::InputError>(names_it));
    ++checked;
  }
  EXPECT_GE(checked, 28);
  resume({{"--threads", "2"}, {"--save-steps", "5"}, {"--save-total-limit", "1"}, {"--max-memory", "4GiB"}});
}

TEST_P(Resuming, TakesASettingThatACheckpointLacksForItsDefault) {
  edit_saved_settings([](Json& saved) { EXPECT_EQ(saved.erase("adam_beta2") + saved.erase("lambda_balance"), 2); });
  resume({});
  EXPECT_ERROR(resume({{"--adam-beta2", "0.5"}}), v1::InputError, "--adam-beta2 has changed");
  edit_saved_settings([](Json& saved) { saved["from_the_future"] = true; });
  EXPECT_ERROR(resume({}), v1::InputError, "'from_the_future', a setting of a newer Ferrule");
}

TEST_P(Resuming, StoresNamesAndNoPositions) {
  const TrainingTable declared(GetParam());
  edit_saved_settings([&](Json& saved) {
    for (const auto& [key, value] : saved.items()) EXPECT_THAT(key, ::testing::MatchesRegex("[a-z0-9_]+"));
    for (const Setting& setting : declared.table.rows()) {
      if (setting.changes == Changes::Nothing || !setting.effect.empty() || setting.choices.empty()) continue;
      EXPECT_EQ(saved.at(setting.key()), setting.shown_default);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Resuming,
                         ::testing::Values(Stage::Supervised, Stage::Pretraining, Stage::Dpo, Stage::Orpo,
                                           Stage::Distillation, Stage::Grpo),
                         [](const auto& own) { return std::string(name_of(own.param)); });

}  // namespace
}  // namespace ferrule
