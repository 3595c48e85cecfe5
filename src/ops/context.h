#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ops/stream.h"
#include "ops/weight.h"

namespace ferrule {

// An activation. `grad` is null unless something trained lies before it, and empty until a gradient arrives.
struct Var {
  Tensor value;
  std::shared_ptr<Tensor> grad;
  bool lasts = false;  // see Context::make_lasting()
  Tensor grad_room;    // where the gradient of a lasting value is summed

  bool needs_grad() const { return grad != nullptr; }
};

// What a range of layers takes and returns.
using Bundle = std::vector<Var>;

// Rows of a batch that have an adapter of their own. It has weights for each Linear of the model, perhaps empty ones.
struct AdaptedRows {
  int64_t first = 0;
  int64_t count = 0;
  std::span<const kernel::LoraWeights> linears;
};

// Where a layer leaves a value for a loss, and later finds its gradient. Both are float32, and last for the pass.
struct Tap {
  Tensor value;
  Tensor gradient;
};

// Those that the objective wants are set; see Model::routing().
struct Taps {
  std::vector<Tap> routers;        // the logits of each call
  std::vector<Tap> routers_alone;  // the same, with a gradient that stops at the router's own weights
  Tap lookahead;                   // its logits
  std::vector<Tap> loops;          // for each, a token's costs: passes past the first, drift and curvature

  static Tap at(const std::vector<Tap>& taps, size_t index) { return index < taps.size() ? taps[index] : Tap{}; }
};

struct PassOptions {
  bool gradients = false;
  bool recompute = false;          // keep only each block's inputs, and run it again for its gradients
  std::optional<double> progress;  // in any pass of a training step: the share of pretraining that is done
};

// One pass over a model: its memory, and the tape of its backward steps.
//
// What the tape needs lives on a stack until the next pass. All else lives in one of two arenas that blocks
// use in turn, and so lasts until the block after the next begins. Both grow with the token count alone,
// so the largest batch of a job bounds every other.
class Context {
 public:
  Context(Workspace& workspace, Compile compile);

  Workspace& workspace() { return workspace_; }
  Stream& stream() { return stream_; }
  void launch(const Kernel& call) { stream_.launch(call); }

  // Frees all that the last pass held.
  void begin_pass(PassOptions options = {});
  bool computes_gradients() const { return options_.gradients; }
  const std::optional<double>& progress() const { return options_.progress; }
  // A training step compares its passes, so all of them compute as the one with gradients does.
  bool may_quantize_activations() const { return !options_.gradients && !options_.progress; }
  // `tokens` rounded up so that a job sees few distinct sizes.
  int64_t bucket(int64_t tokens) const;

  // Lives until the next pass.
  Tensor lasting(DType dtype, int64_t rows, int64_t cols);
  // A forward result: kept for the backward step if one is being recorded.
  Tensor result(DType dtype, int64_t rows, int64_t cols);
  // A gradient, or a value that no backward step reads.
  Tensor temporary(DType dtype, int64_t rows, int64_t cols);
  Tensor temporary_like(const Tensor& shape) { return temporary(shape.dtype, shape.rows, shape.cols); }

  // The output of an op. If it is `trained` and gradients are on, `backward` later gets its gradient.
  template <class Backward>
  Var output(const Tensor& value, bool trained, Backward backward) {
    Var var = tracked(value, trained);
    if (var.needs_grad()) {
      tape_.emplace_back([grad = var.grad, backward = std::move(backward)] {
        if (*grad) backward(*grad);
      });
    }
    return var;
  }
  // A further output of an op, whose gradient the backward step of the first reads.
  Var tracked(const Tensor& value, bool trained) const;
  // Gradients are never changed once added, so two variables may share one.
  void add_gradient(const Var& var, const Tensor& gradient);

  // A copy that any later block of the pass may read, and send a gradient to.
  Var make_lasting(const Var& x);
  // Some columns of such a copy.
  Var lasting_columns(const Var& lasting, int64_t first, int64_t count);

  // Runs one layer. `layer` must stay callable until backward().
  Bundle block(const Bundle& inputs, const std::function<Bundle(const Bundle&)>& layer);
  // `before_block` is called for each, from the last on, when the gradients of all that follows it have been launched.
  void backward(std::function<void()> before_block = {});

  // int32 [1, tokens] while training with dropout: each token's random key.
  Tensor dropout_keys;
  // int32 [1, 1], likewise: a key that the whole step shares.
  Tensor step_key;
  Taps taps;
  // If set, generation shows it the lookahead head's logits for the last token. It stays from pass to pass.
  std::function<void(const Tensor& logits)> on_lookahead;
  // While serving; a new pass has none.
  std::vector<AdaptedRows> adapted_rows;

 private:
  using Tape = std::vector<std::function<void()>>;

  void add_in_room(const Var& lasting, int64_t first_column, const Tensor& gradient);
  void next_block();
  void next_block_backward();
  void unwind_tape();
  Bundle recomputed_block(const Bundle& inputs, const std::function<Bundle(const Bundle&)>& layer);

  Workspace& workspace_;
  Stream stream_;
  PassOptions options_;
  bool recording_ = false;
  Region block_region_ = Region::EvenBlocks;
  Tape tape_;
  std::function<void()> before_block_;
};

}  // namespace ferrule
