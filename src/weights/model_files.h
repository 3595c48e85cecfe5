#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

// The names of a model's files, in a folder or on the hub. For this layer only.
namespace ferrule {

constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kChronosWeightsFile = "model.fp16.safetensors";
constexpr const char* kShardIndexFile = "model.safetensors.index.json";

// A dangling link counts, so that opening it reports what is wrong.
bool is_present(const std::filesystem::path& path);

// Whether `name` is a plain relative path, which cannot lead out of the folder it is joined to.
bool stays_in_folder(std::string_view name);

// Throws the InputError for a model whose files, `names`, include no safetensors weights.
[[noreturn]] void refuse_missing_weights(std::string_view model, std::span<const std::string> names);

}  // namespace ferrule
