#include "plan/split_files.h"

#include <nlohmann/json.hpp>

#include "checkpoint/shards.h"
#include "hub/hub_headers.h"
#include "ranks/group.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

struct Opening {
  std::string config;
  std::string hub_id;  // with its commit
  bool has_weights = false;
  Precision precision;
  uint64_t seed = 0;
  bool may_lack_head = false;
  std::string adapter;  // set if all ranks load it

  void fields(auto& io) { io(config, hub_id, has_weights, precision, seed, may_lack_head, adapter); }
};

bool can_download(const fs::path& folder) { return !hub_id_of(folder).empty() && hub_is_allowed(); }

void check_same_config(const Json& first, const Config& own) {
  for (const Json* one : {&first, &own.json()}) {
    for (const auto& [key, value] : one->items()) {
      if (key == "_name_or_path" || key == "transformers_version") continue;
      // Not ordered_json, to which the order of keys matters.
      if (nlohmann::json(first.value(key, Json())) != nlohmann::json(own.json().value(key, Json())))
        throw InputError("it has another model than rank 0: {} differs in {}", own.origin(), key);
    }
  }
}

std::vector<Shard> gather_shards(Group& group, const fs::path& folder, const std::optional<TensorFiles>& on_hub) {
  const std::set<std::string> names = weight_files(folder);
  group.send_to_all(std::vector(names.begin(), names.end()));
  std::map<std::string, std::pair<Shard, int>> known;  // with the first rank that has it
  for (int rank = 0; rank < group.size(); ++rank) {
    for (Shard& shard :
         rank == 0 ? list_shards(folder, names) : group.receive<std::vector<Shard>>(rank, Group::Wait::Stoppable)) {
      const auto& [first, holder] = known.try_emplace(shard.name, shard, rank).first->second;
      if (first.sample == shard.sample && first.tensors == shard.tensors) continue;
      throw InputError("{} has other weights than {}: their copies of {} differ", group.name_of(rank),
                       group.name_of(holder), shard.name);
    }
  }
  std::vector<Shard> shards;
  for (const std::string& name : names) {
    if (!known.contains(name) && !on_hub)
      throw InputError("no rank has the file {}, which the model in {} needs", name, folder.string());
    shards.push_back(known.contains(name) ? std::move(known[name].first) : on_hub->list(name));
  }
  return shards;
}

}  // namespace

std::optional<Config> adopt_model(Group& group, ModelOptions& options) {
  const auto opening = group.receive<Opening>(0, Group::Wait::Idle);
  options.precision = opening.precision;
  options.seed = opening.seed;
  options.may_lack_head = opening.may_lack_head;
  options.lora = opening.adapter;
  if (!options.lora.empty() && !fs::exists(options.lora))
    throw InputError("it lacks {}, an adapter that changes the embedding, the head or whole weights; copy it there",
                     options.lora);
  options.random_weights = !opening.has_weights;
  const Json config = parse_json(opening.config, "rank 0's config.json");
  if (!opening.has_weights) return Config(config, "rank 0's config.json");
  if (!fs::is_directory(options.model)) {
    if (opening.hub_id.empty())
      throw InputError("it has no folder {}; copy the model there, or give its own as model=DIR in a --hostfile",
                       options.model);
    options.model = resolve_model(opening.hub_id, ModelFiles::Description);
  }
  check_same_config(config, Config::read(fs::path(options.model) / "config.json"));
  return std::nullopt;
}

std::optional<TensorFiles> agree_on_weights(Group& group, const fs::path& folder, const ModelOptions& options,
                                            const StoredAdapter* adapter) {
  if (!group.leads()) {
    const auto names = group.receive<std::vector<std::string>>(0);
    group.send(0, list_shards(folder, {names.begin(), names.end()}));
    return TensorFiles::open_listed(group.receive<std::vector<Shard>>(0));
  }
  std::optional<TensorFiles> on_hub;
  if (!options.random_weights && can_download(folder)) on_hub = open_hub_headers(hub_id_of(folder), folder);
  const bool only_config =
      !on_hub && weight_files(folder).size() == 1 && !fs::exists(folder / *weight_files(folder).begin());
  const bool has_weights = !options.random_weights && !(options.plan_only && only_config);
  const fs::path adapter_path = adapter == nullptr                  ? fs::path()
                                : fs::is_regular_file(options.lora) ? fs::absolute(options.lora)
                                                                    : fs::absolute(adapter->folder());
  group.send_to_all(Opening{json_text(Config::read(folder / "config.json").json()), hub_id_of(folder), has_weights,
                            options.precision, options.seed, options.may_lack_head, adapter_path.string()});
  if (!has_weights) return std::nullopt;
  const std::vector<Shard> shards = gather_shards(group, folder, on_hub);
  group.send_to_all(shards);
  return TensorFiles::open_listed(shards);
}

std::vector<std::string> lacking_files(Runtime& runtime) {
  const Model& model = runtime.model();
  std::vector<std::string> lacking(model.layer_count());
  if (runtime.options().pipeline == nullptr || can_download(runtime.folder())) return lacking;
  for (const Parameter& parameter : model.parameters()) {
    if (!model.keeps(parameter)) continue;
    const size_t layer = parameter.owner.layer_index().value_or(model.kept().first == 0 ? 0 : lacking.size() - 1);
    for (const std::string& shard : runtime.source().shards_for(parameter)) {
      if (!fs::exists(runtime.folder() / shard)) lacking[layer] = shard;
    }
  }
  return lacking;
}

void attach_own_files(Runtime& runtime) {
  std::set<std::string> needed;
  for (const Parameter& parameter : runtime.model().parameters()) {
    if (runtime.model().keeps(parameter)) needed.merge(runtime.source().shards_for(parameter));
  }
  for (const std::string& shard : needed) {
    if (can_download(runtime.folder())) download_file(runtime.folder(), shard, runtime.options().on_download);
    runtime.source().attach_shard(runtime.folder(), shard);
  }
}

}  // namespace ferrule
