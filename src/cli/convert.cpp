#include "convert/convert.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "cli/console.h"
#include "cli/shared_flags.h"
#include "core/log.h"
#include "engine/budget.h"

namespace ferrule::cli {
namespace {

void add_flags(Flags& flags, ConvertOptions& options, const std::vector<std::string>& formats) {
  flags.text("-m,--model", "DIR|ID", options.model, "A folder or a hub id");
  flags.text("--lora", "DIR", options.lora, "An adapter of PEFT, mlx-lm or pMetal");
  flags.text("-o,--output", "DIR|FILE", options.output, "A folder, or a GGUF file");
  flags.choice("--format", formats, "gguf for a .gguf output, mlx for quantized weights, else hf",
               [&](const std::string& name) { options.format = name; });
  add_dtype_flag(flags, options.dtype);
  flags.text("--quantize", "NAME", options.quantize,
             "affine2 to affine8, mxfp4, mxfp8 or nvfp4 for mlx; q8_0 or q4_0 for gguf; none to dequantize");
  flags.option("--max-shard-size", "SIZE", "Of a safetensors file (5GB)",
               [&](const std::string& size) { options.shard_bytes = parse_bytes(size); });
  flags.text("--expert-clusters", "training|FILE", options.expert_clusters,
             "Order experts by their clusters in training, or by a cluster_manifest.json");
  flags.toggle("--overwrite", options.overwrite, "Replace the model or adapter that the output holds");
  flags.toggle("--force", options.force, "Write although rounding loses most of the adapter's update");
  flags.toggle("--allow-other-base", options.allow_other_base, "Merge an adapter that was trained on another model");
  flags.text("--chat-template", "FILE", options.chat_template, "Write this Jinja template in place of the model's");
  flags.integer("--threads", options.threads, {0, kMaxThreads}, "CPU threads (all cores)");
  flags.toggle("--random-weights", options.random_weights,
               "Make the weights from the seed; only config.json is needed");
  add_seed_flag(flags, options.seed);
  for (const char* name :
       {"--device", "--device-map", "--max-memory", "--max-context", "--offload", "--offload-folder", "--compile"}) {
    flags.without_effect(name, Flags::Takes::Value, "weights stream through the CPU a few rows at a time");
  }
  flags.without_effect("--trust-remote-code", Flags::Takes::Nothing, "Ferrule runs no code from a model");
}

void report(const ConvertResult& result, bool json) {
  const double lost = result.merge ? result.merge->lost : 0;
  if (lost > 0.05) {
    notice(
        "Rounding lost {:.0f}% of the fine-tune's update. To keep it, choose a finer --quantize or --dtype, or go "
        "on using the adapter with --lora",
        100 * lost);
  }
  if (json) {
    Json fields = {{"path", result.path.string()},
                   {"format", result.format},
                   {"bytes", result.bytes},
                   {"parameters", result.parameters},
                   {"matrices", result.matrices}};
    if (result.merge) fields.update({{"update_lost", lost}, {"rounding_noise", result.merge->noise}});
    print_json(fields);
    return;
  }
  std::string matrices;
  for (const auto& [format, count] : result.matrices) matrices += format_text(", {} in {}", count, format);
  print(format_text("Wrote {} as {}: {}; matrices: {}\n", result.path.string(), result.format,
                    format_bytes(result.bytes), matrices.substr(2)));
  if (!result.merge) return;
  print(format_text("The merged weights hold {:.1f}% of the update, and rounding noise of {:.2g} times its size\n",
                    100 * (1 - lost), result.merge->noise));
}

void run_conversion(ConvertOptions options, bool json) {
  require(options.output, "--output");
  options.on_download = download_bar();
  options.on_progress = [tenths = uint64_t{0}](uint64_t done, uint64_t total) mutable {
    const double share = static_cast<double>(done) / static_cast<double>(total);
    // Milestones are lines in a log, which only a long conversion is worth.
    const bool milestone = total > 1'000'000'000 && std::exchange(tenths, 10 * done / total) != 10 * done / total;
    show_progress(share, format_text("converting: {:.0f}%", 100 * share), milestone);
  };
  report(ferrule::convert(options), json);
}

}  // namespace

void convert(Invocation& call) {
  ConvertOptions options;
  add_flags(call.flags, options, {"hf", "mlx", "gguf", "peft", "mlx-adapter"});
  if (call.parse()) run_conversion(options, call.json);
}

void fuse(Invocation& call) {
  ConvertOptions options;
  add_flags(call.flags, options, {"hf", "mlx", "gguf"});
  if (!call.parse()) return;
  require(options.model, "--model");
  require(options.lora, "--lora");
  run_conversion(options, call.json);
}

}  // namespace ferrule::cli
