#include "checkpoint/model_files.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace ferrule {
namespace {

template <class Has>
std::string first_of_weights_files(const Has& has) {
  constexpr std::array kNames = {kWeightsFile, kShardIndexFile, "model.fp16.safetensors"};
  const auto* const found = std::ranges::find_if(kNames, has);
  return found == kNames.end() ? "" : *found;
}

}  // namespace

std::string first_weights_file_among(std::span<const std::string> names) {
  return first_of_weights_files([&](const char* name) { return std::ranges::count(names, name) > 0; });
}

std::string first_weights_file(const std::filesystem::path& folder) {
  return first_of_weights_files([&](const char* name) { return is_present(folder / name); });
}

bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

bool stays_in_folder(std::string_view name) {
  if (std::ranges::any_of(name, [](unsigned char letter) { return letter < ' ' || letter == '\\'; })) return false;
  const std::string path = format_text("/{}/", name);
  return std::ranges::none_of(std::array{"//", "/./", "/../"},
                              [&](const char* step) { return path.find(step) != std::string::npos; });
}

void refuse_missing_weights(std::string_view model, std::span<const std::string> names) {
  for (const std::string& name : names) {
    if (name.starts_with("pytorch_model") && name.ends_with(".bin")) {
      throw InputError(
          "{} has its weights in {}, and PyTorch's pickle format is not supported; load the model in transformers and "
          "call save_pretrained(), which writes safetensors",
          model, name);
    }
    if (name.ends_with("_moe.pth") || name == "model.q8_0.safetensors") {
      throw InputError("{} has its weights in {}, which is not supported; export it as fp16-safetensors", model, name);
    }
    if (name.ends_with(".gguf")) {
      throw InputError("{} has its weights in {}, and GGUF is not supported; use the model's safetensors release",
                       model, name);
    }
  }
  if (std::ranges::find(names, "adapter_config.json") != names.end()) {
    throw InputError("{} holds an adapter, not a model; pass it to --lora, and its base model to --model", model);
  }
  throw InputError("{} has no weights: it lacks both {} and {}", model, kWeightsFile, kShardIndexFile);
}

}  // namespace ferrule
