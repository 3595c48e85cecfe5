#include "train/steps.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/os.h"
#include "core/random.h"
#include "core/tensor.h"

namespace ferrule {

int64_t token_count(std::span<const Sequence* const> sequences) {
  int64_t count = 0;
  for (const Sequence* sequence : sequences) count += std::ssize(sequence->ids);
  return count;
}

int64_t trained_count(std::span<const Sequence* const> sequences) {
  int64_t count = 0;
  for (const Sequence* sequence : sequences) count += std::ranges::count(sequence->trained, 1);
  return count;
}

Sequences all_sequences(const Dataset& dataset) {
  Sequences sequences;
  for (const Record& record : dataset.records) {
    for (const Sequence& sequence : record.sequences) sequences.push_back(&sequence);
  }
  return sequences;
}

std::vector<std::span<const Sequence* const>> micro_batches(std::span<const Sequence* const> sequences,
                                                            int64_t max_tokens) {
  std::vector<std::span<const Sequence* const>> batches;
  for (int64_t left = token_count(sequences); !sequences.empty();) {
    const int64_t even_share = ceil_div(left, ceil_div(left, max_tokens));
    size_t count = 1;
    int64_t tokens = std::ssize(sequences[0]->ids);
    while (tokens < even_share && tokens + std::ssize(sequences[count]->ids) <= max_tokens) {
      tokens += std::ssize(sequences[count++]->ids);
    }
    batches.push_back(sequences.first(count));
    sequences = sequences.subspan(count);
    left -= tokens;
  }
  return batches;
}

StepOrder::StepOrder(const Dataset& dataset, const Batching& batching)
    : dataset_(dataset), batching_(batching), order_(dataset.records.size()), total_steps_(count_steps()) {}

int64_t StepOrder::count_steps() {
  if (batching_.max_steps > 0) return batching_.max_steps;
  if (batching_.tokens_per_step == 0) {
    return batching_.epochs * ceil_div<int64_t>(std::ssize(order_), batching_.records_per_step);
  }
  int64_t steps = 0;
  for (Cursor cursor; cursor.epoch < batching_.epochs; ++steps) {
    if (os::stop_requested()) throw Interrupted("stopped while counting steps; nothing was changed");
    next(cursor);
  }
  return steps;
}

Sequences StepOrder::next(Cursor& cursor) {
  if (order_epoch_ != cursor.epoch) {
    order_epoch_ = cursor.epoch;
    std::iota(order_.begin(), order_.end(), 0);
    // Not std::shuffle, whose draws differ between standard libraries; a checkpoint may move to another machine.
    const uint64_t key = random_bits(random_key(batching_.seed, "record order"), cursor.epoch);
    for (size_t i = 1; batching_.shuffle && i < order_.size(); ++i)
      std::swap(order_[i], order_[random_bits(key, i) % (i + 1)]);
  }

  Sequences step;
  int64_t tokens = 0;
  for (int64_t taken = 0; cursor.record < std::ssize(order_); ++taken, ++cursor.record) {
    const Record& record = dataset_.records[order_[cursor.record]];
    for (const Sequence& sequence : record.sequences) tokens += std::ssize(sequence.ids);
    const bool by_tokens = batching_.tokens_per_step > 0;
    if (by_tokens ? taken > 0 && tokens > batching_.tokens_per_step : taken == batching_.records_per_step) return step;
    for (const Sequence& sequence : record.sequences) step.push_back(&sequence);
  }
  cursor = {.epoch = cursor.epoch + 1};
  return step;
}

}  // namespace ferrule
