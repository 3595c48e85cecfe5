#pragma once

#include <deque>

#include "train/passes.h"

namespace ferrule {

// Tells whether a model's weights still give finite log-probabilities, by a forward pass over the latest sequences that
// did. Those cannot be at fault themselves, as a new record could.
class WeightCheck {
 public:
  WeightCheck(Context& context, const Model& model, DType dtype, PassPlan plan)
      : passes_(context, model, dtype, plan, {}) {}

  // Call this only for a step whose loss was finite.
  void remember(const Step& step);
  // With nothing remembered, as just after a resume, one of the steps from `cursor` on must be finite.
  bool passes(StepOrder& order, StepOrder::Cursor cursor);
  void dry_run(int64_t tokens) { passes_.dry_run(tokens, false); }

 private:
  bool is_finite();

  Passes passes_;
  std::deque<Sequence> remembered_;
  int64_t tokens_ = 0;
};

}  // namespace ferrule
