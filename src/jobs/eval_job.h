#pragma once

#include <string>

#include "plan/pass_planner.h"

namespace ferrule {

struct EvalResult {
  double loss = 0;     // the mean per trained token
  int64_t tokens = 0;  // trained ones
  size_t records = 0;
  size_t cut = 0;
  size_t dropped = 0;
  size_t skipped = 0;
  double tokens_per_s = 0;
};

// Constructing a job checks its input and plans it; nothing is loaded until it runs.
class EvalJob {
 public:
  EvalJob(const ModelOptions& model, const DataSource& dataset, const DataOptions& data);

  const MemoryPlan& plan() const { return planned_.memory; }
  EvalResult run();

 private:
  Runtime runtime_;
  Dataset data_;
  PlannedPasses planned_;
};

}  // namespace ferrule
