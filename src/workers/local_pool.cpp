#include "workers/local_pool.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/log.h"
#include "core/private_memory.h"
#include "core/stopwatch.h"
#include "workers/catalog.h"
#include "workers/status.h"
#include "workers/wire.h"
#include "workers/worker_process.h"

namespace ferrule::workers {
namespace {

using Kind = ServeError::Kind;
using Reload = Supervisor::Reload;
using std::chrono::milliseconds;

constexpr milliseconds kTickPeriod(50);
constexpr milliseconds kRefreshPeriod(1000);
constexpr double kScanSeconds = 5;
// An unload returns after this long at the latest, and goes on by itself.
constexpr milliseconds kUnloadPatience(3000);

// The supervisor, and the lock that every event takes.
struct Shared {
  explicit Shared(SupervisorOptions options) : supervisor(std::move(options)) {}

  std::mutex mutex;
  Supervisor supervisor;
  int64_t tickets = 0;
};

class PoolTicket final : public Ticket {
 public:
  // A ticket without orders waits for a load.
  PoolTicket(Shared& shared, std::string model, size_t orders)
      : shared_(shared), model_(std::move(model)), orders_(orders) {}

  ~PoolTicket() override {
    if (!held_) return;
    const std::scoped_lock lock(shared_.mutex);
    --shared_.tickets;
    try {
      shared_.supervisor.cancel(model_, first_, orders_);
    } catch (const std::exception& error) {
      notice("A request could not be cancelled: {}", error.what());
    }
  }

  const std::shared_ptr<Mailbox>& mailbox() const { return mailbox_; }
  // Under the lock, once the supervisor has the orders.
  void hold(uint64_t first) {
    first_ = first;
    held_ = true;
    ++shared_.tickets;
  }

  bool await_acceptance(Duration patience) override { return mailbox_->await_acceptance(patience); }
  std::vector<Update> next(Duration patience) override { return mailbox_->next(patience); }

  void cancel(size_t order) override {
    if (order >= orders_) return;
    const std::scoped_lock lock(shared_.mutex);
    shared_.supervisor.cancel(model_, first_ + order, 1);
    mailbox_->discard(order);
  }

 private:
  Shared& shared_;
  std::string model_;
  size_t orders_;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>(std::max<size_t>(orders_, 1));
  uint64_t first_ = 0;
  bool held_ = false;
};

bool given_has_variants(const Listing& listing) {
  const Found* given = listing.by_id(listing.given);
  return given != nullptr && listing.has_variants(*given);
}

// Of the worker for that model's versions.
ModelSpec spec_for(const Listing& listing, const ServedModel& model) {
  ModelSpec spec = listing.spec_of((model.adapter ? model.adapter : model.base)->found, model.base->found);
  spec.files = model.base->files();
  spec.base = model.base;
  spec.can_be_reloaded = model.can_be_reloaded;
  if (!spec.variant.adapter.folder.empty()) {
    spec.variant.adapter = model.adapter->files().only(FolderVersion::Part::Worker);
    spec.adapter = model.adapter;
  }
  return spec;
}

// The rank of an adapter that shares its worker with others, or else 0.
int64_t slot_rank(const std::shared_ptr<Version>& adapter) {
  return adapter && !adapter->found.changes_base ? adapter->found.rank : 0;
}

class ProcessPool final : public LocalPool {
 public:
  explicit ProcessPool(const PoolOptions& options)
      : max_tickets_(options.max_requests),
        host_budget_(
            std::min(options.serve.model.max_memory.of("cpu", options.serve.model.device == "cpu").value_or(SIZE_MAX),
                     os::resident_memory() + os::available_memory())),
        greeting_(encode(options.serve)),
        ranks_(options.ranks),
        catalog_(options.catalog, options.serve.model),
        shared_({.stall_seconds = options.stall_seconds,
                 .single_model = options.catalog.model_dirs.empty() && !given_has_variants(*catalog_.listing()),
                 .launch = [this](const std::string& model) { return launch(model); },
                 .server_bytes = os::private_memory}),
        downloads_([this](const auto& id, const auto& folder) { catalog_.add_download(id, folder); }),
        ticker_([this] { repeat(kTickPeriod, &ProcessPool::tick); }),
        scanner_([this] { repeat(kRefreshPeriod, &ProcessPool::look_at_folders); }) {
    catalog_.follow_loads([this] {
      const std::scoped_lock lock(shared_.mutex);
      return shared_.supervisor.versions_in_use();
    });
  }

  ~ProcessPool() override {
    close();
    std::unique_lock lock(shared_.mutex);
    changed_.wait(lock, [&] { return processes_.empty(); });
    ending_ = true;
    lock.unlock();
    ended_.notify_all();
    ticker_.join();
    scanner_.join();
  }

  std::shared_ptr<const ServedModel> find(const std::string& name) override {
    bool can_be_reloaded = true;
    const auto choose_base = [&](const Listing& listing, const Found& listed,
                                 const std::shared_ptr<Version>& adapter) -> std::shared_ptr<Version> {
      const std::string id = listing.spec_of(adapter ? adapter->found : listed).id;
      std::unique_lock lock(shared_.mutex);
      std::shared_ptr<Version> loaded = shared_.supervisor.version_of(id);
      if (!loaded) return nullptr;
      const ModelSpec spec = spec_for(listing, {.base = loaded, .adapter = adapter});
      const Reload reload = shared_.supervisor.reload_for(spec, slot_rank(adapter));
      lock.unlock();
      // A new worker can only load the weights that the folder has now.
      if (reload == Reload::None || !spec.files.only(FolderVersion::Part::Worker).changed_file()) return loaded;
      can_be_reloaded = reload == Reload::Needed;
      return can_be_reloaded ? nullptr : loaded;
    };
    const std::shared_ptr<ServedModel> model = catalog_.find(name, choose_base);
    model->can_be_reloaded = can_be_reloaded;
    return model;
  }

  std::unique_ptr<Ticket> submit(const ServedModel& model, std::vector<Order> orders) override {
    if (orders.empty()) throw ServeError(Kind::BadRequest, "there is nothing to compute");
    const ModelSpec spec = spec_for(*catalog_.listing(), model);
    const int64_t rank = slot_rank(model.adapter);
    if (rank > 0) {
      const FolderVersion adapter = model.adapter->files();
      for (Order& order : orders) {
        order.adapter = adapter;
        if (!order.grammar.empty()) order.base_text = spec.files.only(FolderVersion::Part::Text);
      }
    }
    auto ticket = std::make_unique<PoolTicket>(shared_, spec.id, orders.size());
    const std::scoped_lock lock(shared_.mutex);
    require_room();
    ticket->hold(shared_.supervisor.submit(spec, rank, ticket->mailbox(), std::move(orders)));
    return ticket;
  }

  std::unique_ptr<Ticket> load(const std::string& name) override { return await(name, ModelSlot::Phase::Loaded); }
  std::unique_ptr<Ticket> plan(const std::string& name) override { return await(name, ModelSlot::Phase::Loading); }

  bool unload(const std::string& name) override {
    std::unique_lock lock(shared_.mutex);
    std::string id = name;
    // A model whose folder is gone can still be unloaded.
    if (!shared_.supervisor.slots().contains(id)) {
      lock.unlock();
      const auto [listing, match] = catalog_.resolve(name);
      id = listing->spec_of(*match.model).id;
      lock.lock();
    }
    shared_.supervisor.unload(id);
    const auto slot = shared_.supervisor.slots().find(id);
    return slot == shared_.supervisor.slots().end() ||
           changed_.wait_for(lock, kUnloadPatience, [&] { return !slot->second.worker(); });
  }

  Json change_settings(const std::string& name, const Json& changes) override {
    const auto [before, match] = catalog_.resolve(name);
    const std::string& id = match.model->id;
    Json settings = catalog_.change_settings(id, changes);
    const std::scoped_lock lock(shared_.mutex);
    const std::shared_ptr<const Listing> listing = catalog_.listing();
    if (const Found* model = listing->by_id(id)) {
      const std::shared_ptr<Version> base = shared_.supervisor.version_of(listing->spec_of(*model).id);
      if (base) shared_.supervisor.configure(listing->spec_of(model->is_adapter ? *model : base->found, base->found));
    }
    return settings;
  }

  void add_adapter(const std::string& name, const std::string& folder, const std::string& base) override {
    catalog_.add_adapter(name, folder, base);
  }

  void download(const std::string& hub_id) override { downloads_.start(hub_id); }

  Json status() const override {
    watched_ = true;
    const std::shared_ptr<const Listing> listing = catalog_.listing();
    ServerFigures server{.ready = ready_,
                         .uptime_seconds = uptime_.seconds(),
                         .max_tickets = max_tickets_,
                         .resident_bytes = os::resident_memory(),
                         .host_budget = host_budget_,
                         .downloads = downloads_.list()};
    const std::scoped_lock lock(shared_.mutex);
    server.tickets = shared_.tickets;
    server.rejected = rejected_;
    return describe_status(*listing, shared_.supervisor, server);
  }

  bool ready() const override { return ready_; }

  void load_pinned() override {
    const std::shared_ptr<const Listing> listing = catalog_.listing();
    for (const Found& model : listing->models) {
      const bool given = model.id == listing->given;
      if (model.is_adapter || !(given || listing->spec_of(model).pinned)) continue;
      try {
        for (const auto ticket = load(model.id); !ticket->await_acceptance(kTickPeriod);) {
          if (os::stop_requested()) throw Interrupted("stopped while {} was loading", model.id);
        }
      } catch (const ServeError& error) {
        if (!given) notice("Going on without a pinned model: {}", error.what());
        if (given && error.kind != Kind::DoesNotFit) throw InputError("{}", error.what());
        if (given) throw MemoryError(error.what(), error.needed_bytes, error.available_bytes);
      }
    }
    ready_ = true;
  }

  void close() override {
    const std::scoped_lock lock(shared_.mutex);
    shared_.supervisor.close();
  }

 private:
  std::unique_ptr<Ticket> await(const std::string& name, ModelSlot::Phase phase) {
    // The tokenizer is read first, so that the worker's plan allows for its memory.
    const std::shared_ptr<const ServedModel> model = find(name);
    const ModelSpec spec = spec_for(*catalog_.listing(), *model);
    auto ticket = std::make_unique<PoolTicket>(shared_, spec.id, 0);
    const std::scoped_lock lock(shared_.mutex);
    require_room();
    shared_.supervisor.load(spec, ticket->mailbox(), phase);
    ticket->hold(0);
    return ticket;
  }

  void require_room() {
    if (shared_.tickets < max_tickets_) return;
    ++rejected_;
    throw ServeError(Kind::Overloaded, format_text("the server holds {} requests, its limit; try again shortly, or "
                                                   "raise --max-queued-requests",
                                                   max_tickets_));
  }

  std::shared_ptr<WorkerLink> launch(const std::string& model) {
    const auto on_report = [this, model](Report report) {
      const std::scoped_lock lock(shared_.mutex);
      shared_.supervisor.receive(model, std::move(report));
    };
    const auto on_end = [this, model](const std::string& how) {
      const std::scoped_lock lock(shared_.mutex);
      shared_.supervisor.worker_ended(model, how);
      changed_.notify_all();
    };
    // A host that is wrong from the start is the user's to mend. Later, the service goes on without it.
    const bool may_drop_hosts = std::exchange(launched_, true);
    const auto start = [&] {
      return ranks_.ranks.empty() ? start_worker_process() : start_worker_ranks(ranks_, may_drop_hosts);
    };
    processes_.reserve(processes_.size() + 1);
    return processes_.emplace_back(
        std::make_shared<WorkerProcess>(start, greeting_, WorkerProcess::Listener{on_report, on_end}));
  }

  void repeat(milliseconds period, void (ProcessPool::*task)()) noexcept {
    for (;;) {
      if (std::unique_lock lock(shared_.mutex); ended_.wait_for(lock, period, [&] { return ending_; })) return;
      try {
        (this->*task)();
      } catch (const std::exception& error) {
        notice("{}", error.what());
      }
    }
  }

  void tick() {
    const std::scoped_lock lock(shared_.mutex);
    shared_.supervisor.tick(since_tick_.lap());
    if (std::erase_if(processes_, [](const auto& process) { return process->done(); }) > 0) changed_.notify_all();
  }

  void look_at_folders() {
    catalog_.refresh_adapters();
    // So that new folders show in the lists of models, while a server that nobody asks scans none.
    if (since_scan_.seconds() < kScanSeconds) return;
    since_scan_.lap();
    if (watched_.exchange(false)) catalog_.rescan();
  }

  const int64_t max_tickets_;
  const size_t host_budget_;
  const std::string greeting_;
  const Assignment ranks_;
  const Stopwatch uptime_;
  Catalog catalog_;
  std::atomic<bool> ready_ = false;
  mutable std::atomic<bool> watched_ = false;
  Stopwatch since_scan_;

  mutable Shared shared_;  // its lock also guards what follows
  std::vector<std::shared_ptr<WorkerProcess>> processes_;
  int64_t rejected_ = 0;
  bool launched_ = false;
  Stopwatch since_tick_;
  bool ending_ = false;
  std::condition_variable changed_;
  std::condition_variable ended_;

  Downloads downloads_;
  std::thread ticker_;
  std::thread scanner_;
};

}  // namespace

std::unique_ptr<LocalPool> LocalPool::open(const PoolOptions& options) {
  return std::make_unique<ProcessPool>(options);
}

}  // namespace ferrule::workers
