#include "checkpoint/adapter/adapter_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/expert_names.h"
#include "core/error.h"
#include "core/json.h"

namespace ferrule {
namespace {

constexpr int64_t kMaxRank = int64_t{1} << 20;
// Every pattern is tried on every module, so their number and the backtracking of each are bounded.
constexpr size_t kMaxPatterns = 4096;
constexpr int kMaxMatchSteps = 20'000;

constexpr std::string_view kDecoder = "model.";
constexpr const char* kOutsideDecoder = R"(model\.(?!language_model\.).*)";

// Written back as they were. They say which modules have tensors, which the tensors show too, or where those came from.
constexpr std::array<std::string_view, 5> kKept = {"exclude_modules", "layers_to_transform", "layers_pattern",
                                                   "revision", "auto_mapping"};

// Without effect on a saved adapter for linear layers, or in force only under a setting that is refused.
constexpr std::array<std::string_view, 7> kWithoutEffect = {"inference_mode", "peft_version",      "fan_in_fan_out",
                                                            "megatron_core",  "qalora_group_size", "runtime_config",
                                                            "eva_config"};

// The other initializations (PiSSA, OLoRA, CorDA, LoftQ and more) also alter the base model or how it trains.
constexpr std::array<std::string_view, 4> kPlainInitializations = {"gaussian", "eva", "orthogonal", "nora"};

template <class Names>
bool is_among(const Names& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

bool is_off(const Json& value) { return value.empty() || value == false; }

// As PEFT's get_pattern_key: the expression matches the whole name, or all that follows one of its dots.
bool matches_ending(const std::string& pattern, std::string_view module) {
  const std::string expression = format_text("(*LIMIT_MATCH={})(.*\\.)?({})$", kMaxMatchSteps, pattern);
  int status = 0;
  PCRE2_SIZE position = 0;
  const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(), PCRE2_ANCHORED, &status,
                    &position, nullptr),
      pcre2_code_free);
  if (code) {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                    pcre2_match_data_free);
    status =
        pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(module.data()), module.size(), 0, 0, match.get(), nullptr);
    if (status >= PCRE2_ERROR_NOMATCH) return status != PCRE2_ERROR_NOMATCH;
  }
  std::array<PCRE2_UCHAR, 200> reason{};
  pcre2_get_error_message(status, reason.data(), reason.size());
  throw InputError("the module pattern '{}' cannot be used: {}", pattern, reinterpret_cast<const char*>(reason.data()));
}

template <class Value>
Value value_for(const std::vector<std::pair<std::string, Value>>& patterns, std::string_view module, Value otherwise) {
  for (const auto& [pattern, value] : patterns) {
    if (matches_ending(pattern, module)) return value;
  }
  return otherwise;
}

std::string excerpt(const Json& value) { return json_text(value).substr(0, 120); }

void require(bool holds, const std::string& key, const Json& value, std::string_view expectation) {
  if (!holds) throw InputError("'{}' must be {}, not {}", key, expectation, excerpt(value));
}

double parse_number(const std::string& key, const Json& value) {
  require(value.is_number(), key, value, "a number");
  return value.get<double>();
}

int64_t parse_rank(const std::string& key, const Json& value) {
  const double rank = parse_number(key, value);
  require(rank >= 1 && rank <= kMaxRank && rank == std::floor(rank), key, value,
          format_text("a whole number from 1 to {}", kMaxRank));
  return static_cast<int64_t>(rank);
}

template <class Value>
auto parse_patterns(const std::string& key, const Json& patterns, Value (*parse)(const std::string&, const Json&)) {
  require(patterns.is_object() && patterns.size() <= kMaxPatterns, key, patterns,
          format_text("an object of at most {} patterns", kMaxPatterns));
  std::vector<std::pair<std::string, Value>> parsed;
  for (const auto& [pattern, value] : patterns.items()) {
    matches_ending(pattern, "model");  // a broken expression is reported now, with the file's name
    parsed.emplace_back(pattern, parse(key + "." + pattern, value));
  }
  return parsed;
}

// Whether the setting leaves plain LoRA as it is. One that is unknown does so only while it is off.
bool is_plain_lora(const std::string& key, const Json& value) {
  if (key == "peft_type") return value == "LORA";
  if (key == "task_type") return value == "CAUSAL_LM";
  if (key == "bias") return value == "none";
  if (key == "init_lora_weights") {
    return value.is_boolean() || (value.is_string() && is_among(kPlainInitializations, value.get<std::string>()));
  }
  return is_off(value) || is_among(kWithoutEffect, key);
}

bool lists_strings(const Json& value) {
  return value.is_array() && std::all_of(value.begin(), value.end(), [](const Json& name) { return name.is_string(); });
}

bool names_router_or_experts(const Json& name) {
  return std::ranges::any_of(std::array{"gate.weight", "router.weight", "gate_up_proj", "up_proj", "down_proj"},
                             [&](const char* ending) { return is_target(name.get<std::string>(), ending); });
}

std::vector<int32_t> parse_token_ids(const std::string& key, const Json& value) {
  const auto is_id = [](const Json& id) { return id.is_number_integer() && id >= 0 && id <= INT32_MAX; };
  require(value.is_array() && std::all_of(value.begin(), value.end(), is_id), key, value, "a list of token ids");
  auto ids = value.get<std::vector<int32_t>>();
  require(std::set(ids.begin(), ids.end()).size() == ids.size(), key, value, "free of repeated ids");
  return ids;
}

// A list is for the embedding, and an object has a list for each module.
void parse_token_indices(const std::string& key, const Json& value, AdapterConfig& config) {
  const Json by_module = value.is_object() ? value : Json{{kEmbeddingModule, value}};
  for (const auto& [module, ids] : by_module.items()) {
    const bool is_head = module == kHeadModule;
    require(is_head || is_target(module, "embed_tokens") || is_target(module, "embeddings"), key, value,
            "for embed_tokens or lm_head");
    (is_head ? config.head_tokens : config.embedding_tokens) = parse_token_ids(key, ids);
  }
}

// What PEFT matches its lists and patterns against.
std::string peft_key(const AdapterConfig& config, std::string_view module) {
  return std::string(module) + (is_router(module) && !config.target_parameters.empty() ? ".weight" : "");
}

void apply_setting(const std::string& key, const Json& value, AdapterConfig& config) {
  if (key == "r") {
    config.rank = parse_rank(key, value);
  } else if (key == "lora_alpha") {
    config.alpha = parse_number(key, value);
  } else if (key == "lora_dropout") {
    config.dropout = parse_number(key, value);
    require(config.dropout >= 0 && config.dropout < 1, key, value, "at least 0 and below 1");
  } else if (key == "use_rslora" || key == "ensure_weight_tying") {
    require(value.is_boolean(), key, value, "true or false");
    (key == "use_rslora" ? config.rslora : config.ties_tables) = value.get<bool>();
  } else if (key == "modules_to_save") {
    require(lists_strings(value), key, value, "a list of strings");
    config.modules_to_save = value.get<std::vector<std::string>>();
  } else if (key == "trainable_token_indices") {
    parse_token_indices(key, value, config);
  } else if (key == "base_model_name_or_path") {
    require(value.is_string(), key, value, "a string");
    config.base_model = value.get<std::string>();
  } else if (key == "rank_pattern") {
    config.rank_pattern = parse_patterns(key, value, parse_rank);
  } else if (key == "alpha_pattern") {
    config.alpha_pattern = parse_patterns(key, value, parse_number);
  } else if (key == "target_modules" && !value.is_string()) {
    require(lists_strings(value), key, value, "a string or a list of strings");
    config.target_modules = value.get<std::vector<std::string>>();
  } else if (key == "target_parameters" && lists_strings(value) &&
             std::all_of(value.begin(), value.end(), names_router_or_experts)) {
    config.target_parameters = value.get<std::vector<std::string>>();
  } else if (key == "target_modules" || is_among(kKept, key)) {
    if (!is_off(value)) config.kept.emplace_back(key, json_text(value));
  } else if (!is_plain_lora(key, value)) {
    throw InputError(
        "{} = {} is not supported, only plain LoRA is; merge the adapter into its model with PEFT, or "
        "remove the setting if it changes nothing",
        key, excerpt(value));
  }
}

// PEFT types alpha as an integer, and some loaders insist on that.
Json plain_number(double value) {
  return value == std::floor(value) && std::abs(value) < 1e15 ? Json(static_cast<int64_t>(value)) : Json(value);
}

// A target is a whole name, or only its ending.
std::string stored_target(const StoredNames& names, const std::string& target) {
  if (target.starts_with(kDecoder)) return names.stored(target);
  return names.in_transformers().stored(std::string(kDecoder) + target).substr(kDecoder.size());
}

Json stored_targets(const StoredNames& names, const std::vector<std::string>& targets) {
  Json stored = Json::array();
  for (const std::string& target : targets) stored.push_back(stored_target(names, target));
  return stored;
}

// Only what exact_pattern() made is known to be a name.
std::string stored_pattern(const StoredNames& names, const std::string& pattern) {
  std::string name = pattern;
  std::erase_if(name, [](char letter) { return letter == '^' || letter == '\\'; });
  return exact_pattern(name) == pattern ? exact_pattern(names.stored(name)) : pattern;
}

}  // namespace

std::string exact_pattern(std::string_view name) {
  std::string pattern = "^";
  for (const char letter : name) {
    if (std::string_view(R"(\^$.|?*+()[]{})").find(letter) != std::string_view::npos) pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

void AdapterConfig::rename_saved_modules(const StoredNames& names) {
  for (std::string& module : modules_to_save) {
    const std::string as_ending = names.in_transformers().declared(std::string(kDecoder) + module).value();
    module = names.declared(module).value_or(as_ending.substr(kDecoder.size()));
  }
}

bool AdapterConfig::targets(std::string_view module) const {
  const std::string key = peft_key(*this, module);
  return std::ranges::any_of(key != module || is_fused_experts(module) ? target_parameters : target_modules,
                             [&](const std::string& target) { return is_target(key, target); });
}

int64_t AdapterConfig::rank_for(std::string_view module) const {
  return value_for(rank_pattern, peft_key(*this, module), rank);
}

double AdapterConfig::scale_for(std::string_view module, int64_t stored_rank) const {
  if (const int64_t expected = rank_for(module); stored_rank != expected) {
    throw InputError("the adapter is inconsistent: the tensors of {} have rank {}, but adapter_config.json says {}",
                     module, stored_rank, expected);
  }
  const auto divisor = static_cast<double>(stored_rank);
  return value_for(alpha_pattern, peft_key(*this, module), alpha) / (rslora ? std::sqrt(divisor) : divisor);
}

AdapterConfig AdapterConfig::read(const std::filesystem::path& path) {
  const Json settings = read_json_file(path);
  AdapterConfig config;
  try {
    if (!settings.contains("peft_type") || settings["peft_type"].is_null()) {
      throw InputError("it has no 'peft_type', so it is not a PEFT adapter");
    }
    apply_setting("peft_type", settings["peft_type"], config);  // first, since other types have other settings
    for (const auto& [key, value] : settings.items()) {
      // Null means "not set", but a guessed rank or alpha would give a wrong scale.
      if (!value.is_null() || key == "r" || key == "lora_alpha") apply_setting(key, value, config);
    }
  } catch (const InputError& error) {
    throw InputError("{}: {}", path.string(), error.what());
  }
  return config;
}

void AdapterConfig::write(const std::filesystem::path& path, const StoredNames& names) const {
  Json settings = {{"peft_type", "LORA"},
                   {"task_type", "CAUSAL_LM"},
                   {"base_model_name_or_path", base_model.empty() ? Json() : Json(base_model)},
                   {"r", rank},
                   {"lora_alpha", plain_number(alpha)},
                   {"lora_dropout", dropout},
                   {"use_rslora", rslora},
                   {"target_modules", target_modules.empty() ? Json() : stored_targets(names, target_modules)},
                   {"rank_pattern", Json::object()},
                   {"alpha_pattern", Json::object()},
                   {"bias", "none"},
                   {"inference_mode", true}};
  if (!target_parameters.empty()) settings["target_parameters"] = stored_targets(names, target_parameters);
  if (!modules_to_save.empty()) settings["modules_to_save"] = stored_targets(names, modules_to_save);
  if (ties_tables) settings["ensure_weight_tying"] = true;
  if (!head_tokens.empty()) {
    if (!embedding_tokens.empty())
      settings["trainable_token_indices"][stored_target(names, "embed_tokens")] = embedding_tokens;
    settings["trainable_token_indices"][kHeadModule] = head_tokens;
  } else if (!embedding_tokens.empty()) {
    settings["trainable_token_indices"] = embedding_tokens;
  }
  for (const auto& [pattern, value] : rank_pattern) settings["rank_pattern"][stored_pattern(names, pattern)] = value;
  for (const auto& [pattern, value] : alpha_pattern)
    settings["alpha_pattern"][stored_pattern(names, pattern)] = plain_number(value);
  for (const auto& [key, text] : kept) {
    if (settings[key].is_null()) settings[key] = parse_json(text, key);
  }
  // The encoders of images and sound have modules with the decoder's endings, such as q_proj.
  if (names.is_nested() && settings["exclude_modules"].is_null()) settings["exclude_modules"] = kOutsideDecoder;
  // Null would make PEFT add its default modules.
  if (settings["target_modules"].is_null() && !target_parameters.empty()) settings["target_modules"] = Json::array();
  write_json_file(path, settings);
}

}  // namespace ferrule
