#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"
#include "jobs/bench_job.h"
#include "jobs/tables/common.h"

namespace ferrule::cli {

void bench(Invocation& call) {
  BenchOptions options;
  settings::Table table;
  add_model_settings(table, options.model);
  call.prepare(options.model);
  table.group("Workload (without --model: Qwen3-0.6B's dimensions with random weights)");
  table.repeated("-d,--dataset", "FILE", options.datasets, "Records to train on, in file order")
      .by_default("generated ones");
  table.integer("--batch-size", options.batch_size, {1}, "Records in a step");
  table.integer("--steps", options.steps, {1}, "Timed steps").by_default("3 on a CPU, 300 on a GPU");
  table.integer("--depth", options.depth, {0, 0x1p24}, "Tokens that are in the cache before the prompt");
  table.integer("--prompt-tokens", options.prompt_tokens, {1, 0x1p24}, "The length of the prompt");
  table.integer("--decode-tokens", options.decode_tokens, {2, 0x1p24}, "The length of the answer");
  table.integer("--sequences", options.sequences, {1, 4096}, "Prompts that are answered at once");
  add_cache_setting(table, options.quantize_cache);
  table.toggle("--skip-training", options.training, "Measure generation alone", false);
  for (const char* flag : {"--chat-template", "--allow-special-tokens"}) table.at(flag).needs("--dataset");
  if (!call.parse(table)) return;
  table.check();

  const BenchResult result = run_bench(options);
  Json figures = {{"device", result.device},
                  {"dtype", name_of(result.dtype)},
                  {"flops", result.flops},
                  {"bytes_per_s", result.bytes_per_s},
                  {"output_tokens_per_s", result.output_tokens_per_s}};
  std::string text = format_text(
      "{}\n{}: matrix products {:.0f} GFLOP/s, reading weights {:.0f} GB/s\n\n{:<10}{:>12}{:>12}\n", result.device,
      name_of(result.dtype), result.flops / 1e9, result.bytes_per_s / 1e9, "tokens/s", "reached", "limit");
  for (const auto& [name, speed] :
       {std::pair{"train", result.train}, {"prefill", result.prefill}, {"decode", result.decode}}) {
    if (speed.limit == 0) continue;
    figures[name] = {{"tokens_per_s", speed.reached}, {"limit_tokens_per_s", speed.limit}};
    text += format_text("{:<10}{:>12.1f}{:>12.1f}{:>6.0f}%\n", name, speed.reached, speed.limit,
                        100 * speed.reached / speed.limit);
  }
  text += format_text("\nWith their prompts, the answers came at {:.1f} tokens/s.\n", result.output_tokens_per_s);
  if (options.training) {
    figures.update({{"first_loss", result.first_loss},
                    {"last_loss", result.last_loss},
                    {"train_peak_bytes", result.train_peak_bytes}});
    text += format_text("LoRA training went from loss {:.3f} to {:.3f} in {}.\n", result.first_loss, result.last_loss,
                        format_bytes(result.train_peak_bytes));
  }
  print(call.json ? json_text(figures) + '\n' : text);
}

}  // namespace ferrule::cli
