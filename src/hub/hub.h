#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule {

enum class ModelFiles : uint8_t {
  Description,  // configs, tokenizer and chat template
  All,          // and the safetensors weights, of a model or of a PEFT adapter
};

// Called often, on the caller's thread. A file's last call has done == total.
using DownloadProgress = std::function<void(std::string_view file, uint64_t done, uint64_t total)>;

// The folder that holds the model. A hub id, "org/name" or "org/name@revision", is downloaded into the Hugging Face
// cache as far as it is not there yet. Throws Interrupted on a stop signal; the next call goes on from there.
std::filesystem::path resolve_model(const std::string& folder_or_hub_id, ModelFiles wanted,
                                    const DownloadProgress& progress = {});

// Picks some of a repository's files.
using ChooseFiles = std::function<std::vector<std::string>(const std::vector<std::string>& names)>;
// The same for those files of a data set.
std::vector<std::filesystem::path> download_dataset(const std::string& hub_id, const ChooseFiles& choose,
                                                    const DownloadProgress& progress);

// Whether resolve_model would look for it on the hub.
bool is_hub_id(const std::string& text);
// "org/name@commit" if the folder is a snapshot in the cache, and else empty.
std::string hub_id_of(const std::filesystem::path& folder);
// Whether the hub may be asked at all.
bool hub_is_allowed();
// Adds one more file to such a snapshot.
void download_file(const std::filesystem::path& snapshot, const std::string& name, const DownloadProgress& progress);
// The folders of the models and adapters that are whole in the cache, by hub id.
std::map<std::string, std::filesystem::path> cached_models();

}  // namespace ferrule
