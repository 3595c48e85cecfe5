// The names and orders here are those of format 1. They must not follow later changes to flags or enums.
#include "train/checkpoint_v1.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

namespace ferrule {
namespace {

constexpr const char* kRouterWeights = "the router losses' weights";
constexpr std::array kRouterKeys = {"lambda_balance",         "lambda_temporal",         "lambda_router_locality",
                                    "lambda_lookahead",       "lambda_lookahead_topk",   "lambda_lookahead_union",
                                    "lambda_router_anchor",   "lambda_cluster_locality", "ponder_loss_coef",
                                    "recurrent_distill_coef", "recurrent_stability_coef"};

std::string key_of(const std::string& phrase) {
  static const std::map<std::string, std::string> keys = {
      {"the command", "stage"},
      {"the use of a custom loss", "custom_loss"},
      {"--quantize or --quantization", "quantization"},
      {"--model or --lora", "model"},
      {"the data of --dataset", "dataset"},
      {"--batch-size times --gradient-accumulation-steps", "records_per_step"},
      {"the number of steps (--epochs or --max-steps)", "total_steps"},
      {"the built-in checks of --reward", "reward"}};
  if (const auto known = keys.find(phrase); known != keys.end()) return known->second;
  std::string key = phrase.substr(phrase.starts_with("--") ? 2 : 0);
  std::ranges::replace(key, '-', '_');
  return key;
}

std::string choice_of(const Config& settings, const char* phrase, const std::array<const char*, 3>& names) {
  const auto ordinal = static_cast<size_t>(settings.count(phrase));
  if (ordinal >= names.size()) settings.refuse(phrase, "which names no choice");
  return names.at(ordinal);
}

}  // namespace

Config migrated_from_v1(const Config& settings) {
  Json migrated = Json::object();
  for (const auto& [phrase, value] : settings.json().items()) {
    if (phrase != kRouterWeights) migrated[key_of(phrase)] = value;
  }
  const Json weights = settings.json().value(kRouterWeights, Json());
  if (!weights.is_array() || weights.size() != kRouterKeys.size()) settings.refuse(kRouterWeights, "but must list 11");
  for (size_t i = 0; i < kRouterKeys.size(); ++i) migrated[kRouterKeys.at(i)] = weights[i];

  migrated["custom_loss"] = settings.flag("the use of a custom loss", false);
  if (settings.text("--fine-tune-type") == "full") {
    for (const char* key : {"lora_r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules"})
      migrated.erase(key);
  }
  const std::string stage = settings.text("the command");
  if (stage == "pretrain") migrated.erase("fine_tune_type");
  if (stage == "orpo") migrated["nll"] = settings.flag("--nll", true) ? "sequence" : "answer";
  if (stage == "distill")
    migrated["loss_type"] =
        choice_of(settings, "--loss-type", {"kl_divergence", "soft_cross_entropy", "jensen_shannon"});
  if (stage == "grpo") {
    migrated["loss_type"] = choice_of(settings, "--loss-type", {"dapo", "grpo", "dr_grpo"});
    migrated["scale_rewards"] = choice_of(settings, "--scale-rewards", {"group", "batch", "none"});
  }
  return {migrated, settings.origin()};
}

std::vector<std::string> unrecorded_in_v1() { return {"max_context", "response_column", "reward_data"}; }

}  // namespace ferrule
