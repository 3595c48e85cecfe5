#include "workers/supervisor.h"

#include <algorithm>
#include <utility>

#include "core/log.h"

namespace ferrule::workers {
namespace {

using Kind = ServeError::Kind;
using Phase = ModelSlot::Phase;

ServeError closing_error() { return {Kind::Overloaded, "the server is shutting down"}; }

size_t bytes_in(const PoolBytes& bytes, const std::string& pool) {
  const auto known = bytes.find(pool);
  return known == bytes.end() ? 0 : known->second;
}

bool outgrows(const ModelSlot::Worker& worker, const ModelSpec& model, int64_t adapter_rank) {
  return adapter_rank > worker.setup.adapter_rank || model.context > worker.setup.context;
}

}  // namespace

ModelSlot& Supervisor::slot_for(const ModelSpec& model) {
  if (closed_) throw closing_error();
  ModelSlot& slot = slots_.try_emplace(model.id, model, totals_).first->second;
  slot.expect(model, next_id_);
  slot.last_use = ++events_;
  return slot;
}

Supervisor::Reload Supervisor::reload_for(const ModelSpec& model, int64_t adapter_rank) {
  const auto known = slots_.find(model.id);
  if (known == slots_.end()) return Reload::Needed;
  const ModelSlot& slot = known->second;
  if (!slot.in(Phase::Loaded) || slot.draining() || !model.is_same_version(slot.spec())) return Reload::Needed;
  if (outgrows(*slot.worker(), model, adapter_rank)) return Reload::Needed;
  return may_spread_out(slot) ? Reload::Wanted : Reload::None;
}

bool Supervisor::may_spread_out(const ModelSlot& slot) {
  return slot.worker()->squeezed && !slot.busy() && std::ranges::none_of(evictable(slot), &ModelSlot::busy);
}

std::shared_ptr<Version> Supervisor::version_of(const std::string& model) const {
  const auto slot = slots_.find(model);
  return slot == slots_.end() ? nullptr : slot->second.version();
}

std::vector<std::shared_ptr<Version>> Supervisor::versions_in_use() const {
  std::vector<std::shared_ptr<Version>> versions;
  for (const auto& [id, slot] : slots_) {
    if (slot.spec().base) versions.push_back(slot.spec().base);
  }
  return versions;
}

uint64_t Supervisor::submit(const ModelSpec& model, int64_t adapter_rank, const std::shared_ptr<Mailbox>& mailbox,
                            std::vector<Order> orders) {
  ModelSlot& slot = slot_for(model);
  if (const auto& worker = slot.worker(); worker && !slot.draining() && !slot.in(Phase::Leaving)) {
    if (outgrows(*worker, model, adapter_rank) || (model.can_be_reloaded && may_spread_out(slot))) slot.restart();
  }
  const uint64_t first = next_id_;
  for (size_t index = 0; index < orders.size(); ++index) {
    orders[index].request.group = first;
    slot.requests().add(next_id_++, mailbox, index, std::move(orders[index]));
  }
  advance();
  return first;
}

void Supervisor::cancel(const std::string& model, uint64_t first, size_t count) {
  RequestBook& requests = slots_.at(model).requests();
  const size_t before = requests.size();
  for (size_t index = 0; index < count; ++index) requests.cancel(first + index);
  if (requests.size() < before) advance();
}

void Supervisor::load(const ModelSpec& model, std::shared_ptr<Mailbox> mailbox, Phase phase) {
  slot_for(model).await_load(std::move(mailbox), phase);
  advance();
}

void Supervisor::unload(const std::string& model) {
  if (const auto slot = slots_.find(model); slot != slots_.end()) slot->second.drain(next_id_);
  advance();
}

void Supervisor::configure(const ModelSpec& model) {
  if (const auto slot = slots_.find(model.id); slot != slots_.end()) slot->second.configure(model);
}

void Supervisor::close() {
  closed_ = true;
  for (auto& [id, slot] : slots_) slot.give_up(closing_error());
}

void Supervisor::receive(const std::string& model, Report report) {
  ModelSlot& slot = slots_.at(model);
  const auto* failure = std::get_if<Failure>(&report);
  if (auto* plan = std::get_if<Planned>(&report)) {
    if (slot.in(Phase::Planning)) consider(slot, std::move(*plan));
  } else if (failure != nullptr && failure->files_changed && !slot.in(Phase::Leaving)) {
    slot.lose_version(failure->message);
  } else if (failure != nullptr && (slot.in(Phase::Planning) || slot.in(Phase::Loading))) {
    cannot_load(slot, *failure, failure->lacks_memory);
  } else if (!slot.take(std::move(report))) {
    return;
  }
  advance();
}

void Supervisor::worker_ended(const std::string& model, const std::string& how) {
  ModelSlot& slot = slots_.at(model);
  if (!slot.worker()->plan.peaks.empty()) {
    for (auto& [id, other] : slots_) {
      if (&other == &slot) continue;
      other.shortage.reset();
      // A plan that is being made counts that memory as taken, and is made again.
      if (other.in(Phase::Planning)) other.dismiss();
    }
  }
  slot.worker_ended(how);
  advance();
}

void Supervisor::tick(double seconds) {
  for (auto& [id, slot] : slots_) {
    slot.tick(std::min(seconds, kLongestTickSeconds), options_.stall_seconds);
    if (!slot.expired()) continue;
    notice("Unloading {}, which has been idle for {:g} s", id, *slot.spec().ttl_seconds);
    slot.dismiss();
  }
  advance();
}

void Supervisor::advance() {
  for (auto& [id, slot] : slots_) {
    if (slot.busy()) slot.last_use = ++events_;
    slot.advance();
  }
  if (ModelSlot* slot = next_in_line()) slot->shortage ? make_room(*slot) : start_worker(*slot);
}

ModelSlot* Supervisor::next_in_line() {
  // A plan counts on the memory that is free, so none is made while another worker takes or returns some.
  bool settled = true;
  ModelSlot* first = nullptr;
  const auto rank = [](const ModelSlot& slot) { return std::pair(!slot.restarting(), slot.turn); };
  for (auto& [id, slot] : slots_) {
    if (slot.worker() && !slot.in(Phase::Loaded) && !slot.stuck()) settled = false;
    if (!slot.busy() && !slot.restarting()) {
      slot.turn = 0;
      slot.shortage.reset();
    }
    if (slot.needs_worker() && slot.turn == 0) slot.turn = ++events_;
    if (slot.in_line() && (first == nullptr || rank(slot) < rank(*first))) first = &slot;
  }
  return settled && first != nullptr && !first->pausing() ? first : nullptr;
}

void Supervisor::start_worker(ModelSlot& slot) {
  const ModelSpec& model = slot.spec();
  // A restart counts the slack once only, so that it plans the context that it had.
  const size_t own = options_.server_bytes();
  slot.server_bytes = slot.restarting() ? std::max(slot.server_bytes, own) : own + kServerSlack;
  Setup setup{.model = model.folder,
              .device = device_,
              .context = model.context,
              .adapter_rank = model.adapter_rank,
              .alone = options_.single_model,
              .taken = planned_bytes(),
              .variant = model.variant,
              .files = model.files.only(FolderVersion::Part::Worker)};
  setup.taken["cpu"] += slot.server_bytes;
  try {
    slot.start(options_.launch(model.id), std::move(setup));
  } catch (const std::runtime_error& error) {
    cannot_load(slot, {.message = error.what()}, false);
  }
}

void Supervisor::consider(ModelSlot& slot, Planned plan) {
  device_ = plan.device;
  const std::vector<ModelSlot*> others = evictable(slot);
  bool could_fit = true;
  for (const auto& [pool, budget] : plan.budgets) {
    if (pool == "disk") continue;
    budgets_[pool] = budget;
    size_t most = budget;
    for (const ModelSlot* other : others) most += bytes_in(other->worker()->plan.peaks, pool);
    could_fit = could_fit && plan.peaks.at(pool) + bytes_in(slot.worker()->setup.taken, pool) <= most;
  }
  if (!slot.busy() && !slot.restarting()) return slot.dismiss();
  if (plan.misfit) return cannot_load(slot, *plan.misfit, could_fit);
  if (plan.cramped && !others.empty() && !others.front()->busy()) {
    slot.dismiss();
    return evict(*others.front(), slot);
  }
  const bool squeezed = plan.cramped && !others.empty();
  slot.turn = 0;
  slot.load(std::move(plan), squeezed);
}

void Supervisor::cannot_load(ModelSlot& slot, const Failure& failure, bool eviction_may_help) {
  const std::string message = format_text("{} cannot be loaded: {}", slot.spec().id, failure.message);
  ServeError error(failure.lacks_memory ? Kind::DoesNotFit : Kind::Failed, message);
  error.needed_bytes = failure.needed_bytes;
  error.available_bytes = failure.available_bytes;
  if (eviction_may_help && !evictable(slot).empty()) {
    slot.dismiss();
    slot.shortage = error;
  } else {
    // Whoever asked only for the load is told, and tells the user.
    if (slot.requests().size() > 0 || slot.restarting()) notice("{}", message);
    slot.give_up(error);
  }
}

std::vector<ModelSlot*> Supervisor::evictable(const ModelSlot& except) {
  std::vector<ModelSlot*> found;
  for (auto& [id, slot] : slots_) {
    // One that is leaving has not returned its memory yet.
    const bool holds_memory = slot.in(Phase::Loaded) || (slot.in(Phase::Leaving) && !slot.stuck());
    if (&slot != &except && holds_memory && !slot.spec().pinned) found.push_back(&slot);
  }
  std::ranges::sort(found, {}, [](const ModelSlot* slot) { return std::pair(slot->busy(), slot->last_use); });
  return found;
}

void Supervisor::make_room(ModelSlot& slot) {
  const std::vector<ModelSlot*> others = evictable(slot);
  if (others.empty()) return slot.give_up(ServeError(*slot.shortage));
  if (others.front()->busy() && std::ranges::any_of(others, &ModelSlot::draining)) return;
  evict(*others.front(), slot);
}

void Supervisor::evict(ModelSlot& victim, const ModelSlot& newcomer) {
  if (victim.in(Phase::Leaving)) return;
  notice("Unloading {}{} to make room for {}", victim.spec().id, victim.busy() ? ", after its present requests," : "",
         newcomer.spec().id);
  ++totals_.evictions;
  victim.drain(next_id_);
  victim.advance();
}

Totals Supervisor::totals() const {
  Totals totals = totals_;
  for (const auto& [id, slot] : slots_) {
    if (slot.worker()) add_counts(totals.work, slot.worker()->stats);
  }
  return totals;
}

PoolBytes Supervisor::planned_bytes() const {
  PoolBytes sum;
  for (const auto& [id, slot] : slots_) {
    if (!slot.worker()) continue;
    for (const auto& [pool, bytes] : slot.worker()->plan.peaks) {
      if (pool != "disk") sum[pool] += bytes;
    }
  }
  return sum;
}

}  // namespace ferrule::workers
