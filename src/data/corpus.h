#pragma once

#include <optional>
#include <vector>

#include "data/shards.h"

namespace ferrule {

struct Windowing {
  int64_t length = 0;
  bool masks_documents = true;
  std::optional<int32_t> stop_id;  // ends a document in a shard that has no offsets
};

// Token shards, cut into windows that are read when a step needs them.
class Corpus {
 public:
  // It checks every id.
  Corpus(std::vector<data::Shard> shards, const Windowing& windowing);
  // Without tokens, for a plan: its memory depends on the windows' length alone.
  static Corpus stand_in(int64_t length);

  size_t windows() const { return static_cast<size_t>(first_windows_.back()); }
  int64_t window_length() const { return windowing_.length; }
  int64_t tokens() const;
  uint64_t fingerprint() const { return fingerprint_; }
  // With masking, each document's part is a sequence of its own.
  Record window(size_t index) const;
  // Windows from all over it, with about so many tokens or else all.
  std::vector<Record> sample(int64_t tokens) const;

 private:
  explicit Corpus(const Windowing& windowing);

  std::vector<int64_t> document_starts(const data::Shard& shard, int64_t first, std::span<const int32_t> ids) const;

  std::vector<data::Shard> shards_;
  Windowing windowing_;
  std::vector<int64_t> first_windows_ = {0};  // of each shard, and then their total
  uint64_t fingerprint_;
};

}  // namespace ferrule
