#include "checkpoint/adapter/stored_adapter.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "checkpoint/adapter/expert_adapter.h"
#include "checkpoint/expert_names.h"
#include "checkpoint/model_files.h"
#include "checkpoint/stored_names.h"
#include "core/error.h"
#include "core/json.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;
using Module = StoredAdapter::Module;

// How a tool names and lays out its tensors.
struct Layout {
  std::string_view tool;
  const char* file;
  std::string_view prefix;
  std::string_view a_suffix;
  std::string_view b_suffix;
};

constexpr Layout kPeft = {"PEFT", kPeftAdapterFile, kPeftPrefix, ".lora_A.weight", ".lora_B.weight"};
constexpr Layout kPeftEmbedding = {"PEFT", kPeftAdapterFile, kPeftPrefix, ".lora_embedding_A", ".lora_embedding_B"};
constexpr Layout kMlx = {"mlx-lm", kMlxAdapterFile, "", ".lora_a", ".lora_b"};
constexpr Layout kPmetal = {"pMetal", kPmetalAdapterFile, "", ".lora_a", ".lora_b"};

constexpr std::string_view kLayers = "model.layers.";

bool is_pickle(const fs::path& path) {
  return std::ranges::count(std::array{".bin", ".pt", ".pth", ".ckpt", ".pkl"}, path.extension().string()) > 0;
}

[[noreturn]] void refuse_pickle(const fs::path& path) {
  throw InputError(
      "{} is in PyTorch's pickle format, which is not supported; load it in PEFT and save it again with "
      "safe_serialization=True",
      path.string());
}

fs::path find_config(const fs::path& folder) {
  if (is_present(folder / kAdapterConfigFile)) return folder / kAdapterConfigFile;
  // pMetal keeps one config for a run, above its checkpoints/step_N.
  if (is_present(folder / kPmetalAdapterFile) && is_present(folder / ".." / ".." / "checkpoints") &&
      is_present(folder / ".." / ".." / kAdapterConfigFile)) {
    return folder / ".." / ".." / kAdapterConfigFile;
  }
  throw InputError("{} has no {}, so it is not an adapter of PEFT, mlx-lm or pMetal{}", folder.string(),
                   kAdapterConfigFile, is_present(folder / "config.json") ? "; give a whole model as --model" : "");
}

const Json* field(const Json& object, const char* key) {
  const auto entry = object.find(key);
  return entry == object.end() || entry->is_null() ? nullptr : &*entry;
}

const Layout& layout_of(const Json& settings) {
  if (field(settings, "peft_type") != nullptr) return kPeft;
  if (settings.contains("lora_parameters") || settings.contains("fine_tune_type")) return kMlx;
  if (settings.contains("alpha")) return kPmetal;
  throw InputError("it has none of PEFT's 'peft_type', mlx-lm's 'lora_parameters' and pMetal's 'alpha'");
}

double number(const Json& object, const char* key) {
  const Json* value = field(object, key);
  if (value == nullptr) throw InputError("'{}' is missing", key);
  if (!value->is_number()) throw InputError("'{}' must be a number, not {}", key, json_text(*value).substr(0, 60));
  return value->get<double>();
}

int64_t rank_in(const Json& object, const char* key) {
  const double rank = number(object, key);
  if (rank < 1 || rank > 0x1p20 || rank != std::floor(rank)) {
    throw InputError("'{}' must be a whole number from 1 to {}, not {}", key, 1 << 20, rank);
  }
  return static_cast<int64_t>(rank);
}

bool flag(const Json& object, const char* key) {
  const Json* value = field(object, key);
  if (value != nullptr && !value->is_boolean()) throw InputError("'{}' must be true or false", key);
  return value != nullptr && value->get<bool>();
}

std::string text(const Json& object, const char* key) {
  const Json* value = field(object, key);
  return value != nullptr && value->is_string() ? value->get<std::string>() : "";
}

AdapterConfig mlx_config(const Json& settings) {
  if (const Json* type = field(settings, "fine_tune_type"); type != nullptr && *type != "lora") {
    throw InputError(
        "fine_tune_type = {} is not supported, only plain LoRA is; run mlx_lm.fuse and give its output "
        "as --model",
        json_text(*type).substr(0, 60));
  }
  if (flag(settings, "use_dora")) throw InputError("use_dora is not supported; run mlx_lm.fuse and use its output");
  const Json* lora = field(settings, "lora_parameters");
  if (lora == nullptr || !lora->is_object()) throw InputError("'lora_parameters' must be an object");
  AdapterConfig config{.base_model = text(settings, "model"), .rank = rank_in(*lora, "rank")};
  config.alpha = number(*lora, "scale") * static_cast<double>(config.rank);
  if (field(*lora, "dropout") != nullptr) config.dropout = number(*lora, "dropout");
  if (config.dropout < 0 || config.dropout >= 1) throw InputError("'dropout' must be at least 0 and below 1");
  return config;
}

AdapterConfig pmetal_config(const Json& settings) {
  if (flag(settings, "use_dora")) throw InputError("use_dora is not supported; run pmetal fuse and use its output");
  return {.base_model = text(settings, "base_model"),
          .rank = rank_in(settings, "r"),
          .alpha = number(settings, "alpha"),
          .rslora = flag(settings, "use_rslora")};
}

// The module that the tensor is the A or B of.
std::optional<std::string> module_of(std::string_view tensor, const Layout& layout, std::string_view suffix) {
  if (tensor.size() <= layout.prefix.size() + suffix.size() || !tensor.starts_with(layout.prefix) ||
      !tensor.ends_with(suffix)) {
    return std::nullopt;
  }
  const std::string name(tensor.substr(layout.prefix.size(), tensor.size() - layout.prefix.size() - suffix.size()));
  return &layout == &kPmetal && name.starts_with("layers.") ? "model." + name : name;
}

void refuse_other_methods(const std::string& tensor, const Layout& layout) {
  const auto has = [&](const char* part) { return tensor.find(part) != std::string::npos; };
  if (has("magnitude") || tensor.ends_with(".m")) {
    throw InputError(
        "the tensor {} is DoRA's, and only plain LoRA is supported; merge the adapter into its model with "
        "{} and give that as --model",
        tensor, layout.tool);
  }
}

void measure(Module& module, const Layout& layout) {
  if (module.a == nullptr || module.b == nullptr) {
    const std::string& present = (module.a != nullptr ? module.a : module.b)->name;
    throw InputError("it lacks the tensor {}{}, so it is incomplete; save or download it again",
                     present.substr(0, present.size() - layout.a_suffix.size()),
                     module.a == nullptr ? layout.a_suffix : layout.b_suffix);
  }
  std::span<const int64_t> a = module.a->shape;
  std::span<const int64_t> b = module.b->shape;
  // mlx-lm stacks the matrices of experts, and transposes all others.
  if (&layout == &kMlx && a.size() == 3 && b.size() == 3 && a[0] == b[0] && ExpertModule::parse_mlx(module.name)) {
    module.experts = a[0];
    a = a.subspan(1);
    b = b.subspan(1);
  } else if (&layout == &kMlx && ExpertModule::parse_mlx(module.name)) {
    throw InputError("the tensors {} {} and {} {} do not stack the same experts", module.a->name, shape_text(a),
                     module.b->name, shape_text(b));
  }
  const size_t row = &layout == &kMlx && module.experts == 0 ? 1 : 0;
  if (a.size() != 2 || b.size() != 2 || a[row] != b[1 - row] || module.a->count() == 0 || module.b->count() == 0) {
    throw InputError("the tensors {} {} and {} {} are not two matrices of the same rank", module.a->name, shape_text(a),
                     module.b->name, shape_text(b));
  }
  module.rank = a[row];
  module.inputs = a[1 - row];
  module.outputs = b[row];
}

// What is no matrix of LoRA goes to `saved`.
std::vector<Module> pair_up(const TensorFiles& files, const Layout& layout, const AdapterConfig& config,
                            SavedWeights& saved) {
  const auto names_for = [&](const std::string& name) -> const Layout& {
    return &layout == &kPeft && name.find(kEmbeddingModule) != std::string::npos ? kPeftEmbedding : layout;
  };
  std::map<std::string, Module> pairs;
  for (const StoredTensor& tensor : files.tensors()) {
    refuse_other_methods(tensor.name, layout);
    const auto a_of = module_of(tensor.name, layout, names_for(tensor.name).a_suffix);
    const auto name = a_of ? a_of : module_of(tensor.name, layout, names_for(tensor.name).b_suffix);
    if (!name && &layout == &kPeft && saved.take(tensor, config)) continue;
    if (!name) {
      throw InputError(
          "the tensor {} is no part of plain LoRA as {} saves it, with names that end in {} and {}; merge "
          "the adapter into its model with {} and give that as --model",
          tensor.name, layout.tool, layout.a_suffix, layout.b_suffix, layout.tool);
    }
    const StoredTensor*& place = a_of ? pairs[*name].a : pairs[*name].b;
    if (place != nullptr) throw InputError("the tensors {} and {} are for the same module", place->name, tensor.name);
    place = &tensor;
  }
  std::vector<Module> modules;
  for (auto& [name, module] : pairs) {
    module.name = name;
    measure(module, names_for(name));
    modules.push_back(std::move(module));
  }
  return modules;
}

// pMetal saves a row of zeros for each projection that it did not train.
bool is_placeholder(const Module& module) {
  if (module.rank != 1) return false;
  std::array<float, 1024> values{};
  for (int64_t first = 0; first < module.inputs; first += std::ssize(values)) {
    module.a->read(first, std::min<int64_t>(std::ssize(values), module.inputs - first), values.data(), DType::F32);
    if (std::ranges::any_of(values, [](float value) { return value != 0; })) return false;
  }
  return true;
}

// PEFT's targets for exactly these modules: short names and layers where those say the same, else the full names.
void name_targets(const std::vector<Module>& modules, bool every_layer, AdapterConfig& config) {
  std::set<std::string> leaves;
  std::set<int> layers;
  bool regular = true;
  for (const Module& module : modules) {
    const std::string_view name = module.name;
    int layer = 0;
    regular = regular && name.starts_with(kLayers) && std::ranges::count(name, '.') == 4 &&
              std::from_chars(name.data() + kLayers.size(), name.data() + name.size(), layer).ec == std::errc();
    layers.insert(layer);
    leaves.emplace(name.substr(name.rfind('.') + 1));
  }
  if (!regular || leaves.size() * layers.size() != modules.size()) {
    for (const Module& module : modules) config.target_modules.push_back(module.name);
    return;
  }
  config.target_modules.assign(leaves.begin(), leaves.end());
  if (!every_layer) config.kept.emplace_back("layers_to_transform", json_text(Json(layers)));
}

void read_rows(const StoredTensor& tensor, bool transposed, int64_t first_row, int64_t rows, float* target) {
  if (!transposed) {
    tensor.read(first_row * tensor.shape[1], rows * tensor.shape[1], target, DType::F32);
    return;
  }
  std::vector<float> values(static_cast<size_t>(tensor.count()));
  tensor.read(0, tensor.count(), values.data(), DType::F32);
  const int64_t cols = tensor.shape[0];
  for (int64_t col = 0; col < cols; ++col) {
    for (int64_t row = 0; row < rows; ++row) target[row * cols + col] = values[col * tensor.shape[1] + first_row + row];
  }
}

void check_tables(const SavedWeights& saved, const AdapterConfig& config) {
  for (const std::string module : {kEmbeddingModule, kHeadModule}) {
    for (const auto* kind : {&saved.trained, &saved.frozen}) {
      const auto table = kind->find(module + ".weight");
      if (table != kind->end() && (table->second->shape.size() != 2 || table->second->count() == 0))
        throw InputError("the tensor {} {} is no matrix", table->second->name, shape_text(table->second->shape));
    }
  }
  for (const auto& [module, rows] : saved.token_rows) {
    const bool own_tokens = module == kHeadModule && !config.head_tokens.empty();
    const int64_t tokens = std::ssize(own_tokens ? config.head_tokens : config.embedding_tokens);
    if (rows->shape.size() == 2 && rows->shape[0] == tokens) continue;
    throw InputError("the tensor {} has shape {}, but trainable_token_indices lists {} tokens for it", rows->name,
                     shape_text(rows->shape), tokens);
  }
}

// Names the tensors as in a model that has only the decoder. Returns how many lay in a vision tower, and were dropped.
size_t take_declared_names(TensorFiles& files, const StoredNames& names, std::string_view prefix) {
  const size_t before = files.tensors().size();
  files.rename([&](const std::string& name) {
    if (!name.starts_with(prefix)) return name;
    const std::string own = name.substr(prefix.size());
    return is_in_vision_tower(own) ? std::string() : std::string(prefix) + names.declared(own).value_or(own);
  });
  return before - files.tensors().size();
}

template <class Step>
auto blaming(const fs::path& file, Step step) {
  try {
    return step();
  } catch (const InputError& error) {
    throw InputError("{}: {}", file.string(), error.what());
  }
}

}  // namespace

bool StoredAdapter::is_in(const fs::path& folder) { return is_present(folder / kAdapterConfigFile); }

StoredAdapter StoredAdapter::open(const fs::path& folder_or_weights_file) {
  const fs::path& given = folder_or_weights_file;
  if (!is_present(given)) throw InputError("there is no adapter at {}", given.string());
  std::error_code ignored;
  const bool is_folder = fs::is_directory(given, ignored);
  if (!is_folder && is_pickle(given)) refuse_pickle(given);
  const fs::path folder = is_folder ? given : given.has_parent_path() ? given.parent_path() : ".";

  const fs::path config_file = find_config(folder);
  const Json settings = read_json_file(config_file);
  const Layout& layout = *blaming(config_file, [&] { return &layout_of(settings); });
  StoredAdapter adapter;
  adapter.transposed_ = &layout == &kMlx;
  if (&layout == &kPeft) {
    adapter.config_ = AdapterConfig::read(config_file);
  } else {
    adapter.config_ = blaming(config_file, [&] { return (&layout == &kMlx ? mlx_config : pmetal_config)(settings); });
  }

  const fs::path weights = is_folder || given.filename() == kAdapterConfigFile ? folder / layout.file : given;
  if (!is_present(weights)) {
    if (is_present(folder / "adapter_model.bin")) refuse_pickle(folder / "adapter_model.bin");
    throw InputError("{} has {}'s {} but not its {}; if the weights have another name, give that file", folder.string(),
                     layout.tool, kAdapterConfigFile, layout.file);
  }
  adapter.origin_ = weights.string();
  adapter.folder_ = folder;
  adapter.files_ = TensorFiles::open_file(weights);
  const StoredNames names = adapter.names_ = StoredNames::of_adapter(adapter.files_, layout.prefix);
  if (!names.is_plain()) {
    adapter.vision_tensors_ = take_declared_names(adapter.files_, names, layout.prefix);
    adapter.config_.rename_saved_modules(names);
  }
  adapter.modules_ = blaming(weights, [&] { return pair_up(adapter.files_, layout, adapter.config_, adapter.saved_); });
  adapter.record_ = blaming(weights, [&] { return AdapterRecord::read(adapter.files_.metadata()); });
  blaming(weights, [&] { check_tables(adapter.saved_, adapter.config_); });
  for (const StoredTensor& tensor : adapter.files_.tensors()) tensor.float_dtype();
  if (&layout == &kPmetal) std::erase_if(adapter.modules_, is_placeholder);
  if (adapter.modules_.empty()) throw InputError("{} holds no LoRA tensors", adapter.origin_);

  if (&layout == &kPeft) blaming(weights, [&] { name_fused_experts(adapter.modules_, adapter.config_, names); });
  for (Module& module : adapter.modules_) {
    module.scale = blaming(weights, [&] { return adapter.config_.scale_for(names.stored(module.name), module.rank); });
    if (!(std::abs(module.scale) < 1e30)) {
      throw InputError("{}: the scale {} is out of range", config_file.string(), module.scale);
    }
  }
  const bool fused = blaming(weights, [&] { return fuse_experts(adapter.modules_, &layout == &kMlx); });
  // Lists and patterns that were written for other names would no longer pick the same modules.
  if (fused || (!names.is_plain() && &layout == &kPeft) ||
      (adapter.config_.target_parameters.empty() && std::ranges::any_of(adapter.modules_, is_router, &Module::name))) {
    target_exactly(adapter.modules_, adapter.config_);
  } else if (&layout != &kPeft) {
    name_targets(adapter.modules_, &layout == &kPmetal, adapter.config_);
  }
  // In mlx-lm a tied head is the embedding itself, with its LoRA.
  if (&layout == &kMlx) adapter.config_.ties_tables = adapter.find(kEmbeddingModule) != nullptr;
  return adapter;
}

const Module* StoredAdapter::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(modules_, name, std::less(), &Module::name);
  return found != modules_.end() && found->name == name ? &*found : nullptr;
}

bool StoredAdapter::changes_base() const {
  return !saved_.tensors.empty() || !config_.embedding_tokens.empty() || !config_.head_tokens.empty() ||
         std::ranges::any_of(modules_, is_table, &Module::name);
}

StoredAdapter::Vocabulary StoredAdapter::vocabulary() const {
  Vocabulary vocabulary;
  for (const auto* kind : {&saved_.frozen, &saved_.trained}) {
    for (const std::string module : {kEmbeddingModule, kHeadModule}) {
      if (const auto table = kind->find(module + ".weight"); table != kind->end())
        vocabulary.of_tables = table->second->shape[0];
    }
  }
  for (const auto* tokens : {&config_.embedding_tokens, &config_.head_tokens}) {
    for (const int64_t token : *tokens) vocabulary.of_token_rows = std::max(vocabulary.of_token_rows, token + 1);
  }
  return vocabulary;
}

std::string StoredAdapter::identity() const {
  std::string text = files_.stamp();
  for (const Module& module : modules_) text += format_text("{} ", module.scale);
  if (!changes_base()) return text;
  return text +
         json_text({config_.embedding_tokens, config_.head_tokens, config_.modules_to_save, config_.ties_tables});
}

void StoredAdapter::read_a(const Module& module, float* target) const {
  read_a_rows(module, 0, module.a_rows(), target);
}
void StoredAdapter::read_b(const Module& module, float* target) const {
  read_b_rows(module, 0, module.b_rows(), target);
}

void StoredAdapter::read_a_rows(const Module& module, int64_t first_row, int64_t rows, float* target) const {
  if (module.factors) {
    module.factors->read_a(module, first_row, rows, target);
  } else {
    read_rows(*module.a, transposed_, first_row, rows, target);
  }
}

void StoredAdapter::read_b_rows(const Module& module, int64_t first_row, int64_t rows, float* target) const {
  if (module.factors) {
    module.factors->read_b(module, first_row, rows, target);
  } else if (module.experts > 0) {
    InterleavedB{module.parts, module.experts, module.outputs, module.rank, module.interleaved}.read(
        *module.b, first_row * module.rank, rows * module.rank, target);
  } else {
    read_rows(*module.b, transposed_, first_row, rows, target);
  }
}

void StoredAdapter::read_a_columns(const Module& module, int64_t first, int64_t count, float* target) const {
  transposed_ ? read_rows(*module.a, false, first, count, target) : read_columns(*module.a, first, count, target);
}

void read_columns(const StoredTensor& matrix, int64_t first, int64_t count, float* target) {
  const int64_t rows = matrix.shape[0];
  std::vector<float> values(static_cast<size_t>(count));
  for (int64_t row = 0; row < rows; ++row) {
    matrix.read(row * matrix.shape[1] + first, count, values.data(), DType::F32);
    for (int64_t col = 0; col < count; ++col) target[col * rows + row] = values[col];
  }
}

void StoredAdapter::check_fits(std::span<const Projection> projections) const {
  std::map<std::string_view, const Projection*> by_name;
  for (const Projection& projection : projections) by_name[projection.name] = &projection;
  for (const Module& module : modules_) {
    const auto found = by_name.find(module.name);
    if (found == by_name.end()) {
      throw InputError("{}: the tensor {} fits no projection of this model; the adapter is for another model", origin_,
                       module.a->name);
    }
    const Projection& projection = *found->second;
    if (module.experts != projection.experts) {
      throw InputError(
          "{}: the tensor {} is for {} experts, but this model's layer has {}; the adapter is for another model",
          origin_, module.a->name, module.experts, projection.experts);
    }
    if (module.inputs == projection.inputs && module.outputs == projection.outputs) continue;
    const StoredTensor& wrong = module.inputs != projection.inputs ? *module.a : *module.b;
    throw InputError(
        "{}: the tensor {} has shape {}, but this model's projection has {} inputs and {} outputs; the "
        "adapter is for another model",
        origin_, wrong.name, shape_text(wrong.shape), projection.inputs, projection.outputs);
  }

  // Further settings may narrow the list of targets.
  if (std::ranges::any_of(config_.kept, [](const auto& setting) {
        return setting.first == "layers_to_transform" || setting.first == "exclude_modules";
      })) {
    return;
  }
  for (const Projection& projection : projections) {
    // Some tools list the embedding and head as targets, and then train them whole.
    if (find(projection.name) != nullptr || is_table(projection.name)) continue;
    const bool is_parameter = projection.experts > 0 || is_router(projection.name);
    for (const std::string& target : is_parameter ? config_.target_parameters : config_.target_modules) {
      if (!is_target(projection.name + (is_router(projection.name) ? ".weight" : ""), target)) continue;
      throw InputError(
          "{} lacks the tensors of {}, though its config targets '{}'; the adapter is incomplete, or for "
          "another model",
          origin_, projection.name, target);
    }
  }
}

}  // namespace ferrule
