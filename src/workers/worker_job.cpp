#include "workers/worker_job.h"

#include <algorithm>
#include <utility>

#include "backend/open_device.h"
#include "ranks/group.h"

namespace ferrule::pool {
namespace {

std::string choose_device(const std::string& name, const PoolBytes& taken) {
  try {
    return open_device(name, 1)->info().name;
  } catch (const Error& error) {
    // Another worker runs there, so what is missing is the memory for a context.
    if (name != "cpu" && taken.contains(name)) throw MemoryError(error.what(), 0, 0);
    throw;
  }
}

}  // namespace

WorkerJob::WorkerJob(ServeOptions options, const Setup& setup) : taken_(setup.taken) {
  // These come before the plan, which then counts their memory.
  const std::filesystem::path folder = resolve_model(setup.model, ModelFiles::Description);
  const Variant& variant = setup.variant;
  ModelOptions& model = options.model;
  int64_t vocab_size = make_model(Config::read(folder / "config.json"))->vocab_size();
  if (!variant.adapter.empty()) vocab_size = StoredAdapter::open(variant.adapter).vocabulary().size_on(vocab_size);
  compilers_.emplace(TextOptions{folder, variant.adapter, model.chat_template, model.allow_special_tokens}, vocab_size);

  model.model = setup.model;
  model.lora = variant.adapter;
  if (!variant.quantize.empty()) model.precision = {model.precision.dtype, variant.quantize, variant.layers_only};
  model.device = choose_device(setup.device.empty() ? model.device : setup.device, setup.taken);
  const bool on_cpu = model.device == "cpu";
  for (const auto& [pool, bytes] : setup.taken) {
    if (const auto limit = model.max_memory.of(pool, on_cpu || pool != "cpu")) {
      limits_[pool] = *limit;
      model.max_memory.by_pool()[pool] = *limit - std::min(*limit, bytes);
    }
  }

  // Each stage of a pipeline has a batch of its own.
  const int64_t stages =
      model.pipeline != nullptr ? model.pipeline->size() : std::max<int64_t>(1, std::ssize(model.described_nodes));
  if (options.max_sequences == 0) options.max_sequences = on_cpu ? stages * kCpuSequences : kGpuSequences;
  if (options.cache_tokens == 0 && setup.alone && !on_cpu) options.cache_tokens = options.max_sequences * setup.context;
  options.longest_context = setup.context;
  options.adapter_rank = setup.adapter_rank;
  options.adapter_slots = setup.adapter_rank == 0 ? 0 : std::min(options.adapter_slots, options.max_sequences);
  max_sequences_ = options.max_sequences;
  job_.emplace(std::move(options));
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
  Planned planned{.device = plan.pools.front().name,
                  .context = job_->context(),
                  .cache_tokens = job_->cache_tokens(),
                  .max_sequences = max_sequences_,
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

}  // namespace ferrule::pool
