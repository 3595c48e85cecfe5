#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <thread>

#include "cli/console.h"
#include "cli/rank_flags.h"
#include "cli/shared_flags.h"
#include "core/log.h"
#include "core/process.h"
#include "pool/discovery.h"
#include "pool/local_pool.h"
#include "pool/serve_plan.h"
#include "pool/worker.h"
#include "ranks/member.h"
#include "server/http_server.h"

namespace ferrule::cli {
namespace {

namespace fs = std::filesystem;
using Takes = Flags::Takes;

constexpr size_t kGiB = size_t{1} << 30;

struct ServeFlags {
  pool::PoolOptions pool;
  server::HttpOptions http;
  fs::path base_path = fs::path(os::environment("HOME").value_or(".")) / ".ferrule";
  std::vector<std::pair<std::string, std::string>> adapters;
  bool hub_cache = true;
  std::string guard = "balanced";
  double guard_gib = 0;
  std::optional<size_t> disk_cache_bytes;
};

// As parse_bytes, or nothing, or a share of the machine's memory.
size_t parse_cache_size(const std::string& text, bool of_memory) {
  if (text == "0") return 0;
  if (!of_memory || !text.ends_with('%')) return parse_bytes(text);
  const double percent = Flags::parse_number(text.substr(0, text.size() - 1), {0, 100});
  return static_cast<size_t>(percent / 100 * static_cast<double>(os::total_memory()));
}

void add_source_flags(Flags& flags, ServeFlags& given) {
  flags.group("Models");
  flags.repeated("--model-dir", "DIR", "Serve the models and adapters in it (BASE/models, without --model)",
                 [&](const std::string& folder) {
                   if (!fs::is_directory(folder)) throw InputError("there is no such folder");
                   given.pool.catalog.model_dirs.emplace_back(folder);
                 });
  flags.repeated("--lora", "NAME=DIR", "Serve an adapter under that name", [&](const std::string& text) {
    const size_t equals = text.find('=');
    if (equals + 1 == text.size() || text.empty()) throw InputError("it must be NAME=DIR");
    given.adapters.emplace_back(equals == std::string::npos ? pool::folder_name(text) : text.substr(0, equals),
                                text.substr(equals + 1));
  });
  flags.integer("--max-adapters", given.pool.serve.adapter_slots, {1, 64}, "Adapters in one batch (8)");
  flags.text("--base-path", "DIR", given.base_path, "For settings, models and the cache (~/.ferrule)");
  flags.toggle("--hf-cache", given.hub_cache, "Beside a --model-dir, serve the Hugging Face cache (the default)");
  flags.toggle("--no-hf-cache", given.hub_cache, "Do not", false);
  flags.option("--hf-endpoint", "URL", "A mirror of the hub",
               [](const std::string& url) { os::set_environment("HF_ENDPOINT", url); });
}

void add_server_flags(Flags& flags, ServeFlags& given) {
  using KeepAlive = server::HttpOptions::KeepAlive;
  flags.group("Server");
  flags.text("--host", "ADDRESS", given.http.host, "Any but loopback needs --api-key (127.0.0.1)");
  flags.integer("--port", given.http.port, {0, 65535}, "0 picks a free one (8000)");
  flags.text("--api-key", "KEY", given.http.api_key, "What clients must send ($FERRULE_API_KEY)");
  flags.integer("--max-concurrent-requests", given.pool.serve.max_sequences, {1, 1024},
                "Answers that a model makes at once (8 on a CPU, 64 on a GPU)");
  flags.integer("--max-queued-requests", given.pool.max_requests, {1, 4096},
                "Requests held, running or waiting, before 503 (256)");
  flags.number("--stall-timeout", given.pool.stall_seconds, {1}, "Seconds without progress that end a worker (60)");
  flags.choice("--sse-keepalive-mode", {"chunk", "comment", "off"}, "What a silent stream sends (chunk)",
               [&](const std::string& mode) {
                 given.http.keep_alive = mode == "chunk" ? KeepAlive::Chunk
                                         : mode == "off" ? KeepAlive::Off
                                                         : KeepAlive::Comment;
               });
  flags.number("--sse-keepalive-seconds", given.http.keep_alive_seconds, {0.01, 3600}, "How often (10)");
}

void add_memory_flags(Flags& flags, ServeFlags& given) {
  ServeOptions& serve = given.pool.serve;
  flags.group("Memory and caches");
  flags.choice("--memory-guard", {"off", "safe", "balanced", "aggressive"}, "RAM left to the system (balanced)",
               [&](const std::string& level) { given.guard = level; });
  flags.number("--memory-guard-gb", given.guard_gib, {0, 0x1p20, true}, "GiB of RAM for the server and all workers");
  flags.integer("--kv-cache-tokens", serve.cache_tokens, {2}, "Tokens in each model's KV cache (a context or more)");
  add_cache_flag(flags, serve.quantize_cache);
  flags.option("--hot-cache-max-size", "SIZE", "Each model's prefix cache in RAM, such as 8GB or 20% (0)",
               [&](const std::string& text) { serve.memory_cache_bytes = parse_cache_size(text, true); });
  flags.text("--paged-ssd-cache-dir", "DIR", serve.disk_cache, "The prefix cache on disk (BASE/cache)");
  flags.option("--paged-ssd-cache-max-size", "SIZE", "0 for none (auto: half of what is free)",
               [&](const std::string& text) {
                 given.disk_cache_bytes = text == "auto" ? std::nullopt : std::optional(parse_cache_size(text, false));
               });
  flags.toggle("--no-cache", serve.reuse_prefixes, "Reuse no prefix, from any tier", false);
}

void add_omlx_flags(Flags& flags) {
  flags.without_effect("--log-level", Takes::Value, "the server logs only loads, unloads and failures");
  flags.without_effect("--headless", Takes::Nothing, "there is no menu bar app");
  flags.without_effect("--embedding-batch-size", Takes::Value, "embeddings share the steps of all requests");
  flags.without_effect("--initial-cache-blocks", Takes::Value, "the KV cache is reserved whole; see --kv-cache-tokens");
  flags.without_effect("--hot-cache-write-through", Takes::Nothing, "blocks always go to disk too");
  flags.without_effect("--max-audio-upload-size", Takes::Value, "there are no audio models");
  flags.without_effect("--ms-endpoint", Takes::Value, "models are downloaded from Hugging Face only");
  flags.unsupported("--mcp-config", Takes::Value, "the server calls no tools itself; give them to the client");
}

void apply_memory_guard(ServeFlags& given) {
  auto& limits = given.pool.serve.model.max_memory.by_pool();
  if (given.guard_gib > 0) {
    if (limits.contains("") || limits.contains("cpu")) {
      throw InputError("--memory-guard-gb and --max-memory may both limit RAM; name the pools in --max-memory alone");
    }
    limits["cpu"] = static_cast<size_t>(given.guard_gib * kGiB);
  } else if (given.guard != "off" && !limits.contains("")) {
    // A quarter, an eighth or a sixteenth of RAM stays free, but no more than that of 64 GiB.
    const size_t parts = given.guard == "safe" ? 4 : given.guard == "balanced" ? 8 : 16;
    limits.try_emplace("cpu", os::total_memory() - std::min(os::total_memory(), 64 * kGiB) / parts);
  }
}

size_t half_of_free_disk(const fs::path& cache) {
  std::error_code gone;  // another server may be removing files
  fs::path existing = fs::absolute(cache);
  while (!fs::exists(existing, gone)) existing = existing.parent_path();
  size_t bytes = fs::space(existing).available;
  for (fs::directory_iterator file(cache, gone); !gone && file != end(file); file.increment(gone)) {
    std::error_code no_file;
    if (const auto size = file->file_size(no_file); !no_file) bytes += size;
  }
  return bytes / 2;
}

void settle_caches(ServeFlags& given) {
  ServeOptions& serve = given.pool.serve;
  if (!serve.reuse_prefixes || given.disk_cache_bytes == 0) return serve.disk_cache.clear();
  if (serve.disk_cache.empty()) serve.disk_cache = given.base_path / "cache";
  serve.disk_cache_bytes = given.disk_cache_bytes ? *given.disk_cache_bytes : half_of_free_disk(serve.disk_cache);
}

void settle_sources(ServeFlags& given) {
  const ModelOptions& model = given.pool.serve.model;
  pool::CatalogOptions& catalog = given.pool.catalog;
  catalog.model = model.model;
  catalog.max_context = model.max_context;
  catalog.settings_file = given.base_path / "model_settings.json";
  if (!model.model.empty()) {
    const bool weights =
        !model.plan_only && !model.random_weights && !model.is_split() && given.pool.ranks.ranks.empty();
    catalog.model_folder =
        resolve_model(model.model, weights ? ModelFiles::All : ModelFiles::Description, model.on_download);
  } else if (catalog.model_dirs.empty()) {
    catalog.model_dirs = {given.base_path / "models"};
  }
  catalog.hub_cache = given.hub_cache && !catalog.model_dirs.empty();
  for (const auto& [name, source] : given.adapters) {
    catalog.adapters.emplace_back(name, resolve_model(source, ModelFiles::All, model.on_download));
  }
}

void run_server(const ServeFlags& given, bool json) {
  // Each request that is held has a socket, and so have the connections that are idle or being refused.
  os::allow_open_files(static_cast<size_t>(given.pool.max_requests) + 1024);
  const auto models = pool::LocalPool::open(given.pool);
  server::HttpServer http(given.http, *models);
  http.start();
  models->load_pinned();
  print(json ? json_text({{"url", http.url()}}) + '\n'
             : format_text("Serving on {0}; the web page is at {0}/admin\n", http.url()));
  while (!os::stop_requested()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  notice("Stopping");
  models->close();
}

}  // namespace

void serve(Invocation& call) {
  ServeFlags given;
  given.http.api_key = os::environment("FERRULE_API_KEY").value_or("");
  add_source_flags(call.flags, given);
  add_server_flags(call.flags, given);
  add_memory_flags(call.flags, given);
  add_model_flags(call, given.pool.serve.model);
  RankFlags ranks(call, given.pool.serve.model, RankFlags::Use::Pipeline);
  add_omlx_flags(call.flags);
  if (!call.parse()) return;
  if (call.member != nullptr && !call.member->supervised()) {
    throw InputError(
        "serve starts its ranks itself, since a launcher would end it with any of them; leave out mpiexec or srun, "
        "and give --hosts");
  }

  if (call.plan_only) require(given.pool.serve.model.model, "--model");
  if (!call.flags.given("--max-queued-requests")) {
    given.pool.max_requests = std::max(given.pool.max_requests, 2 * given.pool.serve.max_sequences);
  }
  given.http.max_requests = given.pool.max_requests;
  apply_memory_guard(given);
  if (call.plan_only || call.member != nullptr) {
    if (ranks.run_elsewhere()) return;
  } else {
    given.pool.ranks = ranks.assignment();
  }
  if (call.member != nullptr && !call.plan_only) {
    return pool::run_worker(
        os::Socket(0), [&](int status) { status == 0 ? call.member->finish({}) : std::_Exit(status); },
        pool::FirstRank{given.pool.serve.model, given.pool.stall_seconds});
  }
  if (!given.pool.ranks.ranks.empty() &&
      (given.pool.serve.model.model.empty() || !given.pool.catalog.model_dirs.empty()))
    throw InputError("ranks serve one model; give it as --model, without --model-dir");
  settle_caches(given);
  settle_sources(given);
  if (call.plan_only) {
    const pool::ServePlan plan = pool::plan_serving(given.pool);
    return print_plan(plan.memory, call.json, plan.memory.fits() ? plan.context : 0);
  }
  run_server(given, call.json);
  call.stopped = true;
}

}  // namespace ferrule::cli
