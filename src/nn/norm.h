#pragma once

#include "nn/model.h"
#include "ops/norm.h"

namespace ferrule {

struct NormSettings {
  double eps = 0;
  float offset = 0;  // 1 for a zero-centred norm, which multiplies by 1 + weight
};

inline NormSettings read_norm(const Config& config, float offset = 0) {
  return {config.positive("rms_norm_eps", 1e-6), offset};
}

// RMSNorm over the hidden state.
class RmsNorm {
 public:
  RmsNorm(Model& model, const std::string& module, const NormSettings& settings)
      : weight_(model.declare_norm(module, model.hidden_size(), settings.offset)),
        eps_(static_cast<float>(settings.eps)) {}

  // Of x + update, where there is an update.
  ops::Normed operator()(Context& context, const Var& x, const Var& update) const {
    return ops::add_rms_norm(context, x, update, weight_->weight, eps_, weight_->offset);
  }
  // For a norm that follows its branch: scale * (x + norm(update)).
  Var add_to(Context& context, const Var& x, const Var& update, const Tensor& scale = {}) const {
    return ops::add_normed(context, x, update, weight_->weight, eps_, weight_->offset, scale);
  }
  DType dtype() const { return weight_->weight.value.dtype; }

 private:
  const Parameter* weight_;
  float eps_;
};

}  // namespace ferrule
