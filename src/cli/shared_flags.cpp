#include "cli/shared_flags.h"

#include <charconv>

#include "cli/console.h"
#include "core/error.h"
#include "core/quantize.h"

namespace ferrule::cli {
namespace {

uint64_t parse_seed(const std::string& value) {
  uint64_t seed = 0;
  const char* last = value.data() + value.size();
  const auto [end, failure] = std::from_chars(value.data(), last, seed);
  if (failure != std::errc() || end != last) throw InputError("it must be a whole number from 0 to 2^64 - 1");
  return seed;
}

}  // namespace

void add_model_flags(Invocation& call, ModelOptions& options) {
  options.plan_only = call.plan_only;
  options.on_download = download_bar();
  Flags& flags = call.flags;
  flags.group("Model and machine");
  flags.text("-m,--model", "DIR|ID", options.model, "A folder or a hub id");
  if (!flags.has("--lora"))
    flags.text("--lora", "DIR", options.lora, "An adapter of PEFT, mlx-lm or pMetal; train continues it");
  flags.toggle("--allow-other-base", options.allow_other_base, "Apply an adapter that was trained on another model");
  flags.text("--chat-template", "FILE", options.chat_template, "A Jinja template in place of the model's");
  flags.toggle("--allow-special-tokens", options.allow_special_tokens,
               "Control tokens that a message spells count as such, and not as text");
  flags.text("--device", "NAME", options.device, "auto (default), cpu, cuda or cuda:N");
  add_dtype_flag(flags, options.precision.dtype);
  flags.option("--max-memory", "SIZE", "Such as 8GiB, or cuda:0=20GiB,cpu=30GiB (what is free)",
               [&](const std::string& text) { options.max_memory = MemoryLimits(text); });
  flags.integer("--max-context", options.max_context, {kMinContext}, "Tokens of context (the model's own)");
  flags.integer("--threads", options.threads, {0, kMaxThreads}, "CPU threads (all cores)");
  add_seed_flag(flags, options.seed);
  flags.choice("--compile", {"auto", "on", "off"}, "CUDA graphs; auto goes on without them if capture fails",
               [&](const std::string& mode) {
                 options.compile = mode == "auto" ? Compile::Auto : mode == "on" ? Compile::On : Compile::Off;
               });
  flags.toggle("--random-weights", options.random_weights,
               "Make the weights from the seed; only config.json is needed");

  flags.option("--quantize", "NAME", "Quantize while loading: affine2 to affine8, mxfp4, mxfp8, nvfp4, nf4 or fp4",
               [&](const std::string& name) {
                 if (name != "none") parse_weight_format(name, DType::F32);
                 options.precision.quantize = name == "none" ? "" : name;
               });
  flags.choice("--offload", {"auto", "off"}, "Keep weights that do not fit in RAM or on disk (auto)",
               [&](const std::string& mode) { options.offload = mode == "auto"; });
  flags.text("--offload-folder", "DIR", options.offload_folder,
             "For offloaded weights that were quantized while loading");
  flags.choice("--device-map", {"auto"}, "Also put weights on further GPUs",
               [&](const std::string&) { options.all_gpus = true; });
  flags.without_effect("--trust-remote-code", Flags::Takes::Nothing, "Ferrule runs no code from a model");
}

void add_dtype_flag(Flags& flags, std::optional<DType>& dtype) {
  flags.choice(
      "--dtype", {"auto", "float32", "bfloat16", "float16"}, "The checkpoint's type, or another",
      [&](const std::string& name) { dtype = name == "auto" ? std::nullopt : std::optional(parse_float_dtype(name)); });
}

void add_seed_flag(Flags& flags, uint64_t& seed) {
  flags.option("--seed", "N", "Seed of all random draws", [&](const std::string& value) { seed = parse_seed(value); });
}

void add_cache_flag(Flags& flags, bool& quantize) {
  flags.choice("--kv-bits,--kv-quant", {"16", "8", "0"}, "8 quantizes the KV cache, which nearly halves it",
               [&](const std::string& bits) { quantize = bits == "8"; });
}

void add_data_flags(Flags& flags, DataLocation& dataset, DataOptions& options) {
  flags.group("Data");
  dataset.on_download = download_bar();
  flags.repeated("-d,--dataset", "FILE|DIR|ID",
                 "JSON Lines, JSON, CSV, TSV, Parquet, Excel or text; a folder; or a hub id. Several are joined",
                 [&](const std::string& path) { dataset.paths.push_back(path); });
  flags.text("--encoding", "NAME", options.encoding, "Of text files that are neither UTF-8 nor marked, such as cp1252");
  flags.toggle("--skip-bad-records", options.skip_bad_records, "Count and leave out records that cannot be used");
  flags.text("--subset", "NAME", dataset.subset, "Of a folder or hub id that has several");
  flags.text("--split", "NAME", dataset.split, "Of a folder or hub id (train; for eval, test or valid)");
  flags.choice("--sample-by", {"line", "paragraph", "document"},
               "What a record is in plain text (line; for pretrain, document)", [&](const std::string& unit) {
                 options.text_unit = unit == "line"        ? TextUnit::Line
                                     : unit == "paragraph" ? TextUnit::Paragraph
                                                           : TextUnit::Document;
               });
  flags.integer("--max-seq-len", options.max_seq_len, {0}, "Cut records to this many tokens (the context, up to 8192)");
  flags.text("--text-column", "KEY", options.text_column, "Train on all of this field");
  flags.list("--text-columns", "KEY", options.text_columns, "Train on these fields, joined");
  flags.text("--column-separator", "TEXT", options.column_separator, "What joins them (a blank line)");
  flags.text("--prompt-column", "KEY", options.prompt_column, "The field of the prompt, which is not trained");
  flags.text("--response-column", "KEY", options.response_column, "The field of the answer");
}

void require(const std::string& value, const char* flag) {
  if (value.empty()) throw InputError("{} is required", flag);
}

DownloadProgress download_bar() {
  return [](std::string_view file, uint64_t done, uint64_t total) {
    show_progress(total > 0 ? static_cast<double>(done) / static_cast<double>(total) : 1,
                  format_text("{}: {} of {}", file, format_bytes(done), format_bytes(total)), done == total);
  };
}

}  // namespace ferrule::cli
