#include <chrono>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <thread>

#include "cli/console.h"
#include "cli/rank_launch.h"
#include "core/log.h"
#include "core/log_relay.h"
#include "core/process.h"
#include "core/process_limits.h"
#include "ranks/member.h"
#include "server/http/http_server.h"
#include "workers/serve_plan.h"
#include "workers/serve_setup.h"
#include "workers/worker.h"

namespace ferrule::cli {
namespace {

void add_http_settings(settings::Table& table, server::HttpOptions& http) {
  table.group("Server");
  table.text("--host", "ADDRESS", http.host, "Any but loopback needs a key");
  table.integer("--port", http.port, {0, 65535}, "0 picks a free one");
  table
      .text("--api-key", "KEY", http.api_key,
            "What clients must send. The variable is safer, since other users see flags")
      .by_default("$FERRULE_API_KEY");
  const auto set_keep_alive = [&http](const std::string& mode) {
    using enum server::HttpOptions::KeepAlive;
    http.keep_alive = mode == "chunk" ? Chunk : mode == "off" ? Off : Comment;
  };
  table.choice("--sse-keepalive-mode", {"chunk", "comment", "off"}, "What a silent stream sends", set_keep_alive)
      .by_default("chunk");
  table.number("--sse-keepalive-seconds", http.keep_alive_seconds, {0.01, 3600}, "How often");
}

void run_server(const workers::PoolOptions& pool, const server::HttpOptions& options, bool json) {
  // Each request that is held has a socket, and so have the connections that are idle or being refused.
  os::allow_open_files(2 * static_cast<size_t>(pool.max_requests) + 1024);
  os::fit_heap_to_limits();
  clear_progress();
  os::start_log_relay();
  const auto models = workers::LocalPool::open(pool);
  server::HttpServer http(options, *models);
  http.start();
  if (const ServeOptions& serve = pool.serve; !serve.disk_cache.empty()) {
    notice("Prompts and answers are cached on disk in {}, up to {}; --paged-ssd-cache-max-size 0 turns that off",
           std::filesystem::absolute(serve.disk_cache).string(), format_bytes(serve.disk_cache_bytes));
  }
  models->load_pinned();
  print(json ? json_text({{"url", http.url()}}) + '\n'
             : format_text("Serving on {0}; the web page is at {0}/admin\n", http.url()));
  while (!os::stop_requested()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  notice("Stopping");
  models->close();
}

}  // namespace

void serve(Invocation& call) {
  workers::ServeSetup setup;
  server::HttpOptions http;
  RankOptions rank_options;
  settings::Table table;
  add_http_settings(table, http);
  setup.add_settings(table);
  add_rank_settings(table, rank_options, RankUse::Pipeline, call.plan_only);
  http.api_key = os::environment("FERRULE_API_KEY").value_or("");
  if (!http.api_key.empty()) os::unset_environment("FERRULE_API_KEY");  // workers and ranks have no use for it
  if (!call.parse(table)) return;
  if (call.member != nullptr && !call.member->supervised()) {
    throw InputError(
        "serve starts its ranks itself, since a launcher would end it with any of them; leave out mpiexec or srun, "
        "and give --hosts");
  }

  ModelOptions& model = setup.pool.serve.model;
  call.prepare(model);
  if (call.plan_only) settings::require(model.model, "--model");
  setup.settle_limits(table);
  http.max_requests = setup.pool.max_requests;
  const RankLaunch ranks{call, table, rank_options, RankUse::Pipeline, model};
  if (call.plan_only || call.member != nullptr) {
    if (ranks.run_elsewhere()) return;
  } else {
    setup.pool.ranks = ranks.assignment();
  }
  if (call.member != nullptr && !call.plan_only) {
    return workers::run_worker(
        os::Socket(0), [&](int status) { status == 0 ? call.member->finish({}) : std::_Exit(status); },
        workers::FirstRank{model, setup.pool.stall_seconds});
  }
  setup.settle_sources();
  if (call.plan_only) {
    const workers::ServePlan plan = workers::plan_serving(setup.pool);
    return print_plan(plan.memory, call.json, plan.memory.fits() ? plan.context : 0);
  }
  run_server(setup.pool, http, call.json);
  call.stopped = true;
}

}  // namespace ferrule::cli
