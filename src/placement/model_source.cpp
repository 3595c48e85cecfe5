#include "placement/model_source.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "placement/loader.h"

namespace ferrule {
namespace {

bool same_values(const StoredTensor& a, const StoredTensor& b) {
  if (a.shape != b.shape) return false;
  constexpr int64_t kBlock = 1 << 16;
  std::vector<uint32_t> left(kBlock);
  std::vector<uint32_t> right(kBlock);
  for (int64_t first = 0; first < a.count(); first += kBlock) {
    const int64_t count = std::min(kBlock, a.count() - first);
    a.read(first, count, left.data(), a.float_dtype());
    b.read(first, count, right.data(), a.float_dtype());
    if (left != right) return false;
  }
  return true;
}

// Like transformers, keeps a stored head that differs from the embedding it is said to be tied to.
Config untie_if_needed(Config config, const std::optional<TensorFiles>& weights) {
  if (!weights || !config.flag("tie_word_embeddings", false)) return config;
  const StoredTensor* embedding = weights->find(Model::kEmbeddingName);
  const StoredTensor* head = weights->find(Model::kHeadName);
  if (embedding == nullptr || head == nullptr || same_values(*embedding, *head)) return config;
  notice("{} ties {} to the embedding, but the stored tensors differ; both are kept", config.origin(),
         Model::kHeadName);
  Json untied = config.json();
  untied["tie_word_embeddings"] = false;
  return {untied, config.origin()};
}

DType checkpoint_dtype(const Config& config, const std::optional<TensorFiles>& weights) {
  if (const StoredTensor* embedding = weights ? weights->find(Model::kEmbeddingName) : nullptr) {
    return embedding->float_dtype();
  }
  return parse_float_dtype(config.text("dtype", config.text("torch_dtype", "bfloat16")));
}

std::vector<std::string> leftovers(const TensorFiles& files, const std::vector<NamedTensor>& used) {
  std::set<std::string_view> names;
  for (const NamedTensor& tensor : used) names.insert(tensor.name);
  std::vector<std::string> unused;
  for (const StoredTensor& stored : files.tensors()) {
    if (!names.contains(stored.name)) unused.push_back(stored.name);
  }
  return unused;
}

// PEFT's rule for a list of target modules.
bool is_target(const std::string& module, const std::string& target) {
  return module == target || module.ends_with('.' + target);
}

}  // namespace

ModelSource::ModelSource(Config config, std::optional<TensorFiles> weights, std::optional<DType> dtype)
    : config_(untie_if_needed(std::move(config), weights)),
      weights_(std::move(weights)),
      model_(make_model(config_)),
      dtype_(dtype ? *dtype : checkpoint_dtype(config_, weights_)) {
  if (!weights_) return;
  const std::vector<NamedTensor> needed = tensors(false);
  check_stored(*weights_, needed,
               "the checkpoint in " + std::filesystem::path(config_.origin()).parent_path().string());
  std::vector<std::string> unused = leftovers(*weights_, needed);
  std::erase_if(unused, [](const auto& name) { return name == Model::kHeadName || name.ends_with(".inv_freq"); });
  if (!unused.empty()) {
    notice("The checkpoint has {} tensors that its config does not use, such as {}", unused.size(), unused.front());
  }
}

void ModelSource::open_adapter(const std::filesystem::path& folder, std::optional<double> dropout) {
  AdapterConfig& config = adapter_.emplace(AdapterConfig::read(folder / kAdapterConfigFile));
  config.dropout = dropout.value_or(config.dropout);
  const TensorFiles& files = adapter_weights_.emplace(TensorFiles::open_file(folder / kAdapterWeightsFile));
  const std::string origin = (folder / kAdapterWeightsFile).string();

  // A listed target must be stored, unless further settings narrow the list.
  const bool narrowed = std::ranges::any_of(config.kept, [](const auto& setting) {
    return setting.first == "layers_to_transform" || setting.first == "exclude_modules";
  });
  const auto choose = [&](const std::string& module) -> std::optional<LoraShape> {
    const bool listed = std::ranges::any_of(config.target_modules, [&](const auto& t) { return is_target(module, t); });
    const bool stored = files.find(lora_a_name(module)) != nullptr || files.find(lora_b_name(module)) != nullptr;
    if (!stored && (narrowed || !listed)) return std::nullopt;
    const int64_t rank = config.rank_for(module);
    return LoraShape{rank, static_cast<float>(config.scale_for(module, rank))};
  };
  model_->add_adapter(choose, static_cast<float>(config.dropout));

  const std::vector<NamedTensor> needed = tensors(true);
  check_stored(files, needed, origin);
  if (const auto unused = leftovers(files, needed); !unused.empty()) {
    throw InputError(
        "{}: the tensor {} fits no projection of this model. The adapter is for another model, or adapts "
        "the embedding or head, which is not supported",
        origin, unused.front());
  }
  if (needed.empty()) throw InputError("{} holds no LoRA tensors", origin);
}

void ModelSource::create_adapter(const AdapterConfig& config) {
  const std::vector<std::string> modules = model_->linear_modules();
  for (const std::string& target : config.target_modules) {
    if (std::ranges::none_of(modules, [&](const auto& module) { return is_target(module, target); })) {
      throw InputError("the target module '{}' is none of this model's projections, which have names such as {}",
                       target, modules.front());
    }
  }
  const auto choose = [&](const std::string& module) -> std::optional<LoraShape> {
    if (std::ranges::none_of(config.target_modules, [&](const auto& t) { return is_target(module, t); })) return {};
    return LoraShape{config.rank, static_cast<float>(config.scale_for(module, config.rank))};
  };
  model_->add_adapter(choose, static_cast<float>(config.dropout));
  adapter_ = config;
}

uint64_t ModelSource::fingerprint() const {
  uint64_t key = 0;
  for (const bool of_adapter : {false, true}) {
    const auto& files = of_adapter ? adapter_weights_ : weights_;
    if (!files) continue;
    for (const NamedTensor& tensor : tensors(of_adapter)) {
      const StoredTensor& stored = *files->find(tensor.name);
      std::vector<float> start(static_cast<size_t>(std::min<int64_t>(stored.count(), 1024)));
      stored.read(0, std::ssize(start), start.data(), DType::F32);
      for (const float value : start) key = random_bits(key, std::bit_cast<uint32_t>(value));
    }
  }
  return key;
}

void ModelSource::load(Device& device, uint64_t seed, int threads) const {
  const ValueSource initial = initial_values(seed, static_cast<float>(config_.number("initializer_range", 0.02)));
  load_tensors(device, tensors(false), weights_ ? stored_values(*weights_) : initial, threads);
  load_tensors(device, tensors(true), adapter_weights_ ? stored_values(*adapter_weights_) : initial, threads);
  for (const Parameter& parameter : model_->parameters()) {
    if (parameter.role == Parameter::Role::Constant) device.upload(parameter.weight.value, parameter.constant.data());
  }
}

std::vector<NamedTensor> ModelSource::tensors(bool of_adapter) const {
  std::vector<NamedTensor> all;
  for (const Parameter& parameter : model_->parameters()) {
    if (parameter.role == Parameter::Role::Constant || parameter.is_adapter() != of_adapter) continue;
    std::ranges::move(named_slices(parameter, parameter.trained ? parameter.master : parameter.weight.value),
                      std::back_inserter(all));
  }
  return all;
}

}  // namespace ferrule
