#pragma once

#include "models/chronos/settings.h"

namespace ferrule::chronos {

// A mixture whose shared experts are trained to stand in for routed ones that are missing, and that may run in loops.
class Mixture {
 public:
  Mixture(Model& model, size_t layer, const ExpertSettings& settings, int64_t passes);

  // The first pass through a looped layer leaves its choices for the others.
  Var operator()(Context& context, const Var& x, int64_t pass, Tensor& choices) const;

 private:
  Var shared_mean(Context& context, const Var& x) const;

  double miss_share_;
  bool keeps_choices_;
  Router router_;
  std::vector<std::unique_ptr<FeedForward>> shared_;
  const Experts* experts_;
};

}  // namespace ferrule::chronos
