#include "convert/convert.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/log.h"
#include "jobs/tables/common.h"
#include "plan/budget.h"

namespace ferrule::cli {
namespace {

using settings::Takes;
using enum settings::PeerFlag::Answer;

void add_settings(settings::Table& table, ConvertOptions& options, const std::vector<std::string>& formats) {
  table.text("-m,--model", "DIR|ID", options.model, "A folder or a hub id");
  table.text("--lora", "DIR", options.lora, "An adapter of PEFT, mlx-lm or pMetal");
  table.text("-o,--output", "DIR|FILE", options.output, "A folder, or a GGUF file");
  table.choice("--format", formats, options.format, "gguf for a .gguf output, mlx for quantized weights, else hf");
  add_dtype_setting(table, options.dtype);
  table.text("--quantize", "NAME", options.quantize,
             "affine2 to affine8, mxfp4, mxfp8 or nvfp4 for mlx; q8_0 or q4_0 for gguf; none to dequantize");
  table
      .option("--max-shard-size", "SIZE", "Of a safetensors file",
              [&](const std::string& size) { options.shard_bytes = parse_bytes(size); })
      .by_default(format_text("{}GB", options.shard_bytes / 1'000'000'000));
  table.text("--expert-clusters", "training|FILE", options.expert_clusters,
             "Order experts by their clusters in training, or by a cluster_manifest.json");
  table.toggle("--overwrite", options.overwrite, "Replace the model or adapter that the output holds");
  table.toggle("--force", options.force, "Write although rounding loses most of the adapter's update").needs("--lora");
  table.toggle("--allow-other-base", options.allow_other_base, "Merge an adapter that was trained on another model")
      .needs("--lora");
  table.text("--chat-template", "FILE", options.chat_template, "Write this Jinja template in place of the model's");
  add_threads_setting(table, options.threads);
  table.toggle("--random-weights", options.random_weights,
               "Make the weights from the seed; only config.json is needed");
  add_seed_setting(table, options.seed);
  table.peers({
      {{"--device", "--device-map", "--max-memory", "--max-context", "--offload", "--offload-folder", "--compile"},
       Takes::Value,
       Notice,
       "weights stream through the CPU a few rows at a time"},
      {{"--trust-remote-code"}, Takes::Nothing, Notice, "Ferrule runs no code from a model"},
  });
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
  settings::require(options.output, "--output");
  options.on_download = show_download;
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
  settings::Table table;
  add_settings(table, options, {"hf", "mlx", "gguf", "peft", "mlx-adapter"});
  if (!call.parse(table)) return;
  table.check();
  run_conversion(options, call.json);
}

void fuse(Invocation& call) {
  ConvertOptions options;
  settings::Table table;
  add_settings(table, options, {"hf", "mlx", "gguf"});
  if (!call.parse(table)) return;
  settings::require(options.model, "--model");
  settings::require(options.lora, "--lora");
  run_conversion(options, call.json);
}

}  // namespace ferrule::cli
