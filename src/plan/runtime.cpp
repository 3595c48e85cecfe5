#include "plan/runtime.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "backend/open_device.h"
#include "check/first_use.h"
#include "checkpoint/model_files.h"
#include "core/log.h"
#include "core/os_system.h"
#include "hub/hub_headers.h"
#include "placement/base_check.h"
#include "plan/config_settings.h"
#include "plan/speed_probe.h"
#include "plan/split_files.h"
#include "text/tokenizer.h"
#include "train/run_folder.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

Pools open_pools(ModelOptions& options, int threads) {
  std::unique_ptr<Device> first = open_device(options.device, threads, check::require_agreement);
  options.max_memory.merge(first->info().name, first->info().memory_pool);
  Pools pools(options.max_memory, options.compile, threads, options.ranks_on_machine);
  pools.add(std::move(first), true);
  if (pools.device().info().uses_host_pool()) return pools;
  for (int index = 0; options.all_gpus; ++index) {
    const std::string name = device_name(pools.device().info().backend(), index);
    try {
      if (name != pools.device().info().name) pools.add(open_device(name, threads, check::require_agreement), true);
    } catch (const InputError& error) {
      notice("--device-map auto stops at {}, since {}", name, error.what());
      break;
    }
  }
  pools.add(open_cpu_device(threads), false);
  return pools;
}

// Neighbouring layers with one home are named together, as in "layers 3 to 27".
std::vector<PlacedBlocks> describe(const Placement& placement, const std::vector<PoolPlan>& pools) {
  constexpr std::string_view kLayer = "layer ";
  std::vector<PlacedBlocks> placed;
  std::string first_layer;
  for (const Placement::Block& block : placement.blocks()) {
    const std::string home = block.home ? pools[*block.home].name : "disk";
    if (block.name.starts_with(kLayer) && !first_layer.empty() && placed.back().home == home) {
      placed.back().name = format_text("layers {} to {}", first_layer, block.name.substr(kLayer.size()));
      placed.back().bytes += block.bytes;
      continue;
    }
    first_layer = block.name.starts_with(kLayer) ? block.name.substr(kLayer.size()) : "";
    placed.push_back({block.name, home, block.bytes});
  }
  const auto [device, memory, disk] = placement.experts().shares();
  for (const auto& [home, bytes] :
       {std::pair{pools.front().name, device}, {std::string(kHostPool), memory}, {"disk", disk}}) {
    if (bytes > 0) placed.push_back({"experts", home, bytes});
  }
  return placed;
}

size_t free_disk_bytes(fs::path folder) {
  for (folder = fs::absolute(folder); !fs::exists(folder);) folder = folder.parent_path();
  return fs::space(folder).available;
}

fs::path model_folder(const ModelOptions& options) {
  const bool weights =
      !options.plan_only && !options.random_weights && options.config_file.empty() && !options.is_split();
  return resolve_model(options.model, weights ? ModelFiles::All : ModelFiles::Description, options.on_download);
}

std::shared_ptr<const StoredAdapter> open_stored_adapter(const ModelOptions& options) {
  if (options.lora.empty()) return nullptr;
  const fs::path path = fs::is_regular_file(options.lora)
                            ? fs::path(options.lora)
                            : resolve_model(options.lora, ModelFiles::All, options.on_download);
  if (const auto newest = RunFolder::newest_checkpoint(path); newest && !StoredAdapter::is_in(path)) {
    throw InputError(
        "{} holds no finished adapter. Finish its run with --resume, or use --lora {}; a full fine-tune is given as "
        "--model",
        path.string(), newest->string());
  }
  return std::make_shared<const StoredAdapter>(StoredAdapter::open(path));
}

std::optional<TensorFiles> open_weights(const fs::path& folder, const ModelOptions& options,
                                        const StoredAdapter* adapter) {
  if (options.pipeline != nullptr) return agree_on_weights(*options.pipeline, folder, options, adapter);
  if (options.random_weights || !options.config_file.empty()) return std::nullopt;
  if (!options.plan_only) return TensorFiles::open_model(folder);
  if (folder != options.model) return open_hub_headers(options.model, folder);
  // A folder that has only a config can be planned too.
  return first_weights_file(folder).empty() ? std::nullopt : std::optional(TensorFiles::open_model(folder));
}

// It fills in the quantization that the adapter was trained on.
ModelSource open_source(const fs::path& folder, ModelOptions& options, std::shared_ptr<const StoredAdapter> adapter) {
  if (!fs::exists(folder / "config.json") && fs::exists(folder / kAdapterConfigFile)) {
    throw InputError("{} is an adapter; give it as --lora, and its base model as --model", options.model);
  }
  const Config config =
      with_settings(Config::read(options.config_file.empty() ? folder / "config.json" : fs::path(options.config_file)),
                    options.settings);
  if (adapter && options.precision.quantize.empty()) {
    options.precision =
        options.precision.as_trained(adapter->record(), is_quantized_checkpoint(decoder_config(config).json()));
    if (options.precision.quantizes())
      notice("Quantizing as {}, which the adapter was trained on; --quantize overrides that",
             options.precision.quantize);
  }
  if (adapter && options.is_split() && !adapter->changes_base()) adapter = nullptr;
  std::optional<TensorFiles> weights = open_weights(folder, options, adapter.get());
  ModelSource source(config, std::move(weights), options.precision, options.seed, std::move(adapter),
                     options.may_lack_head);
  if (!options.config_file.empty()) source.draw_for_training();
  return source;
}

void check_same_vocabulary(const TextOptions& student_text, const fs::path& teacher_folder, int64_t student_size,
                           int64_t teacher_size) {
  constexpr const char* kCure = "distillation compares the two token by token, so choose a teacher of the same family";
  if (student_size != teacher_size)
    throw InputError("the teacher has a vocabulary of {} tokens, and the student one of {}; {}", teacher_size,
                     student_size, kCure);
  const std::shared_ptr<const Tokenizer> loaded = ModelText::load(student_text).tokenizer;
  const Tokenizer& student = *loaded;
  const Tokenizer teacher = Tokenizer::load(teacher_folder);
  for (int32_t id = 0; std::cmp_less(id, std::min(student.size(), teacher.size())); ++id) {
    if (student.bytes_of(id) == teacher.bytes_of(id)) continue;
    throw InputError("the teacher has another vocabulary: id {} is {} to it, and {} to the student; {}", id,
                     json_text(teacher.bytes_of(id)), json_text(student.bytes_of(id)), kCure);
  }
}

}  // namespace

Runtime::Runtime(ModelOptions options, std::optional<Config> config)
    : options_(std::move(options)),
      threads_(options_.threads > 0 ? static_cast<int>(options_.threads) : os::usable_cores()),
      pools_(open_pools(options_, threads_)),
      folder_(config ? fs::path() : model_folder(options_)),
      adapter_(open_stored_adapter(options_)),
      source_(config ? ModelSource(*config, std::nullopt, options_.precision, options_.seed, adapter_)
                     : open_source(folder_, options_, adapter_)) {
  if (!options_.precision.quantizes()) options_.precision.quantize.clear();
  if (options_.pipeline == nullptr) check_own_adapter();
}

void Runtime::check_base(const StoredAdapter& adapter) const {
  if (!options_.allow_other_base && can_read_weights()) ferrule::check_base(source_, adapter);
}

void Runtime::check_own_adapter() const {
  if (adapter_) check_base(*adapter_);
}

void Runtime::open_adapter() {
  if (!adapter_) return;
  if (options_.is_split() && std::ranges::max(adapter_->modules(), {}, &StoredAdapter::Module::experts).experts > 0)
    throw InputError("{} adapts routed experts, which a split model cannot; merge it with ferrule fuse", options_.lora);
  if (source_.stored_adapter() != nullptr) return source_.add_stored_adapter(adapter_->config());
  adapter_->check_fits(projections_of(model()));
  request_adapter_ = {fs::is_regular_file(options_.lora) ? options_.lora : adapter_->folder().string(),
                      adapter_->highest_rank()};
}

void Runtime::keep_only(LayerSpan layers) {
  if (model().kept() != layers) placements_.clear();
  model().keep_only(layers);
}

double Runtime::bytes_per_s(size_t sample_bytes) {
  if (bytes_per_s_ == 0) bytes_per_s_ = measure_bandwidth(device(), dtype(), sample_bytes);
  return bytes_per_s_;
}

ModelSource& Runtime::open_teacher(const std::string& model, const std::string& quantize) {
  ModelOptions options{.model = model,
                       .precision = {dtype(), quantize},
                       .seed = options_.seed + 1,
                       .random_weights = options_.random_weights,
                       .plan_only = options_.plan_only,
                       .on_download = options_.on_download};
  const fs::path folder = model_folder(options);
  teacher_.emplace(open_source(folder, options, nullptr));
  check_same_vocabulary(text_options(), folder, source_.model().vocab_size(), teacher_->model().vocab_size());
  return *teacher_;
}

// Not the folder for temporary files, which is often held in memory.
fs::path Runtime::spill_folder() const {
  return options_.offload_folder.empty() ? os::cache_folder() : fs::path(options_.offload_folder);
}

size_t Runtime::held_bytes(size_t home) const {
  size_t bytes = 0;
  for (const Placement& placement : placements_) bytes += placement.held_bytes(home);
  return bytes;
}

MemoryPlan Runtime::measure(std::vector<size_t> room, const DryRun& dry_run, size_t way) {
  const std::vector<Placement::Home> homes = pools_.count();
  for (Placement& placement : placements_) {
    placement.distribute(room);
    placement.place(homes);
    for (size_t home = 0; home < room.size(); ++home) room[home] -= std::min(room[home], placement.held_bytes(home));
  }
  const size_t graph_variants = dry_run(pools_.context(), way);
  MemoryPlan plan{.pools = pools_.plans(pools_.context().stream().counted_graph_calls() * graph_variants)};
  size_t spilled = 0;
  for (const Placement& placement : placements_) {
    for (PlacedBlocks& placed : describe(placement, plan.pools)) {
      if (&placement != &placements_.front()) placed.name.insert(0, "teacher's ");
      plan.placement.push_back(std::move(placed));
    }
    spilled += placement.spill_bytes();
  }
  if (spilled > 0) {
    plan.pools.push_back({.name = "disk",
                          .parts = {{"weights in " + spill_folder().string(), spilled}},
                          .budget = free_disk_bytes(spill_folder())});
  }
  return plan;
}

MemoryPlan Runtime::spread(const DryRun& dry_run, size_t way) {
  // With all blocks on disk, what is left of each pool is its room for them.
  MemoryPlan plan = measure({}, dry_run, way);
  std::vector<size_t> room;
  for (const PoolPlan& pool : plan.pools) {
    if (pool.name == "disk") continue;
    if (!pool.fits()) return plan;
    const bool allowed = options_.offload || room.empty() || pool.name != kHostPool;
    room.push_back(allowed ? pool.budget - pool.peak() : 0);
  }
  // Blocks bring scratch and graphs with them, so a pool that comes out too full gives some back.
  for (bool shrunk = true; shrunk;) {
    plan = measure(room, dry_run, way);
    shrunk = false;
    for (size_t home = 0; home < room.size(); ++home) {
      if (plan.pools[home].fits() || room[home] == 0) continue;
      const size_t held = held_bytes(home);
      room[home] = held - std::min(held, plan.pools[home].peak() - plan.pools[home].budget);
      shrunk = true;
    }
  }
  return plan;
}

Runtime::Choice Runtime::choose(size_t ways, const DryRun& dry_run, Spread spreading) {
  if (placements_.empty()) {
    placements_.emplace_back(source_, threads_);
    if (options_.approximate_experts) placements_.front().experts().approximate_misses();
    if (teacher_) placements_.emplace_back(*teacher_, threads_);
  }
  Choice resident;
  for (size_t way = 0; way < ways; ++way) {
    resident = {way, measure({SIZE_MAX}, dry_run, way)};
    if (resident.memory.fits()) return resident;
  }
  if (placements_.back().blocks().empty()) return resident;
  if (!options_.offload && !options_.is_split()) resident.memory.advice = "--offload auto, ";
  if (source_.quantization().empty()) resident.memory.advice += "--quantize affine4, ";
  if (spreading == Spread::Never || (!options_.offload && !options_.all_gpus)) return resident;

  Choice spread_out;
  for (size_t way = 0; way < ways; ++way) {
    spread_out = {way, spread(dry_run, way)};
    const bool uses_disk = std::ranges::count(spread_out.memory.placement, "disk", &PlacedBlocks::home) > 0;
    if (spread_out.memory.fits() && (options_.offload || !uses_disk)) return spread_out;
  }
  return options_.offload ? spread_out : resident;
}

Context& Runtime::reserve() {
  const std::vector<Placement::Home> homes = pools_.reserve();
  for (Placement& placement : placements_) placement.place(homes);
  return pools_.context();
}

void Runtime::load() {
  for (Placement& placement : placements_) placement.load(spill_folder());
}

size_t Runtime::peak_bytes() {
  peak_bytes_ = std::max(peak_bytes_, device().used_bytes());
  if (device().info().uses_host_pool()) peak_bytes_ = std::max(peak_bytes_, os::peak_resident_memory());
  return peak_bytes_;
}

}  // namespace ferrule
