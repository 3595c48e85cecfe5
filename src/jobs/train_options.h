#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/data_location.h"
#include "plan/pass_planner.h"
#include "train/loop.h"
#include "train/rewards.h"

namespace ferrule {

// What is not given is the default for a new adapter, and stays as it is for a continued one.
struct LoraOptions {
  static constexpr int64_t kDefaultRank = 16;
  static constexpr double kDefaultAlpha = 32;

  std::optional<int64_t> rank;
  std::optional<double> alpha;
  std::optional<double> dropout;
  std::optional<bool> rslora;
  std::vector<std::string> target_modules;
};

struct CorpusOptions {
  std::string tokenizer;  // of a new model
  std::string shards;     // where tokenized text is kept; if empty, in the output
  bool masks_documents = true;
  int64_t evaluation_tokens = 1 << 20;
};

// TrainingTable fills these in from flags, and derives what follows from them.
struct TrainOptions {
  std::string config_file;  // YAML
  ModelOptions model;
  DataLocation dataset;
  std::string eval_dataset;
  std::string eval_split;
  bool evaluates_own_split = true;  // if the data set has one for validation, and no other is named
  // JSON objects, in place of those two.
  std::vector<std::string> records;
  std::vector<std::string> eval_records;
  DataOptions data;
  bool full = false;  // train all weights, not an adapter
  LoraOptions lora;
  std::string quantization = "none";  // QLoRA's, which becomes the model's precision
  std::string quantization_block = "64";
  int64_t batch_size = 1;  // these two become the records of a step
  int64_t accumulation = 1;
  TrainSettings settings;
  Recompute recompute = Recompute::IfNeeded;
  Cadence cadence;
  Recovery recovery;
  Keeping keeping;
  CorpusOptions corpus;
  std::string teacher;
  std::string teacher_quantize;
  RewardOptions rewards;
  std::string output = "output";
  std::string metrics_copy;  // a further place for metrics.jsonl
  bool resume = false;
  bool overwrite = false;
  Group* replicas = nullptr;  // ranks that each hold the whole model, and share each step
};

}  // namespace ferrule
