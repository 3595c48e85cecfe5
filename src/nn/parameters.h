#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/expert_layout.h"
#include "ops/context.h"

namespace ferrule {

// The part of a model that a parameter belongs to. Ranks and offloading divide a model by these.
struct Owner {
  enum class Part : uint8_t {
    Embedding,
    Layer,
    Head,    // with all else that follows the last layer
    Shared,  // every rank needs it
  };

  Part part = Part::Shared;
  size_t layer = 0;

  static Owner of_layer(size_t index) { return {Part::Layer, index}; }
  std::optional<size_t> layer_index() const { return part == Part::Layer ? std::optional(layer) : std::nullopt; }
};

// One matrix or vector of a model. Its rows may join several tensors of a checkpoint.
struct Parameter {
  // LoraColumns is a LoRA matrix that files hold transposed: the embedding's A, which has a row for each token here.
  // A Convolution is held as one vector, and has a `stack` of {channels, 1}.
  enum class Role : uint8_t {
    Matrix,
    Embedding,
    Norm,
    Bias,
    Convolution,
    LoraA,
    LoraB,
    LoraColumns,
    TokenRows,
    Constant,
    Experts
  };
  struct Slice {
    std::string name;     // in the checkpoint
    int64_t size = 0;     // its rows; of a vector, its elements
    WeightFormat format;  // in memory, while it is frozen
    std::string adapted;  // of an adapter's matrix, the module that it belongs to
    std::string alias;    // its name in transformers' classes, where checkpoints have another

    const std::string& transformers_name() const { return alias.empty() ? name : alias; }
  };

  Role role = Role::Matrix;
  std::vector<Slice> slices;
  int64_t width = 1;
  std::vector<float> constant;  // the values of a Constant, which no file holds
  // The leading axes, if its rows are those of many matrices: one for each expert or head. A vector with
  // such an axis is stored as a matrix.
  std::vector<int64_t> stack;
  bool spared = false;    // small, and its products steer others, so it is quantized only where it is stored so
  float offset = 0;       // of a norm: what is added to its weights before they are used
  float random_gain = 1;  // multiplies its random values
  float initial = 0;      // of a bias: its elements start within `initial_spread` of this
  float initial_spread = 0;

  // Experts: how many share its rows. A layer declares any gate, its up and its down one after the other, and
  // then their biases.
  int64_t experts = 0;
  ExpertStore* store = nullptr;  // set by placement, unless all of them are on the computing device
  bool float32 = false;          // it is held so whatever the model's type
  ExpertLayout expert_layout;    // also of experts' biases; of their adapter's B, only `interleaved` is set

  Owner owner;            // set by the model as it is declared
  bool optional = false;  // if a checkpoint lacks it, it is random
  bool trained = false;   // the optimizer then gives it its place
  bool decays = true;     // if it is a trained matrix or convolution
  Weight weight;
  std::vector<WeightPart> parts;  // what weight.parts views
  Tensor master;                  // its float32 values, if it is trained

  bool is_vector() const {
    return role == Role::Norm || role == Role::Bias || role == Role::Convolution || role == Role::Constant;
  }
  bool is_adapter() const {
    return role == Role::LoraA || role == Role::LoraB || role == Role::LoraColumns || role == Role::TokenRows;
  }
  int64_t rows() const { return is_vector() ? 1 : joined_size(); }
  int64_t cols() const { return is_vector() ? joined_size() : width; }
  int64_t joined_size() const;
  // With any leading axes.
  std::vector<int64_t> shape_of(const Slice& slice) const;
  // MLX has a convolution's taps before its single input channel.
  std::vector<int64_t> mlx_shape_of(const Slice& slice) const;
};

// A slice of a parameter as files hold it.
struct NamedTensor {
  std::string name;
  std::vector<int64_t> shape;
  Parameter::Role role;
  Tensor view;  // one flat row
  const Parameter* parameter = nullptr;
  const Parameter::Slice* slice = nullptr;
  bool fused = false;  // the view is a stack of experts, and one part of the tensor that its ExpertLayout describes
};

// The slices of `storage`, which has the parameter's shape, or is absent before the parameter has a place.
std::vector<NamedTensor> named_slices(const Parameter& parameter, const Tensor& storage);

// Layers declare their parameters here, once; loading, saving, counting and placing all walk this list.
// A deque, since layers keep pointers into it.
using Parameters = std::deque<Parameter>;

}  // namespace ferrule
