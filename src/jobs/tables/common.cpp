#include "jobs/tables/common.h"

#include <charconv>

#include "backend/open_device.h"
#include "core/error.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

using settings::Changes;
using settings::Path;
using settings::Setting;
using settings::Table;
using settings::Takes;
using enum settings::PeerFlag::Answer;

uint64_t parse_seed(const std::string& value) {
  uint64_t seed = 0;
  const char* last = value.data() + value.size();
  const auto [end, failure] = std::from_chars(value.data(), last, seed);
  if (failure != std::errc() || end != last) throw InputError("it must be a whole number from 0 to 2^64 - 1");
  return seed;
}

void add_machine_settings(Table& table, ModelOptions& options) {
  table.group("Machine", Changes::Nothing);
  table.text("--device", "NAME", options.device, "auto, " + known_device_names());
  table
      .option("--max-memory", "SIZE", "Such as 8GiB, or cuda:0=20GiB,cpu=30GiB",
              [&](const std::string& text) { options.max_memory = MemoryLimits(text); })
      .by_default("what is free");
  add_threads_setting(table, options.threads);
  table
      .choice("--compile", {"auto", "on", "off"}, "CUDA graphs; auto goes on without them if capture fails",
              [&](const std::string& mode) {
                options.compile = mode == "auto" ? Compile::Auto : mode == "on" ? Compile::On : Compile::Off;
              })
      .by_default("auto");
  table.named("--offload", {"off", "auto"}, options.offload, "Keep weights that do not fit in RAM or on disk");
  table
      .text("--offload-folder", "DIR", options.offload_folder,
            "For offloaded weights that were quantized while loading")
      .naming(Path::Place);
  table.choice("--device-map", {"auto"}, "Also put weights on further GPUs",
               [&](const std::string&) { options.all_gpus = true; });
}

}  // namespace

void add_text_settings(Table& table, ModelOptions& options) {
  table.text("-m,--model", "DIR|ID", options.model, "A folder or a hub id").naming(Path::Model).through("model");
  if (table.find("--lora") == nullptr) {
    table.text("--lora", "DIR", options.lora, "An adapter of PEFT, mlx-lm or pMetal; train continues it")
        .naming(Path::Model)
        .through("model");
  }
  table.text("--chat-template", "FILE", options.chat_template, "A Jinja template in place of the model's")
      .naming(Path::File)
      .through("dataset");
  table
      .toggle("--allow-special-tokens", options.allow_special_tokens,
              "Control tokens that a message spells count as such, and not as text")
      .through("dataset");
}

void add_model_settings(Table& table, ModelOptions& options) {
  const bool finds_adapters = table.find("--lora") != nullptr;
  table.group("Model");
  add_text_settings(table, options);
  table.toggle("--allow-other-base", options.allow_other_base, "Apply an adapter that was trained on another model")
      .needs(finds_adapters ? "" : "--lora")
      .harmless();
  add_dtype_setting(table, options.precision.dtype).through("dtype");
  table
      .option("--quantize", "NAME", "Quantize while loading: affine2 to affine8, mxfp4, mxfp8, nvfp4, nf4 or fp4",
              [&](const std::string& name) {
                if (name != "none") parse_weight_format(name, DType::F32);
                options.precision.quantize = name;
              })
      .through("quantization");
  table.integer("--max-context", options.max_context, kContextRange, "Tokens of context")
      .by_default("the model's own")
      .through("dataset");
  add_seed_setting(table, options.seed);
  table.toggle("--random-weights", options.random_weights, "Make the weights from the seed; only config.json is needed")
      .through("model");
  add_machine_settings(table, options);
  table.peers({{{"--trust-remote-code"}, Takes::Nothing, Notice, "Ferrule runs no code from a model"}});
}

Setting& add_dtype_setting(Table& table, std::optional<DType>& dtype) {
  const auto set = [&](const std::string& name) {
    dtype = name == "auto" ? std::nullopt : std::optional(parse_float_dtype(name));
  };
  return table.choice("--dtype", {"auto", "float32", "bfloat16", "float16"}, "The checkpoint's type, or another", set);
}

Setting& add_seed_setting(Table& table, uint64_t& seed) {
  return table
      .option("--seed", "N", "Seed of all random draws", [&](const std::string& value) { seed = parse_seed(value); })
      .read_by([&] { return seed; })
      .by_default(std::to_string(seed));
}

Setting& add_threads_setting(Table& table, int64_t& threads) {
  return table.integer("--threads", threads, kThreadsRange, "CPU threads").by_default("all cores").harmless();
}

void add_cache_setting(Table& table, bool& quantize) {
  table.choice("--kv-bits,--kv-quant", {"16", "8", "0"}, "8 quantizes the KV cache, which nearly halves it",
               [&](const std::string& bits) { quantize = bits == "8"; });
}

void add_source_settings(Table& table, DataLocation& dataset, DataOptions& options) {
  table
      .repeated("-d,--dataset", "FILE|DIR|ID", dataset.paths,
                "JSON Lines, JSON, CSV, TSV, Parquet, Excel or text; a folder; or a hub id. Several are joined")
      .naming(Path::Data);
  table.text("--encoding", "NAME", options.encoding, "Of text files that are neither UTF-8 nor marked, such as cp1252");
  table.toggle("--skip-bad-records", options.skip_bad_records, "Count and leave out records that cannot be used");
  table.text("--subset", "NAME", dataset.subset, "Of a folder or hub id that has several");
  table
      .choice("--sample-by", {"line", "paragraph", "document"}, "What a record is in plain text",
              [&](const std::string& unit) {
                options.text_unit = unit == "line"        ? TextUnit::Line
                                    : unit == "paragraph" ? TextUnit::Paragraph
                                                          : TextUnit::Document;
              })
      .by_default("line; for pretrain, document");
  table.text("--text-column", "KEY", options.text_column, "Train on all of this field");
}

void add_data_settings(Table& table, DataLocation& dataset, DataOptions& options) {
  table.group("Data");
  const size_t first = table.rows().size();
  add_source_settings(table, dataset, options);
  table.text("--split", "NAME", dataset.split, "Of a folder or hub id").by_default("train; for eval, test or valid");
  table.integer("--max-seq-len", options.max_seq_len, {0}, "Cut records to this many tokens")
      .by_default("the context, up to 8192");
  table.list("--text-columns", "KEY", options.text_columns, "Train on these fields, joined");
  table.text("--column-separator", "TEXT", options.column_separator, "What joins them").by_default("a blank line");
  table.text("--prompt-column", "KEY", options.prompt_column, "The field of the prompt, which is not trained");
  table.text("--response-column", "KEY", options.response_column, "The field of the answer");
  // What counts is the tokens that they give, so a run may resume with its data moved or saved in another format.
  for (size_t row = first; row < table.rows().size(); ++row) table.rows()[row].through("dataset");
}

void require_dataset(const DataLocation& dataset) {
  if (dataset.paths.empty()) throw InputError("--dataset is required");
}

}  // namespace ferrule
