#include "train/loop.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/output_files.h"
#include "core/log.h"
#include "core/stopwatch.h"
#include "ranks/group.h"

namespace ferrule {
namespace {

constexpr const char* kUnsound = "its weights give no finite loss";

class LoopRun {
 public:
  explicit LoopRun(TrainingLoop& loop)
      : loop_(loop),
        state_(loop.trainer.state),
        record_(loop.record),
        first_progress_(loop.trainer.progress()),
        first_seconds_(state_.seconds),
        saved_step_(state_.step) {}

  void to_the_end() {
    find_best();
    if (state_.step > 0 && !is_sound()) {
      throw InputError("cannot resume {0}, since {1}. Move {0} away to resume from the checkpoint before it",
                       loop_.folder.checkpoint_path(state_.step).string(), kUnsound);
    }
    // A resumed run first catches up on an evaluation that a signal broke off.
    evaluate_and_save();
    if (loop_.recovery.rollbacks > 0 && !RunFolder::newest_checkpoint(loop_.folder.path())) write_checkpoint();
    while (!finished()) {
      take_step();
      const bool nothing_applied = finished() && state_.skipped == state_.step;
      if (state_.skipped_in_a_row >= TrainingLoop::kMaxSkippedInARow || nothing_applied) {
        give_up(format_text("the loss or gradients of {} steps in a row were not finite, and those steps were skipped",
                            state_.skipped_in_a_row));
      }
      evaluate_and_save();
    }
    if (state_.step == 0) give_up("its time ran out before any step could be kept");
    if (loop_.trainer.progress() < 1) {
      notice("Stopping early at step {}, after {} evaluations without a gain", state_.step,
             record_.evaluations_without_gain);
    }
  }

  // For a run that is broken off. Returns the words that follow "stopped".
  std::string save_what_there_is() {
    if (state_.step == 0) return "before the first step was done";
    if (!is_sound()) give_up(kUnsound);
    if (saved_step_ != state_.step) write_checkpoint();
    const std::string folder = loop_.folder.path().string();
    if (saved_step_ == state_.step) {
      return format_text("after step {}, which is saved in {}; run the same command with --resume to go on",
                         state_.step, folder);
    }
    return format_text(
        "after step {0}, whose weights are the result in {1}, but no checkpoint of it could be saved.{2}", state_.step,
        folder, last_checkpoint());
  }

 private:
  bool finished() const {
    const int64_t patience = loop_.keeping.patience;
    return loop_.trainer.progress() >= 1 || (patience > 0 && record_.evaluations_without_gain >= patience);
  }
  bool due(int64_t every) const { return finished() || (every > 0 && state_.step > 0 && state_.step % every == 0); }

  bool is_sound() {
    if (sound_step_ != state_.step && !loop_.trainer.weights_are_sound()) return false;
    sound_step_ = state_.step;
    return true;
  }

  void find_best() {
    loop_.best = find_best_checkpoint(loop_.folder.path(), record_.eval_data);
    if (loop_.best && !record_.best_score) record_.best_score = loop_.best->score;
  }
  std::optional<int64_t> best_step() const { return loop_.best ? std::optional(loop_.best->step) : std::nullopt; }
  bool is_best() const {
    const std::optional<double> score = record_.score();
    return state_.step > 0 && record_.evaluated_step == state_.step && score &&
           (!loop_.best || *score < loop_.best->score);
  }

  // A checkpoint that cannot be saved costs no training: the result has its own room on the disk.
  void write_checkpoint(bool only_as_best = false) {
    RunFolder& folder = loop_.folder;
    record_.metrics_bytes = folder.metrics().sync();
    try {
      if (const auto own = folder.checkpoint_path(state_.step); std::filesystem::exists(own)) {
        loop_.write_state(own);  // it has been evaluated since
      } else if (folder.make_room(loop_.checkpoint_bytes, best_step())) {
        folder.save_checkpoint(state_.step, [&](const std::filesystem::path& checkpoint) {
          loop_.write_tensors(checkpoint);
          loop_.write_state(checkpoint);
        });
      } else {
        throw Error("it needs {} of disk space, and {} are free", format_bytes(loop_.checkpoint_bytes),
                    format_bytes(free_bytes_at(folder.path())));
      }
      saved_step_ = state_.step;
      if (is_best()) {
        loop_.best = {state_.step, record_.score().value()};
        const int64_t beaten = std::exchange(saved_as_best_, only_as_best ? state_.step : -1);
        if (beaten != state_.step && RunFolder::checkpoints(folder.path()).contains(beaten))
          folder.discard_checkpoint(beaten);
      }
      if (loop_.keeping.limit > 0) folder.keep_checkpoints(loop_.keeping.limit, best_step());
    } catch (const std::runtime_error& error) {
      notice("Saving the checkpoint of step {} failed: {}.{}", state_.step, error.what(), last_checkpoint());
    }
    saving_watch_.lap();
  }

  void take_step() {
    const double usual_loss = state_.usual_loss;
    const StepResult result = loop_.trainer.step();
    state_.seconds = first_seconds_ + run_watch_.seconds();
    const auto [rollbacks, factor] = loop_.recovery;
    if (rollbacks > 0 && (!result.applied || (factor > 0 && usual_loss > 0 && result.loss > factor * usual_loss))) {
      // If not even the first step after a rollback is finite, the checkpoint is too far gone.
      return roll_back(format_text("its loss was {:.4g}", result.loss), !result.applied && just_rolled_back_);
    }
    just_rolled_back_ = false;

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
    report(result);
  }

  void report(const StepResult& result) {
    const double speed = static_cast<double>(unlogged_tokens_) / unlogged_seconds_;
    const bool logged = due(loop_.cadence.logging);
    if (logged) {
      Json line = {{"step", state_.step},
                   {"loss", result.loss},
                   {"grad_norm", result.grad_norm},
                   {"learning_rate", result.learning_rate},
                   {"tokens_per_s", speed},
                   {"peak_bytes", loop_.peak_bytes()},
                   {"skipped_steps", state_.skipped}};
      for (const auto& [name, value] : result.figures) line[name] = value;
      loop_.folder.metrics().add(line);
      unlogged_tokens_ = 0;
      unlogged_seconds_ = 0;
    }
    if (!loop_.on_progress) return;
    const double share = std::min(1.0, loop_.trainer.progress());
    const double left = (1 - share) / std::max(share - first_progress_, 1e-9) * run_watch_.seconds();
    loop_.on_progress({state_.step, share, result.loss, speed, left, logged});
  }

  // The weights go back, but the data and the clock go on, so the batch that diverged does not come again.
  void roll_back(const std::string& reason, bool further) {
    const TrainState diverged = state_;
    const int64_t allowed = loop_.recovery.rollbacks;
    if (allowed == 0) give_up(reason);
    if (diverged.rollbacks >= allowed) give_up(format_text("{}, and all {} rollbacks are used up", reason, allowed));
    const auto kept = RunFolder::checkpoints(loop_.folder.path());
    if (kept.empty()) give_up(reason + ", and there is no checkpoint to go back to");
    if (further && kept.size() > 1) loop_.folder.discard_checkpoint(kept.rbegin()->first);
    loop_.read_checkpoint();
    saved_step_ = state_.step;
    sound_step_ = -1;
    just_rolled_back_ = true;
    state_.rollbacks = diverged.rollbacks + 1;
    state_.cursor = diverged.cursor;
    state_.seconds = diverged.seconds;
    if (!is_sound()) return roll_back(kUnsound, true);
    find_best();
    MetricsLog& metrics = loop_.folder.metrics();
    metrics.keep(record_.metrics_bytes);
    metrics.add({{"step", state_.step}, {"rollbacks", state_.rollbacks}, {"diverged_step", diverged.step}});
    notice("Step {} diverged, since {}; going on from step {} with a lower rate (rollback {} of {})", diverged.step,
           reason, state_.step, state_.rollbacks, allowed);
  }

  // False if the loss is not finite, which is then not recorded.
  bool evaluate() {
    const Measured measured = loop_.trainer.evaluate(loop_.evaluation_data);
    if (measured.loss && !std::isfinite(*measured.loss)) return false;
    Json line = {{"step", state_.step}};
    std::string text;
    if (measured.loss) {
      line["eval_loss"] = *measured.loss;
      text = format_text(", loss {:.4f}", *measured.loss);
    }
    for (const auto& [name, value] : measured.figures) {
      line["eval_" + name] = value;
      text += format_text(", {} {:.4g}", name, value);
    }
    loop_.folder.metrics().add(line);
    notice("Step {}: validation{}", state_.step, text.substr(1));
    record_.eval_loss = measured.loss;
    record_.eval_figures = measured.figures;
    record_.evaluated_step = state_.step;
    // As in transformers, the model before training does not compete.
    if (const std::optional<double> score = record_.score(); score && state_.step > 0) {
      const bool gains = !record_.best_score || *score < *record_.best_score;
      if (gains) record_.best_score = score;
      record_.evaluations_without_gain = gains ? 0 : record_.evaluations_without_gain + 1;
    }
    evaluation_watch_.lap();
    return true;
  }

  void evaluate_and_save() {
    const Cadence& cadence = loop_.cadence;
    const auto elapsed = [](const Stopwatch& watch, double seconds) {
      return seconds > 0 && watch.seconds() >= seconds;
    };
    const bool evaluates = !loop_.evaluation_data.records.empty() && record_.evaluated_step != state_.step &&
                           (due(cadence.evaluation) || elapsed(evaluation_watch_, cadence.evaluation_seconds) ||
                            (cadence.evaluates_first && state_.step == 0));
    const auto saves = [&] { return due(cadence.saving) || elapsed(saving_watch_, cadence.saving_seconds); };
    if (!evaluates && (!saves() || saved_step_ == state_.step)) return;
    if (const bool sound = is_sound(); !sound || (evaluates && !evaluate())) {
      roll_back(sound ? "its validation loss is not finite" : kUnsound, false);
      return evaluate_and_save();  // a time budget may have run out, and the run then ends with this checkpoint
    }
    const bool is_due = saves() || (state_.step > 0 && saved_step_ == state_.step);
    if (is_due || is_best()) write_checkpoint(!is_due);
    step_watch_.lap();
  }

  std::string last_checkpoint() const {
    const auto newest = RunFolder::newest_checkpoint(loop_.folder.path());
    return newest ? " The last checkpoint is " + newest->string() : "";
  }

  // Nothing is saved here: weights that give no finite loss must not push a good checkpoint out.
  [[noreturn]] void give_up(const std::string& reason) const {
    throw Error("stopped at step {}: {}. Lower --learning-rate, or check the weights and --dtype.{}", state_.step,
                reason, last_checkpoint());
  }

  TrainingLoop& loop_;
  TrainState& state_;
  RunRecord& record_;
  double first_progress_;
  double first_seconds_;
  int64_t saved_step_;
  int64_t saved_as_best_ = -1;  // a step that was not due, whose checkpoint goes when a better one comes
  int64_t sound_step_ = -1;     // whose weights were last found to give a finite loss
  bool just_rolled_back_ = false;
  int64_t unlogged_tokens_ = 0;
  double unlogged_seconds_ = 0;
  Stopwatch step_watch_, run_watch_, evaluation_watch_, saving_watch_;
};

}  // namespace

void TrainingLoop::run() {
  LoopRun run(*this);
  try {
    run.to_the_end();
  } catch (const Interrupted&) {
    throw Interrupted("stopped {}", run.save_what_there_is());
  } catch (const StepError& error) {
    throw StepError("{}. The run stopped {}", error.what(), run.save_what_there_is());
  } catch (const RankLost& error) {
    throw RankLost("{}. The run stopped {}", error.what(), run.save_what_there_is());
  }
}

}  // namespace ferrule
