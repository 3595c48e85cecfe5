#include "data/corpus.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/tensor.h"

namespace ferrule {

Corpus::Corpus(const Windowing& windowing)
    : windowing_(windowing), fingerprint_(2 * windowing.length + (windowing.masks_documents ? 1 : 0)) {
  if (windowing.length < 2) throw InputError("--max-seq-len must be at least 2");
}

Corpus Corpus::stand_in(int64_t length) {
  constexpr int64_t kWindows = 256;
  Corpus corpus(Windowing{length});
  corpus.first_windows_.push_back(kWindows);
  return corpus;
}

Corpus::Corpus(std::vector<data::Shard> shards, const Windowing& windowing) : Corpus(windowing) {
  shards_ = std::move(shards);
  for (const data::Shard& shard : shards_) {
    fingerprint_ = shard.fingerprint(fingerprint_);
    // A last window of one token predicts nothing.
    first_windows_.push_back(first_windows_.back() +
                             ceil_div(std::max<int64_t>(shard.size() - 1, 0), windowing.length));
  }
  if (windows() == 0) throw InputError("the corpus has fewer than two tokens");
}

int64_t Corpus::tokens() const {
  int64_t total = 0;
  for (const data::Shard& shard : shards_) total += shard.size();
  return total;
}

// Within the window, past its start.
std::vector<int64_t> Corpus::document_starts(const data::Shard& shard, int64_t first,
                                             std::span<const int32_t> ids) const {
  std::vector<int64_t> starts;
  if (const auto records = shard.record_count()) {
    int64_t next = *std::ranges::partition_point(std::views::iota(int64_t{0}, *records + 1),
                                                 [&](int64_t record) { return shard.offset(record) <= first; });
    for (int64_t start = 0; (start = shard.offset(next++) - first) < std::ssize(ids);) starts.push_back(start);
    return starts;
  }
  for (int64_t i = 1; i < std::ssize(ids); ++i) {
    if (ids[i - 1] == windowing_.stop_id) starts.push_back(i);
  }
  return starts;
}

Record Corpus::window(size_t index) const {
  if (shards_.empty()) {
    // The planner holds some steps' windows, but takes their length from window_length().
    const int64_t length = std::min<int64_t>(windowing_.length, 2048);
    return {{{std::vector<int32_t>(length), std::vector<uint8_t>(length, 1)}}};
  }
  const auto after = std::ranges::upper_bound(first_windows_, static_cast<int64_t>(index));
  const data::Shard& shard = shards_[after - first_windows_.begin() - 1];
  const int64_t first = (static_cast<int64_t>(index) - *std::prev(after)) * windowing_.length;
  const std::vector<int32_t> ids = shard.read(first, std::min(windowing_.length, shard.size() - first));

  Record record;
  const auto add = [&](int64_t start, int64_t end) {
    if (end - start < 2) return;
    Sequence sequence{
        {ids.begin() + start, ids.begin() + end}, std::vector<uint8_t>(end - start, 1), !record.sequences.empty()};
    sequence.trained[0] = 0;
    record.sequences.push_back(std::move(sequence));
  };
  int64_t start = 0;
  for (const int64_t end : windowing_.masks_documents ? document_starts(shard, first, ids) : std::vector<int64_t>())
    add(std::exchange(start, end), end);
  add(start, std::ssize(ids));
  // A step must have something to train on.
  if (record.sequences.empty()) add(0, std::ssize(ids));
  return record;
}

std::vector<Record> Corpus::sample(int64_t tokens) const {
  const size_t count = std::min<size_t>(windows(), ceil_div(tokens, windowing_.length));
  std::vector<Record> records;
  for (size_t i = 0; i < count; ++i) records.push_back(window(i * windows() / count));
  return records;
}

}  // namespace ferrule
