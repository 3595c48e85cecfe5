#include "train/weight_check.h"

#include <algorithm>
#include <cmath>

#include "core/stop_deferral.h"

namespace ferrule {
namespace {

// Weights on the brink of overflow can be finite on one short record, and not on the next.
constexpr int64_t kCheckedTokens = 1024;
constexpr int kStepsAhead = 5;

// A prompt has no trained token, so all of it is scored. That takes at least two tokens.
Sequence scored(Sequence sequence) {
  sequence.joined = false;
  if (std::ranges::count(sequence.trained, 1) > 0) return sequence;
  if (sequence.ids.size() == 1) sequence.ids.push_back(sequence.ids.front());
  sequence.trained.assign(sequence.ids.size(), 1);
  sequence.trained.front() = 0;
  return sequence;
}

}  // namespace

void WeightCheck::remember(const Step& step) {
  for (const Sequence* sequence : step.sequences) {
    tokens_ += std::ssize(remembered_.emplace_back(scored(*sequence)).ids);
    for (; tokens_ - std::ssize(remembered_.front().ids) >= kCheckedTokens; remembered_.pop_front())
      tokens_ -= std::ssize(remembered_.front().ids);
  }
}

bool WeightCheck::passes(StepOrder& order, StepOrder::Cursor cursor) {
  if (!remembered_.empty()) return is_finite();
  for (int step = 0; step < kStepsAhead; ++step) {
    remember(order.next(cursor));
    if (is_finite()) return true;
    remembered_.clear();
    tokens_ = 0;
  }
  return false;
}

bool WeightCheck::is_finite() {
  const StopDeferral deferral;
  Sequences sequences;
  for (const Sequence& sequence : remembered_) sequences.push_back(&sequence);
  return std::ranges::all_of(passes_.run(sequences, {}).values, [](float score) { return std::isfinite(score); });
}

}  // namespace ferrule
