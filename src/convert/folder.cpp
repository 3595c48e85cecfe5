#include "convert/folder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/adapter/fused_adapters.h"
#include "checkpoint/expert_names.h"
#include "checkpoint/safetensors_plan.h"
#include "convert/clusters.h"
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
  // MLX's attention takes its sinks only in the type of the queries.
  if (tensor.name.ends_with(".sinks")) return {.dtype = options.dtype.value_or(source.dtype())};
  if (tensor.is_float32()) return {};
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
  // Another format of as many bits would only add error to experts that were published in MXFP4.
  const bool keeps_mxfp4 = has_mxfp4_experts(source.config().json()) && wanted.bits >= 4;
  const auto stays_mxfp4 = [&](const SourceTensor& tensor) {
    return keeps_mxfp4 && tensor.format.mode == Quantization::MxFp4 && !tensor.is_adapted();
  };
  std::vector<OutputTensor> tensors;
  size_t quantized = 0;
  size_t requantized = 0;
  size_t too_narrow = 0;
  for (const SourceTensor& tensor : source.tensors()) {
    // mlx-lm cuts kv_b_proj up while loading, which it cannot do exactly to a quantized one.
    const bool asked = quantizes && tensor.is_matrix() && !stays_mxfp4(tensor) && !tensor.is_spared() &&
                       !is_latent_expansion(tensor.module());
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

// The names and shapes that one kind of checkpoint gives a model's tensors.
struct FileForm {
  bool for_mlx = false;
  StoredNames names;
};

std::vector<TensorToWrite> planes_of_experts(const ExpertLayout& layout, const WeightFormat& format,
                                             const StoredNames& names) {
  std::vector<TensorToWrite> planes;
  if (layout.published_fused.empty()) {
    for (int64_t expert = 0; expert < layout.experts; ++expert)
      planes.push_back({names.stored(layout.of_expert(expert)), format.dtype, {layout.outputs, layout.inputs}});
    return planes;
  }
  if (layout.part > 0) return {};
  if (!format.quantized()) return {{names.stored(layout.published_fused), format.dtype, layout.fused_shape()}};
  const int64_t rows = layout.parts * layout.outputs;
  const int64_t blocks = layout.inputs / format.group;
  return {{names.stored(layout.mxfp4_blocks()), DType::U8, {layout.experts, rows, blocks, format.group / 2}},
          {names.stored(layout.mxfp4_scales()), DType::U8, {layout.experts, rows, blocks}}};
}

std::vector<TensorToWrite> planes_of(const OutputTensor& output, const FileForm& form) {
  const SourceTensor& tensor = *output.source;
  const auto& format = std::get<WeightFormat>(output.encoding);
  if (output.unstacked != nullptr) return planes_of_experts(*output.unstacked, format, form.names);
  const std::string name = form.names.stored(tensor.name);
  if (tensor.role == Parameter::Role::Convolution) {
    const Parameter& filter = *tensor.parameter;
    return {{name, format.dtype, form.for_mlx ? filter.mlx_shape_of(*tensor.slice) : filter.shape_of(*tensor.slice)}};
  }
  if (!format.quantized()) return {{name, format.dtype, tensor.shape}};
  const std::string module = form.names.stored(tensor.module());
  std::vector<int64_t> words = tensor.shape;
  std::vector<int64_t> groups = tensor.shape;
  words.back() = tensor.cols() * format.bits / 32;
  groups.back() = tensor.cols() / format.group;
  std::vector<TensorToWrite> planes = {{name, DType::U32, words}, {module + ".scales", format.dtype, groups}};
  if (format.has_biases()) planes.push_back({module + ".biases", format.dtype, groups});
  return planes;
}

std::vector<FilePlace> places_of(const OutputTensor& output, const FileForm& form, const TensorPlaces& places) {
  std::vector<FilePlace> own;
  const ExpertLayout* layout = output.unstacked;
  if (layout == nullptr || layout->published_fused.empty() || layout->is_reordered()) {
    for (const TensorToWrite& plane : planes_of(output, form)) own.push_back(places.at(plane.name));
    return own;
  }
  const auto [file, start] = places.at(form.names.stored(layout->published_fused));
  const uint64_t each = row_bytes(std::get<WeightFormat>(output.encoding), layout->inputs);
  for (int64_t expert = 0; expert < layout->experts; ++expert)
    own.push_back({file, start + layout->fused_row(expert * layout->outputs) * each});
  return own;
}

// Transformers reads MXFP4 for all of a model's experts or for none.
bool keeps_mxfp4_experts(const ConvertSource& source, const ConvertOptions& options) {
  const auto can_keep = [](const SourceTensor& tensor) {
    return tensor.role != Parameter::Role::Experts ||
           (tensor.expert_layout()->may_be_mxfp4 && tensor.format.mode == Quantization::MxFp4 && !tensor.is_adapted());
  };
  return options.quantize != "none" && source.routing().experts > 0 && std::ranges::all_of(source.tensors(), can_keep);
}

// The source's own also lists the modules that stay as they are, which some readers want.
Json mxfp4_settings(const Json& source) {
  return has_mxfp4_experts(source) && source.contains("quantization_config") ? source["quantization_config"]
                                                                             : Json{{"quant_method", "mxfp4"}};
}

void unstack_experts(std::vector<OutputTensor>& tensors, bool keeps_mxfp4) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    OutputTensor& tensor = tensors[index];
    const ExpertLayout* layout = tensor.unstacked = tensor.source->expert_layout();
    if (layout == nullptr || layout->published_fused.empty()) continue;
    if (keeps_mxfp4 && !layout->is_bias) tensor.encoding = tensor.source->format;
    // Experts that share a tensor share its type too.
    if (layout->part > 0) tensor.encoding = tensors[index - 1].encoding;
  }
}

// mlx-lm knows a multimodal family's decoder only by the outer model_type.
Json nested_for_mlx(const Family& family, Json text) {
  Json outer = {{"model_type", family.multimodal_type}};
  for (const char* key : {"tie_word_embeddings", "eos_token_id", "vocab_size", "dtype"}) {
    if (text.contains(key)) outer[key] = text[key];
  }
  text.erase("architectures");
  outer["text_config"] = std::move(text);
  return outer;
}

// The commonest format, and the modules that have another. A module without scales is not quantized.
void describe_quantization(const std::vector<OutputTensor>& tensors, const StoredNames& names, Json& config) {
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
    for (const OutputTensor* tensor : others)
      quantization[names.stored(tensor->source->module())] = settings_of(*tensor);
  }
  config["quantization"] = quantization;
  config["quantization_config"] = quantization;
}

}  // namespace

ConversionPlan plan_folder(const ConvertSource& source, const ConvertOptions& options, const TextOptions& text) {
  const bool for_mlx = options.format == "mlx";
  const Family& family = family_of(source.config());
  const WrittenNames& names = source.model_source().written_names();
  const FileForm form{for_mlx, for_mlx ? names.mlx : names.transformers};
  const Config settings = for_mlx ? with_family_defaults(source.config()) : source.config();
  Json config = settings.json();
  drop_unwritten_parts(config);
  // Transformers 4 knows only the first name.
  for (const char* key : {"torch_dtype", "dtype"}) config[key] = name_of(options.dtype.value_or(source.dtype()));
  if (for_mlx && family.spell_out_for_mlx == nullptr)
    throw InputError("this architecture cannot be written in this format; use --format hf");
  if (for_mlx) family.spell_out_for_mlx(settings, config);
  if (source.adapter() != nullptr) mark_as_fused(*source.adapter(), config);

  ConversionPlan plan{text_files(text, load_text_to_copy(text), TextOutput::Model, config),
                      choose_formats(source, options)};
  if (!for_mlx) {
    const bool keeps_mxfp4 = keeps_mxfp4_experts(source, options);
    unstack_experts(plan.tensors, keeps_mxfp4);
    if (keeps_mxfp4) config["quantization_config"] = mxfp4_settings(settings.json());
  }
  if (form.names.is_nested()) config = nested_for_mlx(family, std::move(config));
  if (for_mlx) describe_quantization(plan.tensors, form.names, config);
  std::vector<TensorToWrite> planes;
  for (const OutputTensor& tensor : plan.tensors)
    std::ranges::move(planes_of(tensor, form), std::back_inserter(planes));
  if (!options.expert_clusters.empty()) order_by_cluster(planes, source, options.expert_clusters);
  const TensorPlaces places = plan_model_shards(planes, for_mlx ? "mlx" : "pt", options.shard_bytes, plan.files);
  for (OutputTensor& tensor : plan.tensors) tensor.planes = places_of(tensor, form, places);
  plan.files.push_back(PlannedFile::whole("config.json", json_text(config, 2) + '\n'));
  return plan;
}

}  // namespace ferrule
