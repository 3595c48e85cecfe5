#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "nn/parameters.h"
#include "ops/linear.h"

namespace ferrule {

struct LoraShape {
  int64_t rank = 0;
  float scale = 1;
};

// The adapter that a module such as "model.layers.0.mlp.up_proj" gets, if any.
using LoraChoice = std::function<std::optional<LoraShape>(const std::string& module)>;

// PEFT's names for a module's two matrices.
std::string lora_a_name(const std::string& module);
std::string lora_b_name(const std::string& module);

struct LinearTraits {
  // It decides which adapters a module gets unless they are named.
  enum class Kind : uint8_t {
    Projection,  // all
    Minor,       // only those for "all-linear"
    Unlisted,    // none: PEFT refuses it
    Router,      // as Minor; in transformers it is a parameter and no module
    Auxiliary,   // none: it does not shape the output
    Frozen,      // none, also if it is named: no gradient reaches it
  };

  Kind kind = Kind::Projection;
  bool bias = false;
  bool scores = false;      // its outputs are float32; this implies `spared`
  bool spared = false;      // as in Parameter
  bool weightless = false;  // it only carries an adapter, since the checkpoint has its matrix in another form
  std::string stored_as;    // its one module's name in checkpoints, where that is not PEFT's
};

// One GEMM for up to three projections of the same input, each with its own name and adapter.
class Linear {
 public:
  struct Projection {
    std::string module;
    int64_t outputs = 0;
  };

  // `index` is its place among the model's.
  Linear(Parameters& parameters, std::vector<Projection> projections, int64_t inputs, const LinearTraits& traits,
         size_t index, Owner owner);

  const std::vector<Projection>& projections() const { return projections_; }
  int64_t inputs() const { return inputs_; }
  LinearTraits::Kind kind() const { return kind_; }
  Owner owner() const { return owner_; }
  void add_adapter(Parameters& parameters, const LoraChoice& choose, float dropout);

  ops::LinearWeights weights() const;
  Var operator()(Context& context, const Var& x) const { return ops::linear(context, x, weights()); }

 private:
  struct Adapted {
    int64_t first_output;
    float scale;
    const Parameter* b;
  };

  std::vector<Projection> projections_;
  int64_t inputs_;
  LinearTraits::Kind kind_;
  Owner owner_;
  bool scores_;
  const Parameter* weight_ = nullptr;
  const Parameter* bias_ = nullptr;
  const Parameter* lora_a_ = nullptr;
  std::vector<Adapted> adapted_;
  float dropout_ = 0;
  uint32_t dropout_site_;
  size_t index_;
};

}  // namespace ferrule
