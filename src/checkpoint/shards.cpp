#include "checkpoint/shards.h"

#include <algorithm>

#include "checkpoint/model_files.h"
#include "checkpoint/safetensors_header.h"
#include "core/progress.h"
#include "core/random.h"
#include "core/tensor.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

uint64_t sample_of(const os::File& file) {
  constexpr uint64_t kWindows = 32;
  constexpr uint64_t kWindowBytes = 64 << 10;
  const uint64_t size = file.size();
  uint64_t hash = size;
  std::string window;
  for (uint64_t first = 0; first < size; first += ceil_div(size, kWindows)) {
    window.resize(std::min({kWindowBytes, size - first, ceil_div(size, kWindows)}));
    file.read_at(first, std::as_writable_bytes(std::span(window)));
    hash = random_key(hash, window);
  }
  return hash | 1;
}

}  // namespace

std::set<std::string> weight_files(const fs::path& folder) {
  const std::string first = first_weights_file(folder);
  if (first == kShardIndexFile) return shards_of(folder);
  return {first.empty() ? kWeightsFile : first};
}

std::vector<Shard> list_shards(const fs::path& folder, const std::set<std::string>& names) {
  std::vector<Shard> shards;
  for (const std::string& name : names) {
    if (!fs::exists(folder / name)) continue;
    shards.push_back(TensorFiles::open_file(folder / name).list(name));
    shards.back().sample = sample_of(os::File(folder / name, os::File::Mode::Read));
    note_progress();
  }
  return shards;
}

}  // namespace ferrule
