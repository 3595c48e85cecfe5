#pragma once

#include "nn/norm.h"
#include "ops/basic.h"

namespace ferrule {

struct HeadSettings {
  NormSettings norm;
  float logit_scale = 1;
  float soft_cap = 0;  // see ops::OutputHead
  std::string norm_name = "model.norm";
};

// What lies between the last layer and the logits. Losses and sampling multiply its result by Model::head() themselves,
// a few rows at a time, so the logits' scale is applied before that product.
class Head {
 public:
  Head(Model& model, const HeadSettings& settings)
      : norm_(model, settings.norm_name, settings.norm), scale_(settings.logit_scale) {}

  Var operator()(Context& context, const Var& residual, const Var& update) const {
    return ops::scaled(context, norm_(context, residual, update).normed, scale_);
  }
  DType dtype() const { return norm_.dtype(); }

 private:
  RmsNorm norm_;
  float scale_;
};

}  // namespace ferrule
