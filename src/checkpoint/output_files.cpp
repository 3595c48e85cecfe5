#include "checkpoint/output_files.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "checkpoint/adapter/stored_adapter.h"
#include "checkpoint/model_files.h"
#include "core/error.h"
#include "core/os.h"
#include "core/progress.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

bool is_among(std::initializer_list<std::string_view> names, const std::string& name) {
  return std::ranges::count(names, name) > 0;
}

// As in "model-00001-of-00003.safetensors".
bool is_shard(const std::string& name, const char* start, const char* end) {
  return name.starts_with(start) && name.ends_with(end) && name.find("-of-") != std::string::npos;
}

}  // namespace

bool is_folder(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_directory(path, unreadable);
}

fs::path resolved(const fs::path& path) {
  // Step by step, since weakly_canonical follows no link after the first name that is missing.
  fs::path result;
  for (const fs::path& name : fs::absolute(path.empty() ? "." : path)) {
    if (name.empty() || name == ".") continue;
    result = name == ".." ? result.parent_path() : result / name;
    std::error_code missing;
    if (fs::path real = fs::canonical(result, missing); !missing) result = std::move(real);
  }
  return result;
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

std::vector<fs::path> places_of(const fs::path& file) {
  return {resolved(file.parent_path()) / file.filename(), resolved(file)};
}

bool is_weights_file(const std::string& name) {
  return is_among({kWeightsFile, kShardIndexFile, "model.fp16.safetensors", kPeftAdapterFile, kMlxAdapterFile,
                   kPmetalAdapterFile, "adapter_model.bin", "pytorch_model.bin", "pytorch_model.bin.index.json"},
                  name) ||
         is_shard(name, "model-", ".safetensors") || is_shard(name, "pytorch_model-", ".bin") ||
         name.ends_with("_adapters.safetensors");
}

bool is_tokenizer_file(const std::string& name) {
  return is_among(
      {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model",
       "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates"},
      name);
}

bool is_model_file(const std::string& name) {
  return is_weights_file(name) || is_tokenizer_file(name) ||
         is_among({"config.json", "generation_config.json", kAdapterConfigFile}, name);
}

std::vector<fs::path> entries_in(const fs::path& folder, const std::function<bool(const std::string& name)>& wanted) {
  std::vector<fs::path> entries;
  std::error_code no_folder;
  for (const fs::path& entry : fs::directory_iterator(folder, no_folder)) {
    if (wanted(entry.filename().string())) entries.push_back(entry);
  }
  std::ranges::sort(entries);
  return entries;
}

uint64_t bytes_in(const fs::path& path) {
  std::error_code gone;
  if (fs::is_regular_file(fs::symlink_status(path, gone))) {
    const uint64_t size = fs::file_size(path, gone);
    return gone ? 0 : size;
  }
  uint64_t bytes = 0;
  if (!fs::is_directory(fs::symlink_status(path, gone))) return bytes;
  // Another process may be removing files.
  for (fs::directory_iterator entry(path, gone); !gone && entry != end(entry); entry.increment(gone))
    bytes += bytes_in(*entry);
  return bytes;
}

uint64_t free_bytes_at(const fs::path& path) {
  fs::path existing = resolved(path);
  for (std::error_code unreadable; !fs::exists(existing, unreadable);) existing = existing.parent_path();
  return fs::space(existing).available;
}

std::string digest_of(const fs::path& file) {
  constexpr uint64_t kBlockBytes = 1 << 18;
  constexpr uint64_t kSampledBlocks = 256;
  const os::File source(file, os::File::Mode::Read);
  const uint64_t size = source.size();
  const bool sampled = is_weights_file(file.filename().string());
  const uint64_t stride = std::max(kBlockBytes, sampled ? size / kSampledBlocks : 0);
  std::vector<std::byte> block(std::min(kBlockBytes, size));
  uint64_t hash = size;
  for (uint64_t offset = 0; offset < size; offset += stride) {
    if (!sampled && os::stop_requested()) throw Interrupted("stopped while checking {}", file.string());
    const auto bytes = std::span(block).first(std::min(kBlockBytes, size - offset));
    source.read_at(offset, bytes);
    hash = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash);
    note_progress();
  }
  return format_text("{:016x}", hash);
}

}  // namespace ferrule
