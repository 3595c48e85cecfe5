// The one place where an architecture is registered. Defaults are those of transformers' config classes.
#include <array>
#include <string_view>

#include "core/error.h"
#include "models/dense_decoder.h"

namespace ferrule {
namespace {

// Null means no window; only a missing key means the default.
int64_t sliding_window(const Config& config) {
  return config.is_null("sliding_window") ? 0 : config.size("sliding_window", 4096);
}

void read_qwen_windows(const Config& config, DenseTraits& traits) {
  if (!config.flag("use_sliding_window", false)) return;
  traits.window = sliding_window(config);
  const size_t layers = read_layer_count(config);
  const std::vector<std::string> types = config.texts("layer_types");
  if (types.empty()) {
    traits.windowed_layers.assign(std::min(layers, static_cast<size_t>(config.count("max_window_layers", 28))), false);
    traits.windowed_layers.resize(layers, true);
    return;
  }
  if (types.size() != layers) config.refuse("layer_types", "but must have num_hidden_layers entries");
  for (const std::string& type : types) {
    if (type != "sliding_attention" && type != "full_attention") {
      config.refuse("layer_types", "but only full_attention and sliding_attention are supported");
    }
    traits.windowed_layers.push_back(type == "sliding_attention");
  }
}

std::unique_ptr<Model> make_llama(const Config& config) {
  const bool bias = config.flag("attention_bias", false);
  return make_dense_decoder(config,
                            {.qkv_bias = bias, .output_bias = bias, .mlp_bias = config.flag("mlp_bias", false)});
}

std::unique_ptr<Model> make_mistral(const Config& config) {
  if (config.has("layer_types")) config.refuse("layer_types", "but mistral with layer types is not supported");
  return make_dense_decoder(config, {.window = sliding_window(config)});
}

std::unique_ptr<Model> make_qwen2(const Config& config) {
  DenseTraits traits{.qkv_bias = true};
  read_qwen_windows(config, traits);
  return make_dense_decoder(config, traits);
}

std::unique_ptr<Model> make_qwen3(const Config& config) {
  const bool bias = config.flag("attention_bias", false);
  DenseTraits traits{.head_dim = 128, .qkv_bias = bias, .output_bias = bias, .qk_norm = true};
  read_qwen_windows(config, traits);
  return make_dense_decoder(config, traits);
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

struct Family {
  std::string_view model_type;
  std::unique_ptr<Model> (*make)(const Config&);
};

constexpr std::array kFamilies = {Family{"llama", make_llama}, Family{"mistral", make_mistral},
                                  Family{"qwen2", make_qwen2}, Family{"qwen3", make_qwen3}};

}  // namespace

std::unique_ptr<Model> make_model(const Config& config) {
  const Config classes = config.section("auto_map");
  if (classes.has("AutoModelForCausalLM") || classes.has("AutoModel")) {
    config.refuse("auto_map",
                  "so the model is defined by remote code, which Ferrule never runs. If that code computes what "
                  "transformers' own class does, remove the key; else use a release of the model without it");
  }
  const std::string model_type = config.text("model_type");
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type) return within_bounds(family.make(config), config);
    known.append(known.empty() ? "" : ", ").append(family.model_type);
  }
  config.refuse("model_type", "but the supported architectures are " + known);
}

}  // namespace ferrule
