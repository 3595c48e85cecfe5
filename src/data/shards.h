#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "core/os.h"
#include "data/dataset.h"

// Token shards: NAME.bin has the ids, NAME.idx the int64 offsets of its records and their end, and
// shards_manifest.json, beside them or up to two folders above, the type of the ids.
namespace ferrule::data {

constexpr const char* kShardManifest = "shards_manifest.json";
constexpr int kShardFormatVersion = 1;

// Nothing is mapped, so a file that shrinks is an error and not a SIGBUS.
class Shard {
 public:
  // `vocab_size` 0 checks nothing.
  Shard(const std::filesystem::path& file, size_t vocab_size);

  const std::filesystem::path& path() const { return ids_.path(); }
  int64_t size() const { return size_; }
  // Throws InputError that gives the range of the shard's ids if one is outside the vocabulary.
  std::vector<int32_t> read(int64_t first, int64_t count) const;
  // Reads and checks all of it, and goes on from that hash.
  uint64_t fingerprint(uint64_t hash) const;

  // Empty without a NAME.idx.
  std::optional<int64_t> record_count() const;
  int64_t offset(int64_t record) const;

 private:
  std::vector<uint32_t> read_unchecked(int64_t first, int64_t count) const;

  os::File ids_;
  std::optional<os::File> offsets_;
  size_t id_bytes_;
  int64_t size_;
  uint32_t id_limit_;
};

bool holds_shards(const std::filesystem::path& folder);
inline bool holds_shards(const DataSource& source) { return source.files.size() == 1 && holds_shards(source.files[0]); }
std::vector<Shard> open_shards(const std::filesystem::path& folder, size_t vocab_size);

// Records whose trained tokens follow the prompt lengths in NAME.plen, or are marked in NAME.lmask.
Dataset load_answer_shards(const std::filesystem::path& folder, const DataOptions& options);

}  // namespace ferrule::data
