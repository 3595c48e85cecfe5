#include "train/rewards.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>

#include "core/error.h"
#include "core/process.h"
#include "data/layouts.h"
#include "data/record_file.h"
#include "data/text_reader.h"
#include "text/constraints.h"
#include "text/regex.h"
#include "text/reply/markup.h"
#include "text/schema_check.h"
#include "train/answer_value.h"

namespace ferrule {
namespace {

constexpr size_t kMostReplyBytes = 4096;  // for each sample

std::optional<double> expected_number(const Record& record, const std::string& column) {
  const auto reference = data::read_reference(parse_json(record.json, "a record"), column);
  return reference ? reference_value(*reference) : std::nullopt;
}

bool is_valid_json(std::string_view text, const Json& schema) {
  Json value;
  try {
    value = parse_json(text::after_reasoning(text), "an answer");
  } catch (const InputError&) {
    return false;
  }
  return matches_schema(value, schema);
}

// 1 where `passes(sample, text)`, else 0.
template <class Check>
auto checking(const Check& passes) {
  return [passes](std::span<const Sample> samples, std::span<const std::string> texts) {
    std::vector<double> rewards;
    for (size_t i = 0; i < samples.size(); ++i) rewards.push_back(passes(samples[i], texts[i]) ? 1 : 0);
    return rewards;
  };
}

bool is_usable(double reward) { return std::abs(reward) <= 1e30; }

std::optional<double> reward_in(std::string_view line) {
  try {
    const Json reply = parse_json(line, "a reward");
    const Json value = reply.is_object() ? reply.value("reward", Json()) : reply;
    if (value.is_number() && is_usable(value.get<double>())) return value.get<double>();
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

Rewards::Rewards(RewardOptions options, std::shared_ptr<const Tokenizer> tokenizer)
    : options_(std::move(options)), tokenizer_(std::move(tokenizer)) {
  if (options_.weights.empty()) options_.weights.resize(options_.kinds.size(), 1);
  if (options_.weights.size() != options_.kinds.size())
    throw InputError("--reward-weights has {} values for {} rewards", options_.weights.size(), options_.kinds.size());
  for (const std::string& kind : options_.kinds) {
    try {
      rewards_.push_back(make(kind));
    } catch (const InputError& error) {
      throw InputError("--reward {}: {}", kind, error.what());
    }
  }
  if (!options_.function) return;
  rewards_.emplace_back(std::bind_front(&Rewards::ask_function, this));
  options_.weights.push_back(1);
}

Rewards::Reward Rewards::make(const std::string& kind) const {
  if (kind == "number") {
    return checking([this](const Sample& sample, const std::string& text) {
      const auto given = final_value(text::after_reasoning(text));
      const auto expected = expected_number(*sample.record, options_.answer_column);
      return given && expected && same_value(*given, *expected);
    });
  }
  const size_t colon = kind.find(':');
  const std::string name = kind.substr(0, colon);
  const std::string argument = colon == std::string::npos ? "" : kind.substr(colon + 1);
  if (name == "regex" && !argument.empty()) {
    return checking([pattern = text::Regex::of_user(argument)](const Sample&, const std::string& text) {
      return pattern.occurs_in(text);
    });
  }
  if (name == "json-schema" && !argument.empty()) {
    const Json schema = read_json_file(argument);
    constrain_to_schema(schema, {});  // for its refusal of keywords anywhere in the schema
    return checking([schema](const Sample&, const std::string& text) { return is_valid_json(text, schema); });
  }
  if (name == "exec" && !argument.empty()) return std::bind_front(&Rewards::ask_program, this, argument);
  throw InputError("it must be number, regex:PATTERN, json-schema:FILE or exec:PROGRAM");
}

void Rewards::check(const Dataset& data, const DataSource& source) const {
  if (std::ranges::count(options_.kinds, "number") == 0) return;
  for (const Record& record : data.records) {
    const std::string place = data::place_of(source, record.file, record.line);
    try {
      if (expected_number(record, options_.answer_column)) continue;
    } catch (const InputError& error) {
      throw InputError("{}: {}", place, error.what());
    }
    throw InputError("{}: --reward number finds no number in the record's {}", place,
                     options_.answer_column.empty()
                         ? "answer, solution or output; --response-column names another field"
                         : "'" + options_.answer_column + "'");
  }
}

std::vector<double> Rewards::ask_function(std::span<const Sample> samples, std::span<const std::string> texts) const {
  std::vector<std::string> prompts;
  for (const Sample& sample : samples) prompts.push_back(tokenizer_->decode(sample.record->sequences[0].ids));
  std::vector<double> rewards = options_.function(samples, prompts, texts);
  if (rewards.size() != samples.size())
    throw InputError("the reward function gave {} rewards for {} samples", rewards.size(), samples.size());
  for (const double reward : rewards) {
    if (!is_usable(reward)) throw InputError("the reward function gave {}, but a reward must be finite", reward);
  }
  return rewards;
}

// It is started for each step, and so may read all its input before it answers, and need not flush.
std::vector<double> Rewards::ask_program(const std::string& program, std::span<const Sample> samples,
                                         std::span<const std::string> texts) const {
  std::string input;
  for (size_t i = 0; i < samples.size(); ++i) {
    const std::vector<int32_t>& prompt = samples[i].record->sequences[0].ids;
    input += json_text({{"prompt", tokenizer_->decode(prompt)},
                        {"completion", texts[i]},
                        {"finished", samples[i].finished},
                        {"record", parse_json(samples[i].record->json, "a record")},
                        {"prompt_ids", prompt},
                        {"completion_ids", samples[i].ids}}) +
             '\n';
  }
  std::error_code ignored;
  const std::vector<std::string> command =
      std::filesystem::is_regular_file(program, ignored)
          ? std::vector<std::string>{"/bin/sh", "-c", R"(exec "$0")", std::filesystem::absolute(program).string()}
          : std::vector<std::string>{"/bin/sh", "-c", program};
  const auto [output, failure] = os::converse(command, input, options_.seconds, kMostReplyBytes * samples.size());
  if (!failure.empty()) {
    throw InputError("the reward program '{}' {}{}", program, failure,
                     failure.starts_with("did not end") ? " (--reward-timeout)" : "");
  }
  std::vector<double> rewards;
  for (const auto part : std::views::split(output, '\n')) {
    const std::string_view line(part.begin(), part.end());
    if (data::is_blank(line)) continue;
    const auto reward = reward_in(line);
    if (!reward) {
      throw InputError(
          R"(the reward program '{}' printed {}, but each line must be a finite number or {{"reward": number}})",
          program, json_text(line.substr(0, 80)));
    }
    rewards.push_back(*reward);
  }
  if (rewards.size() != samples.size())
    throw InputError("the reward program '{}' printed {} rewards for {} samples", program, rewards.size(),
                     samples.size());
  return rewards;
}

std::vector<double> Rewards::of(std::span<const Sample> samples) const {
  std::vector<std::string> texts;
  for (const Sample& sample : samples)
    texts.push_back(tokenizer_->decode(std::span(sample.ids).first(sample.ids.size() - (sample.finished ? 1 : 0))));
  std::vector<double> sums(samples.size());
  try {
    for (size_t index = 0; index < rewards_.size(); ++index) {
      const std::vector<double> own = rewards_[index](samples, texts);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += options_.weights[index] * own[i];
    }
  } catch (const Interrupted&) {
    throw;
  } catch (const Error& error) {
    throw StepError("{}", error.what());
  }
  return sums;
}

}  // namespace ferrule
