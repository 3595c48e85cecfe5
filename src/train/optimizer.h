#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "nn/parameters.h"

namespace ferrule {

// AdamW over the trained parameters, which it places in a few flat buffers: float32 masters, gradients and
// moments, and the copy in the compute type that the model reads.
class Optimizer {
 public:
  struct Update {
    double learning_rate = 0;
    double embedding_learning_rate = 0;
    double weight_decay = 0;  // spares biases and norms
    double embedding_weight_decay = 0;
    double beta1 = 0.9;
    double beta2 = 0.999;
    double gradient_scale = 1;
    int64_t number = 1;  // of this update among those applied
  };

  struct Placed {
    const Parameter* parameter;
    int64_t offset;
  };

  Optimizer(Context& context, Parameters& parameters, DType dtype);

  // Call after the masters were loaded.
  void refresh_working_copy();
  // Waits for the backward pass. Not finite if any gradient is not.
  double gradient_norm();
  // Both leave the gradients at zero.
  void apply(const Update& update);
  void discard_gradients();

  int64_t parameter_count() const;
  std::vector<NamedTensor> masters() const { return named(master_, ""); }
  std::vector<NamedTensor> working_copies() const;
  std::vector<NamedTensor> moments() const;
  // The flat buffers, and where each parameter starts in them, in that order.
  const Tensor& gradients() const { return gradient_; }
  std::array<Tensor, 3> masters_and_moments() const { return {master_, m_, v_}; }
  const std::vector<Placed>& layout() const { return placed_; }

 private:
  enum Group : uint8_t { kDecayed, kEmbedding, kUndecayed, kGroups };

  std::vector<NamedTensor> named(const Tensor& buffer, const char* suffix) const;

  Context& context_;
  std::vector<Placed> placed_;
  std::array<int64_t, kGroups + 1> group_offsets_{};
  Tensor master_, gradient_, m_, v_, squared_norm_;
  Tensor working_;  // absent in float32, where the model reads the masters
};

}  // namespace ferrule
