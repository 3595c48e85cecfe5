#include "workers/status.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace ferrule::workers {
namespace {

Json text_or_null(const std::optional<std::string>& text) { return text ? Json(*text) : Json(); }

size_t device_bytes(const ModelSlot* slot) {
  if (slot == nullptr || !slot->worker() || slot->worker()->plan.peaks.empty()) return 0;
  return slot->worker()->plan.peaks.at(slot->worker()->plan.pool);
}

void add_work(Json& target, const SchedulerStats& stats) {
  target["prefilled_tokens"] = stats.prefilled_tokens;
  target["generated_tokens"] = stats.generated_tokens;
  target["preemptions"] = stats.preemptions;
  target["device_hits"] = stats.device_hits;
  target["memory_hits"] = stats.memory_hits;
  target["disk_hits"] = stats.disk_hits;
}

Json describe_model(const Listing& listing, const Found& model, const Supervisor& supervisor) {
  const ModelSpec spec = listing.spec_of(model);
  const auto known = supervisor.slots().find(spec.id);
  const ModelSlot* slot = known == supervisor.slots().end() ? nullptr : &known->second;
  const Config& settings = listing.settings_of(model.id);
  Json result;
  result["id"] = model.id;
  result["aliases"] = Json::array();
  if (settings.has("model_alias")) result["aliases"].push_back(settings.text("model_alias"));
  result["profiles"] = Json::array();
  const Config profiles = settings.section("profiles");
  for (const auto& [name, value] : profiles.json().items()) result["profiles"].push_back(name);
  result["base"] = model.is_adapter ? Json(model.base) : Json();
  result["state"] = slot != nullptr ? slot->state() : "unloaded";
  result["pinned"] = spec.pinned;
  result["default"] = listing.default_model() == &model;
  result["context"] = slot != nullptr && slot->worker() ? slot->context() : spec.context;
  result["bytes"] = model.is_adapter && !model.changes_base ? 0 : device_bytes(slot);
  result["disk_bytes"] = model.disk_bytes;
  result["created"] = model.created;
  result["last_error"] = text_or_null(model.fault || slot == nullptr ? model.fault : slot->last_error());
  result["settings"] = settings.json();
  return result;
}

Json describe_ranks(const ModelSlot::Worker& worker) {
  Json ranks = Json::array();
  for (const auto& [host, pulse] : worker.link->ranks()) {
    Json rank = {{"rank", ranks.size()},
                 {"host", host},
                 {"pid", pulse.pid},
                 {"state", name_of(pulse.state)},
                 {"resident_bytes", pulse.resident_bytes}};
    if (ranks.size() < worker.plan.ranks.size()) {
      const RankPlan& plan = worker.plan.ranks[ranks.size()];
      const PoolPlan& pool = plan.pools.front();
      rank.update({{"first_layer", plan.first_layer},
                   {"last_layer", plan.end_layer - 1},
                   {"device", pool.device()},
                   {"bytes", pool.peak()},
                   {"budget_bytes", pool.budget}});
    }
    ranks.push_back(std::move(rank));
  }
  return ranks;
}

Json describe_worker(const ModelSlot& slot) {
  const ModelSlot::Worker& worker = *slot.worker();
  Json result;
  result["pid"] = worker.link->pid();
  result["model"] = slot.spec().id;
  result["state"] = slot.state();
  result["device"] = worker.plan.device;
  result["restarts"] = slot.restarts();
  result["requests"] = slot.requests().size();
  result["bytes"] = device_bytes(&slot);
  result["context"] = slot.context();
  result["cache_tokens"] = worker.plan.cache_tokens;
  result["waiting"] = worker.stats.waiting;
  result["running"] = worker.stats.running;
  result["blocks"] = worker.stats.blocks;
  result["used_blocks"] = worker.stats.used_blocks;
  add_work(result, worker.stats);
  result["ranks"] = describe_ranks(worker);
  return result;
}

Json describe_queue(const Supervisor& supervisor, const ServerFigures& server) {
  int64_t open = 0;
  int64_t running = 0;
  for (const auto& [id, slot] : supervisor.slots()) {
    const auto own = static_cast<int64_t>(slot.requests().size());
    open += own;
    if (slot.in(ModelSlot::Phase::Loaded)) running += std::min(own, slot.worker()->stats.running);
  }
  return {{"running", running}, {"waiting", open - running}, {"limit", server.max_tickets}, {"held", server.tickets}};
}

Json describe_memory(const Supervisor& supervisor, const ServerFigures& server) {
  PoolBytes used = supervisor.planned_bytes();
  used["cpu"] += server.resident_bytes;
  PoolBytes budgets = supervisor.budgets();
  budgets.try_emplace("cpu", server.host_budget);
  Json result;
  for (const auto& [pool, budget] : budgets) result[pool] = {{"used_bytes", used[pool]}, {"budget_bytes", budget}};
  return result;
}

Json describe_totals(const Totals& totals, const ServerFigures& server) {
  Json result;
  result["requests"] = totals.requests;
  result["finished"] = totals.finished;
  result["failed"] = totals.failed;
  result["cancelled"] = totals.cancelled;
  result["rejected"] = server.rejected;
  result["prompt_tokens"] = totals.prompt_tokens;
  add_work(result, totals.work);
  result["worker_restarts"] = totals.worker_restarts;
  result["evictions"] = totals.evictions;
  return result;
}

Json describe_download(const Download& download) {
  Json result;
  result["id"] = download.id;
  result["state"] = !download.finished ? "running" : download.error ? "failed" : "done";
  result["done_bytes"] = download.done_bytes;
  result["total_bytes"] = download.total_bytes;
  result["error"] = text_or_null(download.error);
  return result;
}

}  // namespace

Json describe_status(const Listing& listing, const Supervisor& supervisor, const ServerFigures& server) {
  Json status;
  status["ready"] = server.ready;
  status["uptime_s"] = server.uptime_seconds;
  const Found* usual = listing.default_model();
  status["default_model"] = usual != nullptr ? Json(usual->id) : Json();
  status["models"] = Json::array();
  for (const Found& model : listing.models) status["models"].push_back(describe_model(listing, model, supervisor));
  status["workers"] = Json::array();
  for (const auto& [id, slot] : supervisor.slots()) {
    if (slot.worker()) status["workers"].push_back(describe_worker(slot));
  }
  status["queue"] = describe_queue(supervisor, server);
  status["memory"] = describe_memory(supervisor, server);
  status["totals"] = describe_totals(supervisor.totals(), server);
  status["downloads"] = Json::array();
  for (const Download& download : server.downloads) status["downloads"].push_back(describe_download(download));
  return status;
}

}  // namespace ferrule::workers
