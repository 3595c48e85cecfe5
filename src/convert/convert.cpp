#include "convert/convert.h"

#include <algorithm>
#include <cctype>

#include "convert/folder.h"
#include "convert/gguf.h"
#include "core/error.h"
#include "core/quantize.h"
#include "weights/adapter_export.h"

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

StoredAdapter open_adapter(const ConvertOptions& options, std::vector<fs::path>& inputs) {
  std::error_code ignored;
  const fs::path path = fs::is_regular_file(options.lora, ignored)
                            ? fs::path(options.lora)
                            : resolve_model(options.lora, ModelFiles::All, options.on_download);
  StoredAdapter adapter = StoredAdapter::open(path);
  const fs::path folder = fs::is_directory(path) ? path : fs::absolute(path).parent_path();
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

ConvertResult convert_adapter(const ConvertOptions& options, const OutputTarget& target) {
  std::vector<fs::path> inputs;
  const StoredAdapter adapter = open_adapter(options, inputs);
  if (!options.model.empty()) {
    inputs.push_back(model_folder(options, ModelFiles::Description));
    ConvertSource(inputs.back(), std::nullopt, options.seed).merge(adapter);  // only to check that it fits
  }
  target.check(inputs);
  ConvertResult result{.path = target.path(), .format = options.format};
  result.bytes = export_adapter(adapter, options.format == "peft" ? AdapterFormat::Peft : AdapterFormat::Mlx,
                                options.dtype, options.model, target);
  for (const StoredAdapter::Module& module : adapter.modules()) {
    result.parameters += static_cast<uint64_t>(module.a_rows() * module.inputs + module.b_rows() * module.rank);
    result.matrices[std::string(name_of(options.dtype.value_or(DType::F32)))] += 2;
  }
  return result;
}

std::string implied_format(const ConvertSource& source, const ConvertOptions& options) {
  const bool from_mlx = std::ranges::any_of(source.tensors(), &SourceTensor::is_quantized_by_mlx);
  return from_mlx && options.quantize != "none" ? "mlx" : "hf";
}

ConvertResult convert_model(ConvertOptions options, const OutputTarget& target) {
  std::vector<fs::path> inputs;
  std::optional<StoredAdapter> adapter;
  if (!options.lora.empty()) adapter.emplace(open_adapter(options, inputs));
  const fs::path folder = model_folder(options, options.random_weights ? ModelFiles::Description : ModelFiles::All);
  inputs.push_back(folder);
  target.check(inputs);

  ConvertSource source(folder, options.random_weights ? std::nullopt : std::optional(TensorFiles::open_model(folder)),
                       options.seed);
  if (adapter) source.merge(*adapter);
  if (options.format.empty()) options.format = implied_format(source, options);
  if (options.format == "hf") source.join_latent_halves();
  const ConversionPlan plan =
      options.format == "gguf" ? plan_gguf(source, options, target.only_file) : plan_folder(source, options);

  ConvertResult result{.path = target.path(), .format = options.format};
  for (const PlannedFile& file : plan.files) result.bytes += file.size;
  for (const OutputTensor& tensor : plan.tensors) {
    result.parameters += static_cast<uint64_t>(tensor.source->count());
    if (tensor.source->is_matrix()) ++result.matrices[name_of(tensor.encoding)];
  }
  StagedOutput output(target, plan.files);
  const int threads = options.threads > 0 ? static_cast<int>(options.threads) : os::usable_cores();
  const MergeQuality quality = write_tensors(source, plan.tensors, output, threads, options.on_progress);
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
