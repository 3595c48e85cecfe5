#include "convert/folder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/adapter/fused_adapters.h"
#include "checkpoint/expert_names.h"
#include "checkpoint/safetensors_plan.h"
#include "convert/clusters.h"
#include "convert/settings.h"
#include "convert/text_files.h"
#include "core/log.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

// Rounding to the base's own grid would take most weights back to where they were.
WeightFormat format_that_keeps_update(const ConvertSource& source, const SourceTensor& tensor, DType dtype) {
  const WeightFormat eight_bits = {Quantization::Affine, dtype, 8, tensor.cols() % 64 == 0 ? 64 : 32};
  if (!can_hold(eight_bits, tensor.cols())) return {.dtype = dtype};
  return try_merge(source, {&tensor, 1}, eight_bits).holds_update() ? eight_bits : WeightFormat{.dtype = dtype};
}

WeightFormat format_unless_quantizing(const ConvertSource& source, const SourceTensor& tensor,
                                      const ConvertOptions& options) {
  if (tensor.float32) return {};
  if (!tensor.format.quantized()) return {.dtype = options.dtype.value_or(tensor.format.dtype)};
  const DType dtype = options.dtype.value_or(source.dtype());
  if (options.format != "mlx" || options.quantize == "none" || !tensor.is_quantized_by_mlx() ||
      is_latent_expansion(tensor.module())) {
    return {.dtype = dtype};
  }
  if (tensor.is_adapted()) return format_that_keeps_update(source, tensor, dtype);
  WeightFormat format = tensor.format;
  if (format.has_biases()) format.dtype = options.dtype.value_or(format.dtype);
  return format;
}

std::vector<OutputTensor> choose_formats(const ConvertSource& source, const ConvertOptions& options) {
  const bool quantizes = !options.quantize.empty() && options.quantize != "none";
  const WeightFormat wanted =
      quantizes ? parse_weight_format(options.quantize, options.dtype.value_or(source.dtype())) : WeightFormat{};
  std::vector<OutputTensor> tensors;
  size_t quantized = 0;
  size_t requantized = 0;
  size_t too_narrow = 0;
  for (const SourceTensor& tensor : source.tensors()) {
    // mlx-lm cuts kv_b_proj up while loading, which it cannot do exactly to a quantized one.
    const bool asked = quantizes && tensor.is_matrix() && !tensor.scores && !is_latent_expansion(tensor.module());
    if (asked && can_hold(wanted, tensor.cols())) {
      tensors.push_back({&tensor, wanted});
      ++quantized;
      requantized += tensor.format.quantized() && name_of(tensor.format) != name_of(wanted) ? 1 : 0;
    } else {
      tensors.push_back({&tensor, format_unless_quantizing(source, tensor, options)});
      too_narrow += asked ? 1 : 0;
    }
  }
  if (quantizes && quantized == 0) {
    throw InputError("{} quantizes groups of {} weights, and no matrix of this model has rows of such groups",
                     options.quantize, wanted.group);
  }
  if (too_narrow > 0) {
    notice("{} matrices stay as they are, since groups of {} do not divide their rows", too_narrow, wanted.group);
  }
  if (requantized > 0) notice("{} matrices are quantized already, and quantizing them again adds error", requantized);
  return tensors;
}

std::vector<TensorToWrite> planes_of(const OutputTensor& output) {
  const SourceTensor& tensor = *output.source;
  const auto& format = std::get<WeightFormat>(output.encoding);
  if (output.unstacked) {
    const ExpertModule module = ExpertModule::parse(tensor.module()).value();
    std::vector<TensorToWrite> experts;
    for (int64_t expert = 0; expert < tensor.matrices(); ++expert)
      experts.push_back({module.of_expert(expert) + ".weight", format.dtype, {tensor.matrix_rows(), tensor.cols()}});
    return experts;
  }
  if (!format.quantized()) return {{tensor.name, format.dtype, tensor.shape}};
  std::vector<int64_t> words = tensor.shape;
  std::vector<int64_t> groups = tensor.shape;
  words.back() = tensor.cols() * format.bits / 32;
  groups.back() = tensor.cols() / format.group;
  std::vector<TensorToWrite> planes = {{tensor.name, DType::U32, words},
                                       {tensor.module() + ".scales", format.dtype, groups}};
  if (format.has_biases()) planes.push_back({tensor.module() + ".biases", format.dtype, groups});
  return planes;
}

// The commonest format, and the modules that have another. A module without scales is not quantized.
void describe_quantization(const std::vector<OutputTensor>& tensors, Json& config) {
  const auto settings_of = [](const OutputTensor& tensor) {
    const auto& format = std::get<WeightFormat>(tensor.encoding);
    return Json{{"group_size", format.group}, {"bits", format.bits}, {"mode", name_of(format.mode)}};
  };
  std::map<std::string, std::vector<const OutputTensor*>> by_format;
  for (const OutputTensor& tensor : tensors) {
    if (std::get<WeightFormat>(tensor.encoding).quantized()) by_format[name_of(tensor.encoding)].push_back(&tensor);
  }
  if (by_format.empty()) return;
  const auto commonest = std::ranges::max_element(by_format, {}, [](const auto& entry) { return entry.second.size(); });
  Json quantization = settings_of(*commonest->second.front());
  by_format.erase(commonest);
  for (const auto& [name, others] : by_format) {
    for (const OutputTensor* tensor : others) quantization[tensor->source->module()] = settings_of(*tensor);
  }
  config["quantization"] = quantization;
  config["quantization_config"] = quantization;
}

void refuse_what_mlx_ignores(const ExplicitSettings& settings) {
  if (settings.rope.type != "yarn") return;
  const Config& yarn = settings.rope.scaling;
  constexpr std::string_view kReason = "which mlx-lm would ignore or read otherwise; use --format hf";
  if (yarn.has("attention_factor")) yarn.refuse("attention_factor", kReason);
  if (!yarn.flag("truncate", true)) yarn.refuse("truncate", kReason);
  const double upper = yarn.number("mscale", 1);
  const double lower = yarn.number("mscale_all_dim", 0);
  const bool both_count = yarn.has("mscale") && upper != 0 && lower != 0;
  if (!both_count && (upper != 1 || lower != 0)) yarn.refuse(upper != 1 ? "mscale" : "mscale_all_dim", kReason);
}

Json scaling_for_mlx(const ExplicitSettings& settings) {
  Json scaling = {{"rope_type", settings.rope.type}, {"factor", settings.rope.factor}};
  if (settings.rope.type != "linear") scaling["original_max_position_embeddings"] = settings.rope.original_context;
  for (const auto& [key, value] : settings.rope.scaling.json().items()) {
    if (!value.is_null() && !scaling.contains(key) && key != "type" && key != "rope_theta") scaling[key] = value;
  }
  return scaling;
}

// For most families mlx-lm passes over rope_parameters without a word, and it ties the head by default.
void spell_out_for_mlx(const Config& source, Json& config) {
  const ExplicitSettings settings(source);
  refuse_unusual_qwen(source, settings, "mlx-lm");
  refuse_what_mlx_ignores(settings);
  if (settings.attention.window > 0) {
    notice("mlx-lm ignores this model's sliding window, so its results will differ after {} tokens",
           settings.attention.window);
  }
  if (settings.attention.heads > 0) {
    config["num_key_value_heads"] = settings.attention.kv_heads;
    config["head_dim"] = settings.attention.head_dim;
  }
  config["rms_norm_eps"] = settings.norm_eps;
  config["max_position_embeddings"] = source.size("max_position_embeddings", 2048);
  config["tie_word_embeddings"] = source.flag("tie_word_embeddings", false);
  config["rope_theta"] = settings.rope.theta;
  config.erase("rope_parameters");
  config.erase("rope_scaling");
  if (settings.rope.type != "default") config["rope_scaling"] = scaling_for_mlx(settings);
  spell_out_experts_for_mlx(source, settings, config);
}

}  // namespace

ConversionPlan plan_folder(const ConvertSource& source, const ConvertOptions& options, const TextOptions& text) {
  const bool for_mlx = options.format == "mlx";
  const Config settings = for_mlx ? with_family_defaults(source.config()) : source.config();
  Json config = settings.json();
  config.erase("quantization");
  config.erase("quantization_config");
  // Transformers 4 knows only the first name.
  for (const char* key : {"torch_dtype", "dtype"}) config[key] = name_of(options.dtype.value_or(source.dtype()));
  // The layers that predict further tokens are left out.
  if (config.contains("num_nextn_predict_layers")) config["num_nextn_predict_layers"] = 0;
  if (for_mlx) spell_out_for_mlx(settings, config);
  if (source.adapter() != nullptr) mark_as_fused(*source.adapter(), config);

  ConversionPlan plan{text_files(text, load_text_to_copy(text), TextOutput::Model, config),
                      choose_formats(source, options)};
  for (OutputTensor& tensor : plan.tensors)
    tensor.unstacked = !for_mlx && tensor.source->role == Parameter::Role::Experts;
  describe_quantization(plan.tensors, config);
  std::vector<TensorToWrite> planes;
  for (const OutputTensor& tensor : plan.tensors) std::ranges::move(planes_of(tensor), std::back_inserter(planes));
  if (!options.expert_clusters.empty()) order_by_cluster(planes, source, options.expert_clusters);
  const TensorPlaces places = plan_model_shards(planes, for_mlx ? "mlx" : "pt", options.shard_bytes, plan.files);
  for (OutputTensor& tensor : plan.tensors) {
    for (const TensorToWrite& plane : planes_of(tensor)) tensor.planes.push_back(places.at(plane.name));
  }
  plan.files.push_back(PlannedFile::whole("config.json", json_text(config, 2) + '\n'));
  return plan;
}

}  // namespace ferrule
