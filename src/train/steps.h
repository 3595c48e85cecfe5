#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/dataset.h"

namespace ferrule {

using Sequences = std::vector<const Sequence*>;

int64_t token_count(std::span<const Sequence* const> sequences);
int64_t trained_count(std::span<const Sequence* const> sequences);
Sequences all_sequences(const Dataset& dataset);

// Cuts sequences, in order, into runs of about equal size and at most `max_tokens`, which none may exceed alone.
std::vector<std::span<const Sequence* const>> micro_batches(std::span<const Sequence* const> sequences,
                                                            int64_t max_tokens);

struct Batching {
  int64_t records_per_step = 1;
  int64_t tokens_per_step = 0;  // if not 0, it decides instead
  int64_t epochs = 1;
  int64_t max_steps = 0;  // if not 0, it decides instead
  bool shuffle = true;
  uint64_t seed = 42;
};

// Which records each step takes. An epoch's order depends on the seed and its number alone.
class StepOrder {
 public:
  struct Cursor {
    int64_t epoch = 0;
    int64_t record = 0;
  };

  StepOrder(const Dataset& dataset, const Batching& batching);

  int64_t total_steps() const { return total_steps_; }
  // The step that starts at `cursor`, which moves on to the next. A step does not cross the end of an epoch.
  Sequences next(Cursor& cursor);

 private:
  int64_t count_steps();

  const Dataset& dataset_;
  Batching batching_;
  std::vector<size_t> order_;
  int64_t order_epoch_ = -1;
  int64_t total_steps_;
};

}  // namespace ferrule
