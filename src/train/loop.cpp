#include "train/loop.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/log.h"
#include "core/stopwatch.h"

namespace ferrule {
namespace {

class LoopRun {
 public:
  explicit LoopRun(TrainingLoop& loop)
      : loop_(loop),
        state_(loop.trainer.state),
        record_(loop.record),
        first_step_(state_.step),
        saved_step_(state_.step) {}

  void to_the_end() {
    // A resumed run first catches up on an evaluation that a signal broke off.
    evaluate_and_save();
    while (state_.step < loop_.total_steps) {
      take_step();
      if (state_.skipped_in_a_row >= std::min(TrainingLoop::kMaxSkippedInARow, loop_.total_steps)) give_up();
      evaluate_and_save();
    }
  }

  void save() {
    if (saved_step_ == state_.step) return;
    record_.metrics_bytes = loop_.folder.sync_metrics();
    loop_.folder.save_checkpoint(state_.step, loop_.write_checkpoint);
    saved_step_ = state_.step;
  }

 private:
  bool due(int64_t every) const {
    return state_.step == loop_.total_steps || (every > 0 && state_.step > 0 && state_.step % every == 0);
  }

  void take_step() {
    const StepResult result = loop_.trainer.step();
    const double seconds = step_watch_.lap();
    record_.tokens += result.tokens;
    record_.seconds += seconds;
    unlogged_tokens_ += result.tokens;
    unlogged_seconds_ += seconds;
    if (result.applied) {
      record_.first_loss = record_.first_loss.value_or(result.loss);
      record_.last_loss = result.loss;
    } else {
      notice("Step {} was skipped, since its loss or gradients are not finite ({} so far)", state_.step,
             state_.skipped);
    }

    const double speed = static_cast<double>(unlogged_tokens_) / unlogged_seconds_;
    const bool logged = due(loop_.cadence.logging);
    if (logged) {
      loop_.folder.log({{"step", state_.step},
                        {"loss", result.loss},
                        {"grad_norm", result.grad_norm},
                        {"learning_rate", result.learning_rate},
                        {"tokens_per_s", speed},
                        {"peak_bytes", loop_.peak_bytes()},
                        {"skipped_steps", state_.skipped}});
      unlogged_tokens_ = 0;
      unlogged_seconds_ = 0;
    }
    if (!loop_.on_progress) return;
    const auto left =
        static_cast<double>(loop_.total_steps - state_.step) / static_cast<double>(state_.step - first_step_);
    loop_.on_progress({state_.step, loop_.total_steps, result.loss, speed, left * run_watch_.seconds(), logged});
  }

  void evaluate_and_save() {
    const bool evaluates =
        !loop_.evaluation_data.empty() && due(loop_.cadence.evaluation) && record_.evaluated_step != state_.step;
    const bool saves = due(loop_.cadence.saving);
    if (evaluates) {
      const double loss =
          loop_.trainer.loss.sum(loop_.evaluation_data) / static_cast<double>(trained_count(loop_.evaluation_data));
      loop_.folder.log({{"step", state_.step}, {"eval_loss", loss}});
      notice("Step {}: validation loss {:.4f}", state_.step, loss);
      record_.eval_loss = loss;
      record_.evaluated_step = state_.step;
    }
    if (saves) save();
    if (evaluates || saves) step_watch_.lap();
  }

  // Nothing is saved here: weights that give no finite loss must not push a good checkpoint out.
  [[noreturn]] void give_up() const {
    const auto newest = RunFolder::newest_checkpoint(loop_.folder.path());
    throw Error(
        "stopped at step {}: the loss or gradients of {} steps in a row were not finite, and those steps were "
        "skipped. Lower --learning-rate, or check the weights and --dtype.{}",
        state_.step, state_.skipped_in_a_row, newest ? " The last checkpoint is " + newest->string() : "");
  }

  TrainingLoop& loop_;
  const TrainState& state_;
  RunRecord& record_;
  int64_t first_step_;
  int64_t saved_step_;
  int64_t unlogged_tokens_ = 0;
  double unlogged_seconds_ = 0;
  Stopwatch step_watch_;
  Stopwatch run_watch_;
};

}  // namespace

void TrainingLoop::run() {
  LoopRun run(*this);
  try {
    run.to_the_end();
  } catch (const Interrupted&) {
    run.save();
    if (trainer.state.step == 0) throw Interrupted("stopped before the first step was done");
    throw Interrupted("stopped after step {} of {}, which is saved in {}; run the same command with --resume to go on",
                      trainer.state.step, total_steps, folder.path().string());
  }
}

}  // namespace ferrule
