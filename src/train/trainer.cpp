#include "train/trainer.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace ferrule {
namespace {

// float16 gradients would underflow, so its loss is scaled up by 2^this, and less after each overflow.
constexpr int64_t kFloat16ScaleExponent = 14;

}  // namespace

Trainer::Trainer(Context& context, Model& model, DType dtype, const TrainSettings& settings, StepOrder& order,
                 PassPlan plan)
    : optimizer(context, model.parameters(), dtype),
      loss(context, model, plan),
      context_(context),
      dtype_(dtype),
      settings_(settings),
      order_(order) {}

void Trainer::rehearse(std::span<const int64_t> micro_batch_tokens) {
  for (const int64_t tokens : micro_batch_tokens) loss.rehearse(tokens, true);
  context_.stream().set_rehearsing(true);
  optimizer.refresh_working_copy();
  optimizer.gradient_norm();
  optimizer.apply({});
  optimizer.discard_gradients();
  context_.stream().set_rehearsing(false);
}

StepResult Trainer::step() {
  TrainState next = state;
  const Sequences sequences = order_.next(next.cursor);
  const auto trained = static_cast<double>(trained_count(sequences));
  const uint64_t dropout_key = random_bits(random_key(settings_.batching.seed, "dropout"), state.step);
  StepResult result{.learning_rate = settings_.schedule.rate(state.step, order_.total_steps()),
                    .tokens = token_count(sequences)};

  double scale = 1;
  while (true) {
    const int64_t exponent =
        dtype_ == DType::F16 ? std::max<int64_t>(0, kFloat16ScaleExponent - next.loss_scale_halvings) : 0;
    scale = std::exp2(exponent);
    try {
      result.loss = loss.sum(sequences, {{static_cast<float>(scale / trained), dropout_key}}) / trained;
    } catch (const Error&) {
      optimizer.discard_gradients();
      throw;
    }
    result.grad_norm = optimizer.gradient_norm() / scale;
    result.applied = std::isfinite(result.loss) && std::isfinite(result.grad_norm);
    if (result.applied) break;
    optimizer.discard_gradients();
    // An overflow that the scale caused is no reason to lose the step.
    if (exponent == 0 || !std::isfinite(result.loss)) break;
    ++next.loss_scale_halvings;
  }

  ++next.step;
  if (result.applied) {
    const double limit = settings_.max_grad_norm;
    const double peak = settings_.schedule.peak;
    const double embedding_share = peak > 0 ? settings_.embedding_learning_rate.value_or(peak) / peak : 0;
    optimizer.apply({.learning_rate = result.learning_rate,
                     .embedding_learning_rate = result.learning_rate * embedding_share,
                     .weight_decay = settings_.weight_decay,
                     .gradient_scale = (limit > 0 ? std::min(1.0, limit / (result.grad_norm + 1e-6)) : 1) / scale,
                     .number = next.step - next.skipped});
    next.skipped_in_a_row = 0;
  } else {
    ++next.skipped;
    ++next.skipped_in_a_row;
    next.loss_scale_halvings = state.loss_scale_halvings;
  }
  state = next;
  return result;
}

}  // namespace ferrule
