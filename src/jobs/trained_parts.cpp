#include "jobs/trained_parts.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "checkpoint/expert_names.h"
#include "convert/text_files.h"
#include "core/log.h"
#include "jobs/export.h"
#include "jobs/untrained_tokens.h"
#include "placement/adapter_targets.h"
#include "ranks/group.h"

namespace ferrule {
namespace {

AdapterConfig new_adapter(Runtime& runtime, const LoraOptions& lora) {
  AdapterConfig config{.base_model = runtime.options().model,
                       .rank = lora.rank.value_or(LoraOptions::kDefaultRank),
                       .alpha = lora.alpha.value_or(LoraOptions::kDefaultAlpha),
                       .dropout = lora.dropout.value_or(0),
                       .rslora = lora.rslora.value_or(false)};
  set_targets(runtime.model(), lora.target_modules, config);
  return config;
}

std::set<std::string> adapted_modules(const Model& model) {
  std::set<std::string> modules;
  for (const Parameter& parameter : model.parameters()) {
    for (const Parameter::Slice& slice : parameter.slices) {
      if (parameter.is_adapter() && parameter.role != Parameter::Role::TokenRows) modules.insert(slice.adapted);
    }
  }
  return modules;
}

std::set<std::string> named_modules(const Model& model, const std::vector<std::string>& names) {
  AdapterConfig config;
  set_targets(model, names, config);
  std::set<std::string> modules;
  for (const StoredAdapter::Projection& projection : projections_of(model)) {
    if (config.targets(projection.name)) modules.insert(projection.name);
  }
  return modules;
}

// PEFT has none on routers and experts, and kv_b_proj's input is never formed apart from attention.
void refuse_dropout(const Model& model) {
  for (const std::string& module : adapted_modules(model)) {
    if (!is_router(module) && !is_fused_experts(module) && !is_latent_expansion(module)) continue;
    throw InputError("the adapter of {} cannot have dropout; give --lora-dropout 0, or other --target-modules", module);
  }
}

void check_expert_training(const Config& config) {
  if (config.flag("output_router_logits", false))
    config.refuse("output_router_logits",
                  "whose balancing loss is not ours; use --set output_router_logits=false, and lambda_balance");
  std::istringstream keys("router_jitter_noise " + std::string(family_of(config).untrainable_keys));
  for (std::string key; keys >> key;) {
    if (config.number(key, 0) != 0) config.refuse(key, format_text("which training lacks; use --set {}=0", key));
  }
}

void check_continued_adapter(const Model& model, const AdapterConfig& adapter, const LoraOptions& lora) {
  const auto keep = [](const char* flag, const auto& given, const auto& stored) {
    if (given && *given != stored) {
      throw InputError("{} is {}, but the adapter that --lora continues has {}; leave the flag out", flag, *given,
                       stored);
    }
  };
  keep("--lora-r", lora.rank, adapter.rank);
  keep("--lora-alpha", lora.alpha, adapter.alpha);
  keep("--use-rslora", lora.rslora, adapter.rslora);
  const auto as_set = [](const auto& names) { return std::set(names.begin(), names.end()); };
  if (!lora.target_modules.empty() && as_set(lora.target_modules) != as_set(adapter.target_modules) &&
      named_modules(model, lora.target_modules) != adapted_modules(model)) {
    throw InputError("--target-modules differs from those of the adapter that --lora continues; leave the flag out");
  }
}

// A run goes on with the rows that it began with, which may be none.
std::vector<int32_t> resumed_token_rows(const std::filesystem::path& checkpoint, int64_t vocab_size) {
  if (!StoredAdapter::is_in(checkpoint)) return {};  // the check of the run's settings names the cause
  std::vector<int32_t> tokens = AdapterConfig::read(checkpoint / kAdapterConfigFile).embedding_tokens;
  std::erase_if(tokens, [&](int32_t id) { return id >= vocab_size; });
  return tokens;
}

// Token rows are added only to an adapter that trains nothing of the embedding and head yet.
bool trains_tables(const ModelSource& source) {
  const StoredAdapter* adapter = source.stored_adapter();
  return adapter != nullptr &&
         std::ranges::any_of(std::array{kEmbeddingModule, kHeadModule}, [&](const std::string& module) {
           return adapter->find(module) != nullptr || adapter->saved().token_rows.contains(module) ||
                  adapter->saved().trained.contains(module + ".weight");
         });
}

void add_token_rows(Runtime& runtime, const TrainOptions& options, const std::optional<ModelText>& text,
                    const std::filesystem::path& resumed, AdapterConfig& config) {
  if (trains_tables(runtime.source())) return;
  std::vector<int32_t> tokens;
  if (!resumed.empty()) {
    tokens = resumed_token_rows(resumed, runtime.model().vocab_size());
  } else if (text && runtime.can_read_weights() && options.settings.objective.stage != Stage::Pretraining) {
    tokens = find_untrained_tokens(runtime.source(), *text);
  }
  if (options.replicas != nullptr) tokens = options.replicas->exchange(tokens, Group::Wait::Stoppable).front();
  if (tokens.empty()) return;
  config.embedding_tokens = tokens;
  if (!runtime.source().base_is_tied()) config.head_tokens = tokens;
  if (!text || (options.replicas != nullptr && !options.replicas->leads())) return;
  std::string names;
  for (const int32_t id : tokens) names += (names.empty() ? "" : ", ") + text->tokenizer->bytes_of(id);
  notice("The model's rows for {} were never trained, so they are trained with the adapter", names);
}

// Of modules_to_save. Projections that share one product are one parameter.
bool is_saved_whole(const ModelSource& source, const Parameter& parameter) {
  const auto is_saved = [&](const Parameter::Slice& slice) {
    const ReplacedWeights::Replacement* replacement = source.replaced().find(slice.name);
    return replacement != nullptr && replacement->trained;
  };
  const auto saved = std::ranges::find_if(parameter.slices, is_saved);
  const auto frozen = std::ranges::find_if_not(parameter.slices, is_saved);
  if (saved == parameter.slices.end() || frozen == parameter.slices.end()) return frozen == parameter.slices.end();
  throw InputError(
      "the adapter's modules_to_save has {} but not {}, and the two can only be trained together; fuse the adapter, "
      "and "
      "train a new one on the result",
      saved->name, frozen->name);
}

}  // namespace

void choose_trained_parts(Runtime& runtime, const TrainOptions& options, const std::filesystem::path& resumed) {
  const bool full = options.full;
  const LoraOptions& lora = options.lora;
  if (!runtime.model().experts().empty()) check_expert_training(runtime.source().config());
  const std::optional<ModelText> text =
      runtime.folder().empty() ? std::nullopt : load_text_to_copy(runtime.text_options());
  if (const StoredAdapter* continued = runtime.source().stored_adapter();
      continued != nullptr && continued->vision_tensors() > 0)
    notice("The adapter's {} tensors for the vision tower are left out of the result", continued->vision_tensors());
  if (full) {
    if (runtime.source().has_vision_tower()) notice("The result is the language model alone, without the vision tower");
    if (!runtime.options().lora.empty() || lora.rank || lora.alpha || lora.dropout || lora.rslora.value_or(false) ||
        !lora.target_modules.empty()) {
      throw InputError(
          "--fine-tune-type full trains no adapter, so leave out --lora, --lora-r, --lora-alpha, "
          "--lora-dropout, --use-rslora and --target-modules");
    }
    if (!runtime.options().precision.quantize.empty())
      throw InputError("--fine-tune-type full cannot train quantized weights; leave out --quantize and --quantization");
    if (!runtime.source().quantization().empty())
      notice("The checkpoint is quantized; its decoded weights are trained and saved");
  } else if (runtime.options().lora.empty()) {
    AdapterConfig config = new_adapter(runtime, lora);
    add_token_rows(runtime, options, text, resumed, config);
    runtime.source().create_adapter(config);
  } else {
    AdapterConfig config = runtime.source().stored_adapter()->config();
    config.dropout = lora.dropout.value_or(config.dropout);
    if (runtime.options().allow_other_base) config.base_model = runtime.options().model;
    add_token_rows(runtime, options, text, resumed, config);
    runtime.source().add_stored_adapter(config);
    check_continued_adapter(runtime.model(), runtime.source().adapter().value(), lora);
  }
  if (!full && runtime.source().adapter().value().dropout > 0) refuse_dropout(runtime.model());
  for (Parameter& parameter : runtime.model().parameters()) {
    parameter.trained = full ? parameter.role != Parameter::Role::Constant
                             : parameter.is_adapter() || is_saved_whole(runtime.source(), parameter);
  }
  prepare_export(runtime, text);
}

}  // namespace ferrule
