#include "workers/serve_setup.h"

#include <algorithm>

#include "checkpoint/output_files.h"
#include "core/error.h"
#include "core/os.h"
#include "core/process.h"
#include "jobs/tables/common.h"
#include "workers/discovery.h"

namespace ferrule::workers {
namespace {

namespace fs = std::filesystem;
using settings::Table;
using settings::Takes;
using enum settings::PeerFlag::Answer;

constexpr size_t kGiB = size_t{1} << 30;

// As parse_bytes, or nothing, or a share of the machine's memory.
size_t parse_cache_size(const std::string& text, bool of_memory) {
  if (text == "0") return 0;
  if (!of_memory || !text.ends_with('%')) return parse_bytes(text);
  const double percent = settings::parse_number(text.substr(0, text.size() - 1), {0, 100});
  return static_cast<size_t>(percent / 100 * static_cast<double>(os::total_memory()));
}

void add_omlx_flags(Table& table) {
  table.peers({
      {{"--log-level"}, Takes::Value, Notice, "the server logs only loads, unloads and failures"},
      {{"--headless"}, Takes::Nothing, Notice, "there is no menu bar app"},
      {{"--embedding-batch-size"}, Takes::Value, Notice, "embeddings share the steps of all requests"},
      {{"--initial-cache-blocks"}, Takes::Value, Notice, "the KV cache is reserved whole; see --kv-cache-tokens"},
      {{"--hot-cache-write-through"}, Takes::Nothing, Notice, "blocks always go to disk too"},
      {{"--max-audio-upload-size"}, Takes::Value, Notice, "there are no audio models"},
      {{"--ms-endpoint"}, Takes::Value, Notice, "models are downloaded from Hugging Face only"},
      {{"--mcp-config"}, Takes::Value, Refusal, "the server calls no tools itself; give them to the client"},
  });
}

}  // namespace

ServeSetup::ServeSetup() : base_path_(fs::path(os::environment("HOME").value_or(".")) / ".ferrule") {}

void ServeSetup::add_source_settings(Table& table) {
  table.group("Models");
  const auto add_folder = [this](const std::string& folder) {
    if (!fs::is_directory(folder)) throw InputError("there is no such folder");
    pool.catalog.model_dirs.emplace_back(folder);
  };
  table.add("--model-dir", "DIR", "Serve the models and adapters in it", Takes::Repeated, add_folder)
      .by_default("BASE/models, without --model");
  table.add("--lora", "NAME=DIR", "Serve an adapter under that name; a lone DIR answers by default", Takes::Repeated,
            [this](const std::string& text) {
              const size_t equals = text.find('=');
              if (equals + 1 == text.size() || text.empty()) throw InputError("it must be NAME=DIR");
              adapters_.emplace_back(equals == std::string::npos ? folder_name(text) : text.substr(0, equals),
                                     text.substr(equals + 1));
              pool.catalog.default_adapter =
                  adapters_.size() == 1 && equals == std::string::npos ? adapters_.front().first : "";
            });
  table.integer("--max-adapters", pool.serve.adapter_slots, {1, 64}, "Adapters in one batch");
  table.text("--base-path", "DIR", base_path_, "For settings, models and the cache").by_default("~/.ferrule");
  table.toggle("--hf-cache", hub_cache_, "Beside a --model-dir, serve the Hugging Face cache (the default)");
  table.toggle("--no-hf-cache", hub_cache_, "Do not", false);
  table.option("--hf-endpoint", "URL", "A mirror of the hub",
               [](const std::string& url) { os::set_environment("HF_ENDPOINT", url); });
}

void ServeSetup::add_memory_settings(Table& table) {
  ServeOptions& serve = pool.serve;
  table.group("Memory and caches");
  table.choice("--memory-guard", {"off", "safe", "balanced", "aggressive"}, guard_, "RAM left to the system");
  table.number("--memory-guard-gb", guard_gib_, {0, 0x1p20, true}, "GiB of RAM for the server and all workers");
  table.integer("--kv-cache-tokens", serve.cache_tokens, {2}, "Tokens in each model's KV cache")
      .by_default("a context or more");
  add_cache_setting(table, serve.quantize_cache);
  table
      .option("--hot-cache-max-size", "SIZE", "Each model's prefix cache in RAM, such as 8GB or 20%",
              [&serve](const std::string& text) { serve.memory_cache_bytes = parse_cache_size(text, true); })
      .by_default("0");
  table.text("--paged-ssd-cache-dir", "DIR", serve.disk_cache, "The prefix cache on disk").by_default("BASE/cache");
  const auto set_disk_size = [this](const std::string& text) {
    disk_cache_bytes_ = text == "auto" ? std::nullopt : std::optional(parse_cache_size(text, false));
  };
  table.option("--paged-ssd-cache-max-size", "SIZE", "0 for none", set_disk_size)
      .by_default("auto: half of what is free");
  table.toggle("--no-cache", serve.reuse_prefixes, "Reuse no prefix, from any tier", false);
}

void ServeSetup::add_settings(Table& table) {
  table.integer("--max-concurrent-requests", pool.serve.max_sequences, {1, 1024}, "Answers that a model makes at once")
      .by_default("8 on a CPU, 64 on a GPU");
  table.integer("--max-queued-requests", pool.max_requests, {1, 4096}, "Requests held, running or waiting, before 503");
  table.number("--stall-timeout", pool.stall_seconds, {1}, "Seconds without progress that end a worker");
  add_source_settings(table);
  add_memory_settings(table);
  add_model_settings(table, pool.serve.model);
  add_omlx_flags(table);
}

void ServeSetup::settle_limits(const Table& table) {
  if (!table.given("--max-queued-requests"))
    pool.max_requests = std::max(pool.max_requests, 2 * pool.serve.max_sequences);
  auto& limits = pool.serve.model.max_memory.by_pool();
  if (guard_gib_ > 0) {
    if (limits.contains("") || limits.contains("cpu"))
      throw InputError("--memory-guard-gb and --max-memory may both limit RAM; name the pools in --max-memory alone");
    limits["cpu"] = static_cast<size_t>(guard_gib_ * kGiB);
  } else if (guard_ != "off" && !limits.contains("")) {
    // A quarter, an eighth or a sixteenth of RAM stays free, but no more than that of 64 GiB.
    const size_t parts = guard_ == "safe" ? 4 : guard_ == "balanced" ? 8 : 16;
    limits.try_emplace("cpu", os::total_memory() - std::min(os::total_memory(), 64 * kGiB) / parts);
  }
}

void ServeSetup::settle_caches() {
  ServeOptions& serve = pool.serve;
  if (!serve.reuse_prefixes || disk_cache_bytes_ == 0) return serve.disk_cache.clear();
  if (serve.disk_cache.empty()) serve.disk_cache = base_path_ / "cache";
  const fs::path& cache = serve.disk_cache;
  serve.disk_cache_bytes =
      disk_cache_bytes_ ? *disk_cache_bytes_ : (free_bytes_at(cache) + bytes_in(resolved(cache))) / 2;
}

void ServeSetup::settle_sources() {
  const ModelOptions& model = pool.serve.model;
  CatalogOptions& catalog = pool.catalog;
  const bool has_ranks = !pool.ranks.ranks.empty();
  if (has_ranks && (model.model.empty() || !catalog.model_dirs.empty()))
    throw InputError("ranks serve one model; give it as --model, without --model-dir");
  settle_caches();
  catalog.model = model.model;
  catalog.max_context = model.max_context;
  catalog.settings_file = base_path_ / "model_settings.json";
  if (!model.plan_only) catalog.copies_folder = base_path_ / ".in-use";
  if (!model.model.empty()) {
    const bool weights = !model.plan_only && !model.random_weights && !model.is_split() && !has_ranks;
    catalog.model_folder =
        resolve_model(model.model, weights ? ModelFiles::All : ModelFiles::Description, model.on_download);
  } else if (catalog.model_dirs.empty()) {
    catalog.model_dirs = {base_path_ / "models"};
  }
  catalog.hub_cache = hub_cache_ && !catalog.model_dirs.empty();
  for (const auto& [name, source] : adapters_)
    catalog.adapters.emplace_back(name, resolve_model(source, ModelFiles::All, model.on_download));
}

}  // namespace ferrule::workers
