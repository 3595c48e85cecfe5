#include "data/shards.h"

#include <xxhash.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/process.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kScannedIds = 1 << 18;

fs::path sibling(fs::path file, const char* extension) { return file.replace_extension(extension); }

size_t id_bytes_in(const fs::path& folder) {
  fs::path place = fs::absolute(folder);
  for (int level = 0; level < 3; ++level, place = place.parent_path()) {
    if (!fs::exists(place / kShardManifest)) continue;
    const Json manifest = read_json_file(place / kShardManifest);
    const Json type = manifest.is_object() ? manifest.value("dtype", Json("uint16")) : Json();
    if (const Json version = type.is_null() ? Json() : manifest.value("format_version", Json());
        version > kShardFormatVersion) {
      throw InputError("{} has format_version {}, so a newer Ferrule wrote it; this one reads {}. Upgrade it",
                       (place / kShardManifest).string(), json_text(version), kShardFormatVersion);
    }
    if (type != "uint16" && type != "uint32")
      throw InputError("{}: 'dtype' must be uint16 or uint32", (place / kShardManifest).string());
    return type == "uint16" ? sizeof(uint16_t) : sizeof(uint32_t);
  }
  return sizeof(uint16_t);
}

template <class T>
std::vector<T> read_values(const os::File& file, int64_t first, int64_t count) {
  std::vector<T> values(static_cast<size_t>(count));
  file.read_at(first * sizeof(T), std::as_writable_bytes(std::span(values)));
  return values;
}

template <class T>
os::File open_with_size(const fs::path& path, int64_t count) {
  os::File file(path, os::File::Mode::Read);
  if (file.size() != count * sizeof(T))
    throw InputError("{} has {} bytes, but its shard implies {}", path.string(), file.size(), count * sizeof(T));
  return file;
}

std::vector<fs::path> shard_files(const fs::path& folder) {
  std::vector<fs::path> files;
  if (!fs::is_directory(folder)) return files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const bool hidden = entry.path().filename().string().starts_with('.');
    if (entry.path().extension() == ".bin" && entry.is_regular_file() && !hidden) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

void add_answers(const Shard& shard, size_t max_length, Dataset& dataset) {
  const auto records = shard.record_count();
  if (!records) throw InputError("{} has no .idx beside it; give a corpus to pretrain", shard.path().string());
  const auto prompts =
      read_values<int32_t>(open_with_size<int32_t>(sibling(shard.path(), ".plen"), *records), 0, *records);
  std::optional<os::File> marks;
  if (const fs::path path = sibling(shard.path(), ".lmask"); fs::exists(path))
    marks.emplace(open_with_size<uint8_t>(path, shard.size()));
  for (int64_t index = 0; index < *records; ++index) {
    const int64_t first = shard.offset(index);
    const auto whole = static_cast<size_t>(shard.offset(index + 1) - first);
    const auto length = static_cast<int64_t>(std::min(whole, max_length));
    Sequence sequence{shard.read(first, length),
                      marks ? read_values<uint8_t>(*marks, first, length) : std::vector<uint8_t>(length, 1)};
    for (int64_t i = 0; i < length; ++i)
      sequence.trained[i] = i > 0 && (marks ? sequence.trained[i] != 0 : i >= prompts[index]) ? 1 : 0;
    while (!sequence.trained.empty() && sequence.trained.back() == 0) sequence.trained.pop_back();
    sequence.ids.resize(sequence.trained.size());
    dataset.cut += whole > max_length ? 1 : 0;
    dataset.dropped += sequence.ids.empty() ? 1 : 0;
    if (!sequence.ids.empty()) dataset.records.push_back({{std::move(sequence)}, static_cast<size_t>(index) + 1});
  }
}

}  // namespace

Shard::Shard(const fs::path& file, size_t vocab_size)
    : ids_(file, os::File::Mode::Read),
      id_bytes_(id_bytes_in(file.parent_path())),
      size_(static_cast<int64_t>(ids_.size() / id_bytes_)),
      id_limit_(vocab_size > 0 ? vocab_size : INT32_MAX) {
  if (ids_.size() % id_bytes_ != 0)
    throw InputError("{} is cut: its {} bytes are no whole number of {}-byte ids", file.string(), ids_.size(),
                     id_bytes_);
  if (!fs::exists(sibling(file, ".idx"))) return;
  const os::File& offsets = offsets_.emplace(sibling(file, ".idx"), os::File::Mode::Read);
  const auto count = static_cast<int64_t>(offsets.size() / sizeof(int64_t));
  bool rising = count > 0 && offsets.size() % sizeof(int64_t) == 0 && offset(0) == 0 && offset(count - 1) == size_;
  for (int64_t first = 0; rising && first < count; first += kScannedIds)
    rising = std::ranges::is_sorted(read_values<int64_t>(offsets, first, std::min(kScannedIds + 1, count - first)));
  if (!rising)
    throw InputError("{} must hold int64 offsets that rise from 0 to its shard's {} tokens", offsets.path().string(),
                     size_);
}

std::vector<uint32_t> Shard::read_unchecked(int64_t first, int64_t count) const {
  if (id_bytes_ == sizeof(uint32_t)) return read_values<uint32_t>(ids_, first, count);
  const auto narrow = read_values<uint16_t>(ids_, first, count);
  return {narrow.begin(), narrow.end()};
}

std::vector<int32_t> Shard::read(int64_t first, int64_t count) const {
  const std::vector<uint32_t> ids = read_unchecked(first, count);
  const auto stray = std::ranges::find_if(ids, [&](uint32_t id) { return id >= id_limit_; });
  if (stray == ids.end()) return {ids.begin(), ids.end()};
  uint32_t least = *stray;
  uint32_t most = *stray;
  for (int64_t start = 0; start < size_; start += kScannedIds) {
    const auto [low, high] = std::ranges::minmax(read_unchecked(start, std::min(kScannedIds, size_ - start)));
    least = std::min(least, low);
    most = std::max(most, high);
  }
  throw InputError(
      "{}: token {} has the id {}, outside the model's vocabulary of {}: the shard has ids from {} to {}, and the "
      "model takes 0 to {}. Make the shards with the model's tokenizer",
      path().string(), first + (stray - ids.begin()), *stray, id_limit_, least, most, id_limit_ - 1);
}

uint64_t Shard::fingerprint(uint64_t hash) const {
  for (int64_t first = 0; first < size_; first += kScannedIds) {
    if (os::stop_requested()) throw Interrupted("stopped while checking {}", path().string());
    const std::vector<int32_t> ids = read(first, std::min(kScannedIds, size_ - first));
    hash = XXH3_64bits_withSeed(ids.data(), ids.size() * sizeof(int32_t), hash);
  }
  return hash + record_count().value_or(0);
}

std::optional<int64_t> Shard::record_count() const {
  if (!offsets_) return std::nullopt;
  return static_cast<int64_t>(offsets_->size() / sizeof(int64_t)) - 1;
}

int64_t Shard::offset(int64_t record) const { return read_values<int64_t>(offsets_.value(), record, 1).front(); }

bool holds_shards(const fs::path& folder) { return !shard_files(folder).empty(); }

std::vector<Shard> open_shards(const fs::path& folder, size_t vocab_size) {
  const std::vector<fs::path> files = shard_files(folder);
  os::allow_open_files(4 * files.size() + 1024);
  std::vector<Shard> shards;
  for (const fs::path& file : files) shards.emplace_back(file, vocab_size);
  return shards;
}

Dataset load_answer_shards(const fs::path& folder, const DataOptions& options) {
  Dataset dataset;
  for (const Shard& shard : open_shards(folder, options.vocab_size))
    add_answers(shard, options.max_seq_len > 0 ? options.max_seq_len : SIZE_MAX, dataset);
  if (dataset.records.empty()) throw InputError("the shards in {} have nothing to train on", folder.string());
  dataset.fingerprint = fingerprint_of(dataset.records);
  return dataset;
}

}  // namespace ferrule::data
