#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

// The names of a model's files, in a folder or on the hub.
namespace ferrule {

constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kShardIndexFile = "model.safetensors.index.json";

// The file that a model's weights start from: all of them, or the index of their shards. Empty if there is none.
std::string first_weights_file_among(std::span<const std::string> names);
std::string first_weights_file(const std::filesystem::path& folder);

// A dangling link counts, so that opening it reports what is wrong.
bool is_present(const std::filesystem::path& path);

// Whether `name` is a plain relative path, which cannot lead out of the folder it is joined to.
bool stays_in_folder(std::string_view name);

// Throws the InputError for a model whose files, `names`, include no safetensors weights.
[[noreturn]] void refuse_missing_weights(std::string_view model, std::span<const std::string> names);

}  // namespace ferrule
