#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace ferrule {

struct Sample {
  const Record* record = nullptr;
  std::vector<int32_t> ids;  // with the stop token, if it finished
  bool finished = false;
};

struct RewardOptions {
  // A reward for each sample, given the texts of their prompts and of their answers.
  using Function = std::function<std::vector<double>(std::span<const Sample>, std::span<const std::string> prompts,
                                                     std::span<const std::string> texts)>;

  std::vector<std::string> kinds;  // number, regex:PATTERN, json-schema:FILE or exec:PROGRAM
  std::vector<double> weights;     // one for each, or none
  double seconds = 60;             // that a program has for a step's samples
  std::string answer_column;       // for `number`, if it is none of the usual
  Function function;               // a library's caller's, which is added with a weight of 1
};

// The weighted sum of some rewards.
class Rewards {
 public:
  // Throws InputError for a reward that cannot work.
  Rewards(RewardOptions options, std::shared_ptr<const Tokenizer> tokenizer);
  Rewards(const Rewards&) = delete;
  Rewards& operator=(const Rewards&) = delete;
  ~Rewards() = default;

  // Throws InputError that names a record which some reward cannot judge.
  void check(const Dataset& data, const DataSource& source) const;
  // Throws StepError.
  std::vector<double> of(std::span<const Sample> samples) const;

 private:
  using Reward = std::function<std::vector<double>(std::span<const Sample>, std::span<const std::string> texts)>;

  Reward make(const std::string& kind) const;
  std::vector<double> ask_function(std::span<const Sample> samples, std::span<const std::string> texts) const;
  std::vector<double> ask_program(const std::string& program, std::span<const Sample> samples,
                                  std::span<const std::string> texts) const;

  RewardOptions options_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::vector<Reward> rewards_;
};

}  // namespace ferrule
