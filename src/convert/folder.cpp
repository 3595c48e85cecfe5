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
  std::vector<OutputTensor> tensors;
  size_t quantized = 0;
  size_t requantized = 0;
  size_t too_narrow = 0;
  for (const SourceTensor& tensor : source.tensors()) {
    // mlx-lm cuts kv_b_proj up while loading, which it cannot do exactly to a quantized one.
    const bool asked = quantizes && tensor.is_matrix() && !tensor.is_spared() && !is_latent_expansion(tensor.module());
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

const ExpertLayout* unstacked_layout(const OutputTensor& output) {
  return output.unstacked ? &output.source->parameter->expert_layout : nullptr;
}

std::vector<TensorToWrite> planes_of(const OutputTensor& output, const FileForm& form) {
  const SourceTensor& tensor = *output.source;
  const auto& format = std::get<WeightFormat>(output.encoding);
  if (const ExpertLayout* layout = unstacked_layout(output)) {
    if (!layout->published_fused.empty()) {
      if (layout->part > 0) return {};
      return {{layout->published_fused,
               format.dtype,
               {tensor.matrices(), layout->parts * tensor.matrix_rows(), tensor.cols()}}};
    }
    std::vector<TensorToWrite> experts;
    for (int64_t expert = 0; expert < tensor.matrices(); ++expert)
      experts.push_back({layout->of_expert(expert), format.dtype, {tensor.matrix_rows(), tensor.cols()}});
    return experts;
  }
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
  const ExpertLayout* layout = unstacked_layout(output);
  if (layout == nullptr || layout->published_fused.empty()) {
    for (const TensorToWrite& plane : planes_of(output, form)) own.push_back(places.at(plane.name));
    return own;
  }
  const SourceTensor& tensor = *output.source;
  const auto [file, start] = places.at(layout->published_fused);
  const uint64_t each = tensor.matrix_rows() * row_bytes(std::get<WeightFormat>(output.encoding), tensor.cols());
  for (int64_t expert = 0; expert < tensor.matrices(); ++expert)
    own.push_back({file, start + (expert * layout->parts + layout->part) * each});
  return own;
}

// Experts that share a tensor share its type too.
void unstack_experts(std::vector<OutputTensor>& tensors) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    OutputTensor& tensor = tensors[index];
    tensor.unstacked = tensor.source->role == Parameter::Role::Experts;
    const ExpertLayout* layout = unstacked_layout(tensor);
    if (layout != nullptr && layout->part > 0 && !layout->published_fused.empty())
      tensor.encoding = tensors[index - 1].encoding;
  }
}

// mlx-lm knows a multimodal family's decoder only by the outer model_type.
Json nested_for_mlx(const Family& family, Json text) {
  Json outer = {{"model_type", family.multimodal_type}};
  for (const char* key : {"tie_word_embeddings", "eos_token_id", "dtype"}) {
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
  const bool nests = for_mlx && !family.multimodal_type.empty();
  const FileForm form{for_mlx, nests ? StoredNames::nested_for_mlx() : StoredNames()};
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
  if (!for_mlx) unstack_experts(plan.tensors);
  if (nests) config = nested_for_mlx(family, std::move(config));
  describe_quantization(plan.tensors, form.names, config);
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
