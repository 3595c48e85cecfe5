#include "engine/trained_parts.h"

#include <set>

#include "core/log.h"

namespace ferrule {
namespace {

AdapterConfig new_adapter(Runtime& runtime, const LoraOptions& lora) {
  AdapterConfig config{.base_model = runtime.options().model,
                       .rank = lora.rank.value_or(16),
                       .alpha = lora.alpha.value_or(32),
                       .dropout = lora.dropout.value_or(0),
                       .rslora = lora.rslora.value_or(false)};
  std::set<std::string> targets(lora.target_modules.begin(), lora.target_modules.end());
  if (targets.empty() || targets.erase("all-linear") > 0) {
    for (const std::string& module : runtime.model().linear_modules())
      targets.insert(module.substr(module.rfind('.') + 1));
  }
  config.target_modules.assign(targets.begin(), targets.end());
  return config;
}

void check_continued_adapter(const AdapterConfig& adapter, const LoraOptions& lora) {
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
  if (!lora.target_modules.empty() && as_set(lora.target_modules) != as_set(adapter.target_modules)) {
    throw InputError("--target-modules differs from those of the adapter that --lora continues; leave the flag out");
  }
}

}  // namespace

void choose_trained_parts(Runtime& runtime, bool full, const LoraOptions& lora) {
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
    check_continued_adapter(runtime.source().adapter().value(), lora);
  }
  for (Parameter& parameter : runtime.model().parameters()) {
    parameter.trained = full ? parameter.role != Parameter::Role::Constant : parameter.is_adapter();
  }
}

}  // namespace ferrule
