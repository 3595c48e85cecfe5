#include "engine/runtime.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "backend/open_device.h"
#include "core/error.h"
#include "placement/loader.h"
#include "train/run_folder.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMiB = size_t{1} << 20;
// The heap's growth while a job runs: batches, the tape, lists of calls, the report.
constexpr size_t kHostSlack = 16 * kMiB;
// What a GPU's libraries and driver come to hold in host memory as kernels load.
constexpr size_t kGpuHostLibraries = 512 * kMiB;

fs::path model_folder(const ModelOptions& options) {
  const bool weights = !options.plan_only && !options.random_weights;
  return resolve_model(options.model, weights ? ModelFiles::All : ModelFiles::Description, options.on_download);
}

ModelSource open_source(const fs::path& folder, const ModelOptions& options) {
  if (!fs::exists(folder / "config.json") && fs::exists(folder / ModelSource::kAdapterConfigFile)) {
    throw InputError("{} is an adapter; give it as --lora, and its base model as --model", options.model);
  }
  Config config = Config::read(folder / "config.json");
  const bool stored = fs::exists(folder / "model.safetensors") ||
                      (fs::exists(folder / "model.safetensors.index.json") && folder == options.model);
  std::optional<TensorFiles> weights;
  if (!options.random_weights && (stored || !options.plan_only)) weights = TensorFiles::open_model(folder);
  return {std::move(config), std::move(weights), options.dtype};
}

}  // namespace

Runtime::Runtime(ModelOptions options, std::optional<Config> config)
    : options_(std::move(options)),
      threads_(options_.threads > 0 ? static_cast<int>(options_.threads) : os::usable_cores()),
      device_(open_device(options_.device, threads_)),
      folder_(config ? fs::path() : model_folder(options_)),
      source_(config ? ModelSource(*std::move(config), std::nullopt, options_.dtype) : open_source(folder_, options_)) {
}

Config Runtime::generation_config() const {
  const fs::path path = folder_ / "generation_config.json";
  return !folder_.empty() && fs::exists(path) ? Config::read(path) : Config(Json::object(), path.string());
}

std::vector<int32_t> Runtime::stop_ids() const {
  const std::vector<int32_t> ids = generation_config().ids("eos_token_id");
  return ids.empty() ? source_.config().ids("eos_token_id") : ids;
}

void Runtime::open_adapter(std::optional<double> dropout) {
  if (options_.lora.empty()) return;
  const fs::path given = options_.lora;
  const bool names_file = fs::is_regular_file(given);
  if (names_file && given.filename() != ModelSource::kAdapterWeightsFile &&
      given.filename() != ModelSource::kAdapterConfigFile) {
    throw InputError("--lora {} is not a PEFT adapter; give the folder that holds {}", options_.lora,
                     ModelSource::kAdapterWeightsFile);
  }
  const fs::path folder = names_file ? fs::absolute(given).parent_path()
                                     : resolve_model(options_.lora, ModelFiles::All, options_.on_download);
  if (const auto newest = RunFolder::newest_checkpoint(folder);
      newest && !fs::exists(folder / ModelSource::kAdapterWeightsFile)) {
    throw InputError(
        "{} holds no finished adapter. Finish its run with --resume, or use --lora {}; a full fine-tune is given as "
        "--model",
        folder.string(), newest->string());
  }
  source_.open_adapter(folder, dropout);
}

PoolPlan Runtime::pool(const std::string& name, size_t used, size_t free) const {
  // Some memory is left for the system and for allocators' rounding.
  PoolPlan plan{.name = name, .budget = used + free - std::min(free / 32, 512 * kMiB)};
  const auto limit = options_.max_memory.of(name, name == device_->info().name);
  plan.limited_by_flag = limit && *limit <= plan.budget;
  if (plan.limited_by_flag) plan.budget = *limit;
  return plan;
}

MemoryPlan Runtime::measure(const std::function<void(Context&)>& rehearse, size_t graph_variants) {
  if (!baseline_) {
    os::trim_heap();
    baseline_ = {device_->used_bytes(), device_->available_bytes(), os::resident_memory(), os::available_memory()};
  }
  Workspace& counted = workspace_.emplace(*device_);
  Context context(counted, options_.compile);
  place_frozen(model().parameters(), counted, dtype());
  rehearse(context);

  const DeviceInfo& info = device_->info();
  MemoryPlan plan{.pools = {pool(info.name, baseline_->device_used, baseline_->device_free)}};
  for (const Arena& arena : counted.arenas()) plan.pools[0].add(arena.name(), arena.peak());
  const size_t graph_calls = context.stream().counted_graph_calls() * graph_variants;
  plan.pools[0].add("graphs", graph_calls * info.bytes_per_captured_kernel);
  plan.pools[0].add("program and data", baseline_->device_used + info.reserve_bytes);
  if (!info.host_memory) {
    plan.pools.push_back(pool("cpu", baseline_->host_used, baseline_->host_free));
    plan.pools[1].add("program and data", baseline_->host_used + kGpuHostLibraries);
    plan.pools[1].add("graphs", graph_calls * (sizeof(Kernel) + info.bytes_per_captured_kernel));
  }
  plan.pools.back().add("program and data", staging_bytes(info) + kHostSlack);
  return plan;
}

Context& Runtime::reserve() {
  workspace_ = Workspace::reserve(workspace_.value());
  place_frozen(model().parameters(), *workspace_, dtype());
  return context_.emplace(*workspace_, options_.compile);
}

size_t Runtime::peak_bytes() {
  peak_bytes_ = std::max(peak_bytes_, device_->info().host_memory ? os::peak_resident_memory() : device_->used_bytes());
  return peak_bytes_;
}

}  // namespace ferrule
