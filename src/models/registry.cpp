#include "models/registry.h"

#include <array>
#include <cctype>
#include <nlohmann/json.hpp>
#include <span>

#include "core/error.h"

namespace ferrule {

// The one place where architectures are registered. Each function is defined in its families' file.
std::span<const Family> llama_families(), qwen_families(), qwen3_5_families(), granite_families(), minimax_families(),
    deepseek_families(), glm4_families(), gemma_families(), gpt_oss_families(), lfm2_families(), nemotron_h_families(),
    chronos_families();

namespace {

constexpr std::array kRegistry = {llama_families,   qwen_families,     qwen3_5_families,    granite_families,
                                  minimax_families, deepseek_families, glm4_families,       gemma_families,
                                  gpt_oss_families, lfm2_families,     nemotron_h_families, chronos_families};

const Family* find_family(const Config& config) {
  const std::string type = config.text("model_type", "");
  for (const auto families : kRegistry) {
    for (const Family& family : families()) {
      if (family.model_type == type || (!type.empty() && family.multimodal_type == type)) return &family;
    }
  }
  return nullptr;
}

// Plans add up the bytes of weights, gradients and moments in 64 bits.
std::unique_ptr<Model> within_bounds(std::unique_ptr<Model> model, const Config& config) {
  constexpr double kMaxWeights = 1e15;
  double weights = 0;
  for (const Parameter& parameter : model->parameters()) {
    weights += static_cast<double>(parameter.rows()) * static_cast<double>(parameter.cols());
  }
  if (weights > kMaxWeights) {
    throw InputError("{}: its sizes make {:.3g} weights, but at most {:g} are supported", config.origin(), weights,
                     kMaxWeights);
  }
  return model;
}

// "nemotronh" for the model type nemotron_h, and for the class NemotronH.
std::string comparable(std::string_view name) {
  std::string letters;
  for (const char letter : name) {
    if (letter != '_') letters += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return letters;
}

// Makers publish a model with their own code, and its config still names that after transformers has taken the class
// over. A class of another name is another model.
bool is_class_of(const Family& family, std::string_view module_and_class) {
  const std::string name = comparable(module_and_class.substr(module_and_class.rfind('.') + 1));
  for (const std::string_view type : {family.model_type, family.multimodal_type}) {
    for (const char* task : {"forcausallm", "forconditionalgeneration", "model"}) {
      if (!type.empty() && name == comparable(type) + task) return true;
    }
  }
  return false;
}

void refuse_remote_code(const Config& config, const Family* family) {
  const Config classes = config.section("auto_map");
  const std::string name = classes.text("AutoModelForCausalLM", classes.text("AutoModel", ""));
  if (name.empty() || (family != nullptr && is_class_of(*family, name))) return;
  config.refuse("auto_map",
                "so the model is defined by remote code, which Ferrule never runs. If that code computes what "
                "transformers' own class does, remove the key; else use a release of the model without it");
}

}  // namespace

Config decoder_config(const Config& config) {
  const Family* family = find_family(config);
  if (family == nullptr || config.text("model_type") == family->model_type) return config;
  const Config nested = config.section("text_config");
  Json flat = nested.json();
  for (const auto& [key, value] : config.json().items()) {
    const bool is_other_part = key.ends_with("_config") && key != "quantization_config";
    if (!is_other_part && !nested.has(key)) flat[key] = value;
  }
  // Transformers writes this at one level, and its default at the other.
  if (config.flag("tie_word_embeddings", false)) flat["tie_word_embeddings"] = true;
  // Gemma's inner config lacks the token that ends a turn.
  if (config.has("eos_token_id")) flat["eos_token_id"] = config.json()["eos_token_id"];
  flat["model_type"] = family->model_type;
  flat["architectures"] = Json::array({family->text_class});
  return {flat, config.origin()};
}

Config with_family_defaults(const Config& config) {
  const Family* family = find_family(config);
  if (family == nullptr) return config;
  Json completed = decoder_config(config).json();
  for (const std::string_view text : {family->defaults, family->shared_defaults}) {
    const Json defaults = parse_json(text, "a family's defaults");
    for (const auto& [key, value] : defaults.items()) completed.emplace(key, Json(value));
  }
  if (family->complete != nullptr) family->complete({completed, config.origin()}, completed);
  return {completed, config.origin()};
}

const Family& family_of(const Config& config) {
  const Family* family = find_family(config);
  if (family == nullptr)
    config.refuse("model_type",
                  "but the supported architectures are " + family_names([](const Family&) { return true; }));
  return *family;
}

bool is_known_family(const Config& config) { return find_family(config) != nullptr; }

std::string family_names(bool (*wanted)(const Family& family)) {
  std::string names;
  for (const auto families : kRegistry) {
    for (const Family& family : families()) {
      if (!wanted(family)) continue;
      names.append(names.empty() ? "" : ", ")
          .append(family.multimodal_type.empty() ? family.model_type : family.multimodal_type);
    }
  }
  return names;
}

std::unique_ptr<Model> make_model(const Config& config, const StoredForm& stored) {
  refuse_remote_code(config, find_family(config));
  return within_bounds(family_of(config).make(with_family_defaults(config), stored), config);
}

void drop_unwritten_parts(Json& config) {
  config.erase("quantization");
  config.erase("quantization_config");
  for (const char* key : {"num_nextn_predict_layers", "mtp_num_hidden_layers"}) {
    if (config.contains(key)) config[key] = 0;
  }
}

}  // namespace ferrule
