#pragma once

#include "nn/model.h"

namespace ferrule {

// Predicts, from an early hidden state, where the next tokens will be routed. It never changes the output.
class LookaheadHead {
 public:
  // After the model's mixtures. With layer_aware_lookahead, each of `layers` gets a prediction of its own.
  LookaheadHead(Model& model, const Config& config, std::vector<size_t> layers);

  static bool is_wanted(const Context& context, const Batch& batch) {
    return context.taps.lookahead.value || (batch.paged != nullptr && context.on_lookahead);
  }
  // It does nothing for a pass that does not want it.
  void operator()(Context& context, const Var& hidden, const Batch& batch) const;

 private:
  Var logits(Context& context, const Var& hidden) const;

  bool detached_;
  const Linear *in_, *out_;
};

}  // namespace ferrule
