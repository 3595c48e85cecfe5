#pragma once

#include <utility>
#include <vector>

#include "nn/parameters.h"

namespace ferrule {

// The trained parameters as they were when the run began: the reference model. With LoRA that is only the adapter.
class StartingWeights {
 public:
  // After the optimizer has placed them.
  StartingWeights(Context& context, Parameters& parameters) : context_(context) {
    for (Parameter& parameter : parameters) {
      if (!parameter.trained) continue;
      const Tensor& own = parameter.weight.value;
      copies_.emplace_back(&parameter, context.workspace()[Region::Optimizer].take(own.dtype, own.rows, own.cols));
    }
  }

  void keep_current() {
    for (const auto& [parameter, copy] : copies_) context_.launch(kernel::Copy{parameter->weight.value, copy});
    context_.stream().flush();
  }

  // While it lives, the model reads the starting weights.
  class InUse {
   public:
    explicit InUse(StartingWeights& weights) : weights_(weights) { weights_.swap(); }
    InUse(const InUse&) = delete;
    InUse& operator=(const InUse&) = delete;
    ~InUse() { weights_.swap(); }

   private:
    StartingWeights& weights_;
  };

 private:
  void swap() {
    for (auto& [parameter, copy] : copies_) std::swap(parameter->weight.value, copy);
  }

  Context& context_;
  std::vector<std::pair<Parameter*, Tensor>> copies_;
};

}  // namespace ferrule
