#include "workers/worker_job.h"

#include <algorithm>
#include <utility>

#include "backend/open_device.h"
#include "check/first_use.h"
#include "checkpoint/output_files.h"
#include "ranks/group.h"

namespace ferrule::workers {
namespace {

namespace fs = std::filesystem;

// Copying this much adds seconds to a load. More could take minutes, and is what fills disks.
constexpr size_t kMostCopiedBytes = size_t{4} << 30;

// A change of the files is the cause of whatever else goes wrong meanwhile.
void reading(std::initializer_list<const FolderVersion*> versions, const std::function<void()>& work) {
  const auto check = [&] {
    for (const FolderVersion* version : versions) version->require_unchanged();
  };
  check();
  try {
    work();
  } catch (const Error&) {
    check();
    throw;
  }
  check();
}

bool has_room(const fs::path& folder, size_t bytes) {
  try {
    fs::create_directories(folder);
    const fs::path trial = os::File(folder / format_text("trial-{}", os::process_id()), os::File::Mode::Replace).path();
    fs::remove(trial);
    return bytes <= free_bytes_at(folder) / 4;
  } catch (const std::runtime_error&) {
    return false;
  }
}

DeviceInfo choose_device(const std::string& name, const PoolBytes& taken) {
  try {
    return open_device(name, 1, check::require_agreement)->info();
  } catch (const Error& error) {
    // Another worker runs there, so what is missing is the memory for a context.
    const std::string pool = full_device_name(name).value_or(name);
    if (pool != "cpu" && taken.contains(pool)) throw MemoryError(error.what(), 0, 0);
    throw;
  }
}

}  // namespace

WorkerJob::WorkerJob(ServeOptions options, const Setup& setup)
    : files_(setup.files), checks_bases_(!options.model.allow_other_base), taken_(setup.taken) {
  // The adapter's own folder is preferred, since other ranks and the prefix cache know it by that path.
  const FolderVersion& adapter = setup.variant.adapter;
  const bool takes_copy = !adapter.copy.empty() && adapter.changed_file();
  if (!takes_copy) own_adapter_ = adapter;
  reading({&files_, &own_adapter_}, [&] {
    for (const auto& [name, stamp] : files_.only(FolderVersion::Part::Weights).stamps) {
      if (!stamp.empty()) weights_.emplace_back(fs::path(files_.folder) / name);
    }
    plan(std::move(options), setup, takes_copy ? adapter.copy : adapter.folder);
  });
}

void WorkerJob::plan(ServeOptions options, const Setup& setup, const fs::path& adapter) {
  // These come before the plan, which then counts their memory.
  const fs::path folder = resolve_model(setup.model, ModelFiles::Description);
  const Variant& variant = setup.variant;
  ModelOptions& model = options.model;
  int64_t vocab_size = make_model(Config::read(folder / "config.json"))->vocab_size();
  if (!adapter.empty()) vocab_size = StoredAdapter::open(adapter).vocabulary().size_on(vocab_size);
  compilers_.emplace(TextOptions{folder, adapter, model.chat_template, model.allow_special_tokens}, vocab_size);

  model.model = setup.model;
  model.lora = adapter.string();
  if (!variant.quantize.empty()) model.precision = {model.precision.dtype, variant.quantize, variant.layers_only};
  const DeviceInfo device = choose_device(setup.device.empty() ? model.device : setup.device, setup.taken);
  model.device = device.name;
  model.max_memory.merge(device.name, device.memory_pool);
  for (const auto& [pool, bytes] : setup.taken) {
    if (const auto limit = model.max_memory.of(pool, device.uses_host_pool() || pool != kHostPool))
      limits_[pool] = *limit;
    model.max_memory.set_aside(pool, bytes);
  }

  // Each stage of a pipeline has a batch of its own.
  const int64_t stages =
      model.pipeline != nullptr ? model.pipeline->size() : std::max<int64_t>(1, std::ssize(model.described_nodes));
  if (options.max_sequences == 0) options.max_sequences = device.accelerator ? kGpuSequences : stages * kCpuSequences;
  // A GPU's own memory has no other use, so the cache may fill it. RAM has.
  if (options.cache_tokens == 0 && setup.alone && !device.uses_host_pool())
    options.cache_tokens = options.max_sequences * setup.context;
  options.longest_context = setup.context;
  options.adapter_rank = setup.adapter_rank;
  options.adapter_slots = setup.adapter_rank == 0 ? 0 : std::min(options.adapter_slots, options.max_sequences);
  job_.emplace(std::move(options));
}

Scheduler& WorkerJob::load() {
  size_t offloaded = 0;
  for (const PlacedBlocks& blocks : job_->plan().placement) offloaded += blocks.home == "disk" ? blocks.bytes : 0;
  Runtime& runtime = job_->runtime();
  if (offloaded > 0) {
    // Nothing writes to a snapshot of the hub.
    const bool copies = offloaded <= kMostCopiedBytes && hub_id_of(files_.folder).empty() &&
                        has_room(runtime.spill_folder(), offloaded);
    if (copies) runtime.source().copy_offloaded_weights();
    reads_weights_in_place_ = !copies;
  }
  for (const auto& [name, stamp] : own_adapter_.only(FolderVersion::Part::Weights).stamps) {
    if (reads_weights_in_place_ && !stamp.empty() && name != kAdapterConfigFile)
      weights_.emplace_back(fs::path(own_adapter_.folder) / name);
  }
  reading({&files_, &own_adapter_}, [&] { job_->load(); });
  return job_->load();
}

void WorkerJob::require_weights_intact() const {
  for (const os::WatchedFile& file : weights_) {
    if (file.was_written()) throw FilesChanged(file.path());
  }
}

void WorkerJob::check_offloaded_weights() const {
  if (reads_weights_in_place_) require_weights_intact();
}

void WorkerJob::add(uint64_t id, Order order) {
  Scheduler& scheduler = job_->load();
  if (order.adapter.folder.empty()) return scheduler.add(id, std::move(order.request));
  // A new adapter is compared with samples from the base's files, which must be the weights that are loaded.
  if (checks_bases_ && !checked_adapters_.contains(order.adapter.stamps)) require_weights_intact();
  try {
    order.adapter.read([&](const fs::path& folder) {
      scheduler.cancel(id);  // of a first attempt, during which the files changed
      order.request.adapter = folder.string();
      scheduler.add(id, order.request);
    });
  } catch (const FilesChanged&) {
    scheduler.cancel(id);
    throw;
  }
  checked_adapters_.insert(order.adapter.stamps);
}

MemoryPlan WorkerJob::whole_plan() const {
  MemoryPlan plan = job_->plan();
  for (PoolPlan& pool : plan.pools) {
    if (!taken_.contains(pool.name)) continue;
    pool.add("server and others", taken_.at(pool.name));
    pool.budget = pool.limited_by_flag ? limits_.at(pool.name) : pool.budget + taken_.at(pool.name);
  }
  return plan;
}

Planned WorkerJob::describe() const {
  const MemoryPlan plan = whole_plan();
  Planned planned{.device = plan.pools.front().device(),
                  .pool = plan.pools.front().name,
                  .context = job_->context(),
                  .cache_tokens = job_->cache_tokens(),
                  .max_sequences = job_->sequences(),
                  .cramped = job_->cramped(),
                  .ranks = plan.ranks};
  for (const PoolPlan& pool : job_->plan().pools) planned.peaks[pool.name] = pool.peak();
  for (const PoolPlan& pool : plan.pools) planned.budgets[pool.name] = pool.budget;
  try {
    if (!plan.fits()) plan.require_fit();
  } catch (const MemoryError& error) {
    planned.misfit = describe_failure(JobFailure::of(error));
  }
  return planned;
}

Failure describe_failure(const JobFailure& failure) {
  return {failure.message, failure.status == JobFailure::kDoesNotFit, failure.needed_bytes, failure.available_bytes};
}

}  // namespace ferrule::workers
