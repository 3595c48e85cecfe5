#include "engine/trained_parts.h"

#include <set>

#include "core/log.h"
#include "placement/adapter_targets.h"
#include "weights/expert_names.h"

namespace ferrule {
namespace {

AdapterConfig new_adapter(Runtime& runtime, const LoraOptions& lora) {
  AdapterConfig config{.base_model = runtime.options().model,
                       .rank = lora.rank.value_or(16),
                       .alpha = lora.alpha.value_or(32),
                       .dropout = lora.dropout.value_or(0),
                       .rslora = lora.rslora.value_or(false)};
  set_targets(runtime.model(), lora.target_modules, config);
  return config;
}

std::set<std::string> adapted_modules(const Model& model) {
  std::set<std::string> modules;
  for (const Parameter& parameter : model.parameters()) {
    for (const Parameter::Slice& slice : parameter.slices) {
      if (parameter.is_adapter()) modules.insert(slice.adapted);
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
  for (const char* key : {"router_jitter_noise", "dropout", "recurrent_depth_jitter", "recurrent_contraction_coef",
                          "draft_exit_kl_coef", "lambda_iteration_cluster", "temporal_grad_span"}) {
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

}  // namespace

void choose_trained_parts(Runtime& runtime, const TrainOptions& options, const std::filesystem::path& /*resumed*/) {
  const bool full = options.full;
  const LoraOptions& lora = options.lora;
  if (!runtime.model().experts().empty()) check_expert_training(runtime.source().config());
  if (full) {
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
    runtime.source().create_adapter(new_adapter(runtime, lora));
  } else {
    runtime.open_adapter(lora.dropout);
    check_continued_adapter(runtime.model(), runtime.source().adapter().value(), lora);
  }
  if (!full && runtime.source().adapter().value().dropout > 0) refuse_dropout(runtime.model());
  for (Parameter& parameter : runtime.model().parameters()) {
    parameter.trained = full ? parameter.role != Parameter::Role::Constant : parameter.is_adapter();
    // No gradient reaches an indexer, so it stays as it is.
    parameter.decays = parameter.slices.front().name.find(".indexer.") == std::string::npos;
  }
}

}  // namespace ferrule
