#pragma once

#include <array>
#include <string>

#include "nn/linear.h"
#include "ops/experts.h"

namespace ferrule {

// How a family's makers store a layer's experts, by their names within the block.
struct ExpertFiles {
  // Of each expert's gate, up and down, as in "experts.7.up_proj.weight".
  std::array<const char*, 3> matrices = {"gate_proj", "up_proj", "down_proj"};
  // If they are set, the makers have one tensor for all gates and ups, and one for all downs.
  const char* fused_gate_up = nullptr;
  const char* fused_down = nullptr;
  // Of those two; see ExpertLayout.
  bool interleaved = false;
  bool transposed = false;
  bool may_be_mxfp4 = false;
  // MLX's modules, each of which stacks one matrix of all experts. Experts without a gate use no list's first name.
  std::array<const char*, 3> stacks = {"switch_mlp.gate_proj", "switch_mlp.up_proj", "switch_mlp.down_proj"};
};

struct ExpertsShape {
  std::string block;         // as in transformers' classes: "model.layers.0.mlp."
  std::string stored_block;  // as in checkpoints
  ExpertFiles files;
  int64_t count = 0;
  int64_t hidden = 0;  // the width of their input and output
  int64_t inner = 0;
  kernel::Activation activation;
  bool bias = false;
};

// The routed experts of a layer. As in PEFT, an expert's gate and up share one adapter, and down has another.
class Experts {
 public:
  struct Projection {
    std::string module;  // ends in gate_up_proj, or in up_proj if there is no gate, or in down_proj
    int64_t inputs = 0;
    int64_t outputs = 0;  // of each part
    int64_t parts = 1;
  };

  Experts(Parameters& parameters, const ExpertsShape& shape, Owner owner);

  int64_t count() const { return shape_.count; }
  bool has_gate() const { return shape_.activation.is_gated(); }
  std::array<Projection, 2> projections() const;
  void add_adapter(Parameters& parameters, const LoraChoice& choose);
  ops::ExpertWeights weights() const;

 private:
  struct Adapter {
    const Parameter* a = nullptr;
    const Parameter* b = nullptr;
    float scale = 1;
  };

  ExpertsShape shape_;
  Owner owner_;
  // By ExpertMatrix; null where there is none.
  std::array<const Parameter*, 3> matrices_{};
  std::array<const Parameter*, 3> biases_{};
  std::array<Adapter, 2> adapters_;  // for each projection
};

}  // namespace ferrule
