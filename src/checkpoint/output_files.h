#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

// What a folder holds, for the jobs that write into one.
namespace ferrule {

// False also where it cannot be read.
bool is_folder(const std::filesystem::path& path);
// Without links and dots, also where it leads through a folder that does not exist yet.
std::filesystem::path resolved(const std::filesystem::path& path);
// Both must be resolved. A folder is within itself.
bool is_within(const std::filesystem::path& path, const std::filesystem::path& folder);
// The places whose removal would take the file away: where it is listed, and where it is if that is a link.
std::vector<std::filesystem::path> places_of(const std::filesystem::path& file);

// These go by the names that transformers, PEFT, mlx-lm and pMetal use.
bool is_weights_file(const std::string& name);
bool is_tokenizer_file(const std::string& name);
// Any of those, or a config of a model or an adapter.
bool is_model_file(const std::string& name);

// The entries of a folder that have such a name, in order. A folder that does not exist has none.
std::vector<std::filesystem::path> entries_in(const std::filesystem::path& folder,
                                              const std::function<bool(const std::string& name)>& wanted);

// Of a file, or of all that is in a folder.
uint64_t bytes_in(const std::filesystem::path& path);
// On the disk that holds the path, or would hold it.
uint64_t free_bytes_at(const std::filesystem::path& path);

// A hash of a file's contents. Large weights are sampled, since training changes them throughout.
std::string digest_of(const std::filesystem::path& file);

}  // namespace ferrule
