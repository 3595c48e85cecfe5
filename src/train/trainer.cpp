#include "train/trainer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/os.h"
#include "ranks/group.h"

namespace ferrule {
namespace {

// float16 gradients would underflow, so its loss is scaled up by 2^this, and less after each overflow.
constexpr int64_t kFloat16ScaleExponent = 14;

struct Announcement {
  TrainState state;
  bool evaluates = false;
  bool new_weights = false;
};

}  // namespace

Trainer::Trainer(Context& context, Model& model, DType dtype, const TrainSettings& settings, StepOrder& order,
                 PassPlan plan, Group* group)
    : optimizer(context, model.parameters(), dtype),
      context_(context),
      dtype_(dtype),
      settings_(settings),
      order_(order),
      passes_(context, model, dtype, plan, make_aids(model, plan, group)),
      check_(context, model, dtype, plan) {
  const ObjectiveSettings& objective = settings.objective;
  objective_ = objective.stage == Stage::Dpo    ? make_dpo(passes_, objective)
               : objective.stage == Stage::Orpo ? make_orpo(passes_, objective)
               : objective.stage == Stage::Grpo ? make_grpo(passes_, objective, context, model, dtype, plan)
               : objective.custom_loss          ? make_custom_objective(passes_, objective.custom_loss)
                                                : make_token_objective(passes_);
}

Passes::Aids Trainer::make_aids(Model& model, const PassPlan& plan, Group* group) {
  const RouterLossSettings& router = settings_.router_losses;
  Passes::Aids aids{.teacher = settings_.objective.teacher, .distillation = settings_.objective.distillation};
  if (settings_.objective.needs_reference() || router.weights[RouterLossSettings::kAnchor] > 0)
    aids.starting_weights = &starting_weights_.emplace(context_, model.parameters());
  if (router.any())
    aids.router_losses = &router_losses_.emplace(context_, model.routing(), router, context_.bucket(plan.micro_tokens));
  if (group != nullptr) aids.replicas = &replicas_.emplace(*group, context_, model, optimizer);
  return aids;
}

void Trainer::take_starting_weights() {
  optimizer.refresh_working_copy();
  if (starting_weights_) starting_weights_->keep_current();
}

void Trainer::take_checkpoint(const TrainState& saved) {
  state = saved;
  optimizer.refresh_working_copy();
  replicas_outdated_ = true;
}

// Rank 0 alone looks at signals and clocks, so that all ranks take the same steps.
void Trainer::announce(bool evaluates) {
  if (!replicas_ || !replicas_->group().leads()) return;
  if (os::stop_requested()) throw Interrupted("stopped");
  replicas_->group().send_to_all(Announcement{state, evaluates, replicas_outdated_});
  if (std::exchange(replicas_outdated_, false)) replicas_->copy_from_first();
}

void Trainer::follow(const Step& evaluation_records) {
  for (;;) {
    const auto announced = replicas_->group().receive<Announcement>(0);
    if (announced.new_weights) {
      replicas_->copy_from_first();
      optimizer.refresh_working_copy();
    }
    state = announced.state;
    announced.evaluates ? void(evaluate(evaluation_records)) : void(step());
  }
}

Measured Trainer::evaluate(const Step& records) {
  announce(true);
  return objective_->measure(records, nullptr);
}

bool Trainer::weights_are_sound() { return check_.passes(order_, state.cursor); }

void Trainer::dry_run(std::span<const int64_t> micro_batch_tokens, bool evaluates) {
  for (const int64_t tokens : micro_batch_tokens) {
    passes_.dry_run(tokens, true);
    if (context_.workspace().counting() && (evaluates || starting_weights_ || settings_.objective.custom_loss))
      passes_.dry_run(tokens, false);
    if (context_.workspace().counting()) check_.dry_run(tokens);
  }
  context_.stream().set_dry_run(true);
  optimizer.refresh_working_copy();
  optimizer.gradient_norm();
  optimizer.apply({});
  optimizer.discard_gradients();
  context_.stream().set_dry_run(false);
  objective_->dry_run();
}

double Trainer::progress() const {
  if (settings_.time_budget > 0) return state.seconds / settings_.time_budget;
  return static_cast<double>(state.step) / static_cast<double>(order_.total_steps());
}

double Trainer::learning_rate() const {
  constexpr int64_t kTicks = 1'000'000;  // what stands for the steps of a time budget
  const double rate = settings_.time_budget > 0
                          ? settings_.schedule.rate(static_cast<int64_t>(progress() * kTicks), kTicks)
                          : settings_.schedule.rate(state.step, order_.total_steps());
  return rate / static_cast<double>(1 << std::min<int64_t>(state.rollbacks, 3));
}

void Trainer::measure(const Step& records, double loss_scale, StepResult& result) {
  const uint64_t key = random_bits(random_key(settings_.batching.seed + state.rollbacks, "dropout"), state.step);
  const TrainingStep step{key, settings_.objective.stage == Stage::Pretraining ? progress() : 1, loss_scale};
  Measured measured;
  try {
    measured = objective_->measure(records, &step);
  } catch (const Error&) {
    optimizer.discard_gradients();
    throw;
  }
  result.loss = measured.loss.value();
  result.tokens = measured.tokens;
  result.figures = std::move(measured.figures);
  if (router_losses_) result.figures["task_loss"] = result.loss;
  for (size_t i = 0; i < RouterLossSettings::kCount; ++i) {
    const double weight = settings_.router_losses.weights.at(i);
    if (weight == 0) continue;
    result.loss += weight * measured.router_losses.at(i);
    result.figures[std::string(RouterLossSettings::kNames.at(i))] = measured.router_losses.at(i);
  }
}

StepResult Trainer::step() {
  announce(false);
  TrainState next = state;
  const Step records = order_.next(next.cursor);
  StepResult result{.learning_rate = learning_rate()};

  double scale = 1;
  while (true) {
    const int64_t exponent =
        dtype_ == DType::F16 ? std::max<int64_t>(0, kFloat16ScaleExponent - next.loss_scale_halvings) : 0;
    scale = std::exp2(exponent);
    measure(records, scale, result);
    result.grad_norm = optimizer.gradient_norm() / scale;
    // Devices round it differently, and all must decide alike.
    if (replicas_) result.grad_norm = replicas_->group().exchange(result.grad_norm).front();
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
                     .embedding_weight_decay = settings_.decays_embedding ? settings_.weight_decay : 0,
                     .beta1 = settings_.adam_beta1,
                     .beta2 = settings_.adam_beta2,
                     .gradient_scale = (limit > 0 ? std::min(1.0, limit / (result.grad_norm + 1e-6)) : 1) / scale,
                     .number = next.step - next.skipped});
    check_.remember(records);
    next.skipped_in_a_row = 0;
    next.usual_loss +=
        (result.loss - next.usual_loss) / static_cast<double>(std::min<int64_t>(next.step - next.skipped, 20));
  } else {
    ++next.skipped;
    ++next.skipped_in_a_row;
    next.loss_scale_halvings = state.loss_scale_halvings;
  }
  state = next;
  return result;
}

}  // namespace ferrule
