#include "ops/context.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "ops/stack_scope.h"

namespace ferrule {
namespace {

// Indices that pass between blocks have no gradient, and are made to last for the pass.
bool is_index(const Var& var) { return var.value.dtype == DType::I32; }

bool passes_through(const Var& output, const Bundle& inputs) {
  return output.lasts && std::ranges::count(inputs, output.value, &Var::value) > 0;
}

}  // namespace

Context::Context(Workspace& workspace, Compile compile) : workspace_(workspace), stream_(workspace, compile) {}

void Context::begin_pass(PassOptions options) {
  options_ = options;
  recording_ = options.gradients;
  dropout_keys = step_key = {};
  taps = {};
  adapted_rows.clear();
  tape_.clear();
  workspace_[Region::Activations].release_to(0);
  block_region_ = Region::OddBlocks;
  next_block();
}

int64_t Context::bucket(int64_t tokens) const {
  // At most 32 sizes from one power of two to the next, which wastes at most 3% on padding.
  const auto octave = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(tokens)));
  const int64_t smallest = workspace_.device().info().token_bucket;
  return round_up(tokens, std::max(smallest, octave / 32));
}

Tensor Context::lasting(DType dtype, int64_t rows, int64_t cols) {
  return workspace_[Region::Activations].take(dtype, rows, cols);
}

Tensor Context::result(DType dtype, int64_t rows, int64_t cols) {
  return recording_ ? lasting(dtype, rows, cols) : temporary(dtype, rows, cols);
}

Tensor Context::temporary(DType dtype, int64_t rows, int64_t cols) {
  return workspace_[block_region_].take(dtype, rows, cols);
}

Var Context::tracked(const Tensor& value, bool trained) const {
  return {value, recording_ && trained ? std::make_shared<Tensor>() : nullptr};
}

void Context::add_gradient(const Var& var, const Tensor& gradient) {
  if (!var.needs_grad()) return;
  if (var.lasts) return add_in_room(var, 0, gradient);
  if (!*var.grad) {
    *var.grad = gradient;
    return;
  }
  const Tensor sum = temporary_like(gradient);
  launch(kernel::Add{.a = *var.grad, .b = gradient, .out = sum});
  *var.grad = sum;
}

void Context::add_in_room(const Var& lasting, int64_t first_column, const Tensor& gradient) {
  if (!*lasting.grad) launch(kernel::Zero{lasting.grad_room});
  *lasting.grad = lasting.grad_room;
  const Tensor own = lasting.grad_room.col_range(first_column, gradient.cols);
  launch(kernel::Add{.a = own, .b = gradient, .out = own});
}

Var Context::make_lasting(const Var& x) {
  const auto take = [&] { return lasting(x.value.dtype, x.value.rows, x.value.cols); };
  Var copy = output(take(), x.needs_grad(), [this, x](const Tensor& gradient) { add_gradient(x, gradient); });
  launch(kernel::Copy{.x = x.value, .out = copy.value});
  copy.lasts = true;
  // A block that will be recomputed does not record, but its outputs get gradients.
  if (copy.needs_grad() || (options_.gradients && !recording_)) copy.grad_room = take();
  return copy;
}

Var Context::lasting_columns(const Var& lasting, int64_t first, int64_t count) {
  return output(lasting.value.col_range(first, count), lasting.needs_grad(),
                [this, lasting, first](const Tensor& gradient) { add_in_room(lasting, first, gradient); });
}

void Context::next_block() {
  block_region_ = block_region_ == Region::EvenBlocks ? Region::OddBlocks : Region::EvenBlocks;
  workspace_[block_region_].release_to(0);
}

Bundle Context::block(const Bundle& inputs, const std::function<Bundle(const Bundle&)>& layer) {
  next_block();
  if (recording_ && options_.recompute) return recomputed_block(inputs, layer);
  Bundle outputs = layer(inputs);
  if (recording_) tape_.emplace_back([this] { next_block_backward(); });
  return outputs;
}

Bundle Context::recomputed_block(const Bundle& inputs, const std::function<Bundle(const Bundle&)>& layer) {
  Bundle kept = inputs;
  for (Var& input : kept) {
    if (!input.value || input.lasts || is_index(input)) continue;
    const Tensor copy = lasting(input.value.dtype, input.value.rows, input.value.cols);
    launch(kernel::Copy{.x = input.value, .out = copy});
    input.value = copy;
  }
  recording_ = false;
  Bundle outputs = layer(kept);
  recording_ = true;
  // A lasting value that only passes through keeps its gradient, which its readers add to.
  for (Var& output : outputs) {
    if (!passes_through(output, kept)) output.grad = tracked(output.value, output.value && !is_index(output)).grad;
  }

  tape_.emplace_back([this, kept, outputs, layer] {
    next_block_backward();
    const StackScope scope(*this);
    const Bundle again = layer(kept);
    for (size_t i = 0; i < again.size(); ++i) {
      if (passes_through(outputs[i], kept)) continue;
      if (outputs[i].needs_grad() && *outputs[i].grad) add_gradient(again[i], *outputs[i].grad);
    }
    unwind_tape();
  });
  return outputs;
}

void Context::next_block_backward() {
  if (before_block_) before_block_();
  next_block();
}

void Context::backward(std::function<void()> before_block) {
  before_block_ = std::move(before_block);
  unwind_tape();
  before_block_ = nullptr;
}

void Context::unwind_tape() {
  // Taken out first, so that a recomputed block records a tape of its own.
  const Tape steps = std::exchange(tape_, {});
  for (const auto& step : std::views::reverse(steps)) step();
}

}  // namespace ferrule
