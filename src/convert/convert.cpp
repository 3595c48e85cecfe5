#include "convert/convert.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "checkpoint/adapter/adapter_export.h"
#include "checkpoint/model_files.h"
#include "convert/folder.h"
#include "convert/gguf.h"
#include "convert/text_files.h"
#include "core/log.h"
#include "core/quantize.h"
#include "placement/base_check.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

bool is_adapter_format(const std::string& format) { return format == "peft" || format == "mlx-adapter"; }
bool is_gguf_quantization(const std::string& name) { return name == "q8_0" || name == "q4_0"; }

// Fills in the format as far as the flags imply it, and refuses flags that contradict each other.
ConvertOptions settle(ConvertOptions options) {
  std::string& quantize = options.quantize;
  std::ranges::transform(quantize, quantize.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  const bool quantizes = !quantize.empty() && quantize != "none";
  if (options.format.empty() && (options.output.ends_with(".gguf") || is_gguf_quantization(quantize))) {
    options.format = "gguf";
  }
  if (options.format.empty() && quantizes) options.format = "mlx";
  if (is_adapter_format(options.format) && options.lora.empty()) {
    throw InputError("--format {} writes an adapter, so --lora is required", options.format);
  }
  if (!is_adapter_format(options.format) && options.model.empty()) {
    throw InputError("--model is required{}",
                     options.lora.empty() ? "" : ", unless --format peft or mlx-adapter converts the adapter alone");
  }
  if (!options.expert_clusters.empty()) {
    if (options.format.empty()) options.format = "hf";
    if (options.format != "hf")
      throw InputError("--expert-clusters needs --format hf, where each expert has its own tensors");
  }
  if (!quantizes) return options;

  if (options.format == "gguf") {
    if (is_gguf_quantization(quantize)) return options;
    throw InputError(
        "GGUF cannot be written as '{}'; use --quantize q8_0 or q4_0, or --dtype float16 or bfloat16. "
        "llama-quantize makes the other types from those",
        quantize);
  }
  if (options.format != "mlx") {
    throw InputError("--format {} is not quantized; leave out --quantize, or use --format {}", options.format,
                     is_gguf_quantization(quantize) ? "gguf" : "mlx");
  }
  if (is_gguf_quantization(quantize)) throw InputError("{} is a type of GGUF; use --format gguf", quantize);
  const WeightFormat format = parse_weight_format(quantize, DType::F32);
  if (!mlx_weight_format(name_of(format.mode), format.bits, format.group, DType::F32)) {
    throw InputError("MLX has no {}, which exists only while loading; use affine4, mxfp4 or nvfp4", quantize);
  }
  return options;
}

OutputTarget output_target(const ConvertOptions& options) {
  const fs::path path = options.output;
  std::error_code ignored;
  if (options.format != "gguf") return {path, "", options.overwrite};
  if (!path.has_filename() || fs::is_directory(path, ignored)) return {path, "model.gguf", options.overwrite};
  return {path.has_parent_path() ? path.parent_path() : ".", path.filename().string(), options.overwrite};
}

std::shared_ptr<const StoredAdapter> open_adapter(const ConvertOptions& options, std::vector<fs::path>& inputs) {
  std::error_code ignored;
  const fs::path path = fs::is_regular_file(options.lora, ignored)
                            ? fs::path(options.lora)
                            : resolve_model(options.lora, ModelFiles::All, options.on_download);
  auto adapter = std::make_shared<const StoredAdapter>(StoredAdapter::open(path));
  const fs::path& folder = adapter->folder();
  inputs.push_back(folder);
  if (!StoredAdapter::is_in(folder)) inputs.push_back(folder / ".." / "..");  // pMetal's run holds the config
  return adapter;
}

fs::path model_folder(const ConvertOptions& options, ModelFiles wanted) {
  fs::path folder = resolve_model(options.model, wanted, options.on_download);
  if (!fs::exists(folder / "config.json") && StoredAdapter::is_in(folder)) {
    throw InputError("{} is an adapter; give it as --lora, and its base model as --model", options.model);
  }
  return folder;
}

// mlx-lm and PEFT pass over an adapter's tensors without a word if their names are not those of the base's modules.
WrittenNames names_of_base(const ConvertOptions& options, const StoredAdapter& adapter, const fs::path& model_folder) {
  fs::path base = options.model.empty() ? fs::path(adapter.config().base_model) : model_folder;
  if (!fs::exists(base / "config.json")) {
    const auto cached = cached_models();
    if (const auto found = cached.find(adapter.config().base_model); found != cached.end()) base = found->second;
  }
  if (!base.empty() && fs::exists(base / "config.json")) {
    const Config config = Config::read(base / "config.json");
    if (is_known_family(config)) return WrittenNames::of_model(config);
  } else if (options.format != "peft" && adapter.names().is_plain()) {
    notice("The adapter's base is not at hand. If it is multimodal, mlx-lm needs other names; give it as --model");
  } else if (options.format == "peft" && adapter.names().is_nested()) {
    notice("The adapter's base is not at hand, so it keeps the names of a multimodal class; give the base as --model");
  }
  return WrittenNames::of_adapter(adapter.names());
}

ConvertResult convert_adapter(const ConvertOptions& options, const OutputTarget& target) {
  std::vector<fs::path> inputs;
  const auto opened = open_adapter(options, inputs);
  const StoredAdapter& adapter = *opened;
  TextOptions text{adapter.folder(), adapter.folder(), options.chat_template};
  Json config = Json::object();
  if (!options.model.empty()) {
    text.model = inputs.emplace_back(model_folder(options, ModelFiles::Description));
    // Weights are not downloaded for the sake of the check.
    const bool has_weights = !first_weights_file(text.model).empty() && !options.random_weights;
    const ModelSource base(Config::read(text.model / "config.json"),
                           has_weights ? std::optional(TensorFiles::open_model(text.model)) : std::nullopt, {},
                           options.seed, opened);
    if (!options.allow_other_base) check_base(base, adapter);
    config = base.config().json();
  }
  target.check(inputs);
  ConvertResult result{.path = target.path(), .format = options.format};
  const WrittenNames names = names_of_base(options, adapter, text.model);
  result.bytes =
      export_adapter(adapter, options.format == "peft" ? AdapterFormat::Peft : AdapterFormat::Mlx, options.dtype,
                     options.model, target, text_files(text, load_text_to_copy(text), TextOutput::Adapter, config),
                     options.format == "peft" ? names.peft : names.mlx);
  for (const StoredAdapter::Module& module : adapter.modules()) {
    result.parameters += static_cast<uint64_t>(module.a_rows() * module.inputs + module.b_rows() * module.rank);
    result.matrices[std::string(name_of(options.dtype.value_or(DType::F32)))] += 2;
  }
  for (const StoredTensor* saved : adapter.saved().tensors) result.parameters += static_cast<uint64_t>(saved->count());
  return result;
}

// Here --quantize names the output's format. Only "none" also means the base as it is stored.
Precision precision_of_base(const ConvertOptions& options, const fs::path& folder, const StoredAdapter* adapter) {
  if (adapter == nullptr || options.quantize == "none") return {};
  const bool is_quantized = is_quantized_checkpoint(decoder_config(Config::read(folder / "config.json")).json());
  Precision precision = Precision().as_trained(adapter->record(), is_quantized);
  if (precision.quantizes()) {
    notice(
        "Merging into the weights as {} rounds them, which the adapter was trained on; --quantize none merges into "
        "them as they are stored",
        precision.quantize);
  }
  return precision;
}

// Empty for the checkpoint's own.
std::optional<DType> type_that_holds_update(const ConvertSource& source) {
  if (source.dtype() == DType::F32) return std::nullopt;
  const MergeQuality trial = try_merge(source, source.tensors(), WeightFormat{.dtype = source.dtype()});
  if (trial.holds_update()) return std::nullopt;
  notice("Writing float32, since {} would lose {:.0f}% of the update, with rounding noise of {:.2g} times its size",
         name_of(source.dtype()), 100 * trial.lost, trial.noise);
  return DType::F32;
}

void refuse_lost_update(const MergeQuality& quality, const ConvertOptions& options, DType dtype) {
  if (quality.lost <= 0.5 || options.force) return;
  const bool quantizes = Precision{.quantize = options.quantize}.quantizes();
  throw InputError(
      "{} would lose {:.0f}% of the fine-tune's update, with rounding noise of {:.2g} times its size, so nothing was "
      "written. {} the adapter with --lora; --force writes it all the same",
      quantizes ? options.quantize : name_of(dtype), 100 * quality.lost, quality.noise,
      quantizes || dtype != DType::F32 ? "Leave out --dtype and --quantize, or go on using" : "Go on using");
}

std::string implied_format(const ConvertSource& source, const ConvertOptions& options) {
  const bool from_mlx = !has_mxfp4_experts(source.config().json()) &&
                        std::ranges::any_of(source.tensors(), &SourceTensor::is_quantized_by_mlx);
  return from_mlx && options.quantize != "none" ? "mlx" : "hf";
}

ConvertResult convert_model(ConvertOptions options, const OutputTarget& target) {
  std::vector<fs::path> inputs;
  const auto adapter = options.lora.empty() ? nullptr : open_adapter(options, inputs);
  const fs::path folder = model_folder(options, options.random_weights ? ModelFiles::Description : ModelFiles::All);
  inputs.push_back(folder);
  target.check(inputs);

  ConvertSource source(folder, options.random_weights ? std::nullopt : std::optional(TensorFiles::open_model(folder)),
                       options.seed, adapter, precision_of_base(options, folder, adapter.get()));
  if (adapter && !options.allow_other_base) check_base(source.model_source(), *adapter);
  if (options.format.empty()) options.format = implied_format(source, options);
  if (options.format == "hf") source.join_latent_halves();
  if (options.format == "mlx" && family_of(source.config()).mlx_folds_norm_offsets) source.fold_norm_offsets();
  if (source.model_source().has_vision_tower()) notice("Writing the language model alone, without the vision tower");
  if (adapter && !options.dtype && !Precision{.quantize = options.quantize}.quantizes())
    options.dtype = type_that_holds_update(source);
  const TextOptions text{folder, adapter ? adapter->folder() : fs::path(), options.chat_template};
  const ConversionPlan plan = options.format == "gguf" ? plan_gguf(source, options, text, target.only_file)
                                                       : plan_folder(source, options, text);

  ConvertResult result{.path = target.path(), .format = options.format};
  for (const PlannedFile& file : plan.files) result.bytes += file.size;
  for (const OutputTensor& tensor : plan.tensors) {
    result.parameters += static_cast<uint64_t>(tensor.source->count());
    if (tensor.source->is_matrix() && tensor.source->role != Parameter::Role::Bias)
      ++result.matrices[name_of(tensor.encoding)];
  }
  StagedOutput output(target, plan.files);
  const int threads = options.threads > 0 ? static_cast<int>(options.threads) : os::usable_cores();
  const MergeQuality quality = write_tensors(source, plan.tensors, output, threads, options.on_progress);
  refuse_lost_update(quality, options, options.dtype.value_or(source.dtype()));
  output.commit();
  if (adapter) result.merge = quality;
  return result;
}

}  // namespace

ConvertResult convert(const ConvertOptions& options) {
  const ConvertOptions settled = settle(options);
  const OutputTarget target = output_target(settled);
  // Before any download; a local input comes first, so that nobody is advised to overwrite it.
  target.check(std::vector<fs::path>{settled.model, settled.lora});
  return is_adapter_format(settled.format) ? convert_adapter(settled, target) : convert_model(settled, target);
}

}  // namespace ferrule
