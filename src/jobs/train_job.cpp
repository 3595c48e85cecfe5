#include "jobs/train_job.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/files.h"
#include "core/log.h"
#include "core/stop_deferral.h"
#include "jobs/export.h"
#include "jobs/tables/training.h"
#include "jobs/trained_parts.h"
#include "placement/named_tensors.h"
#include "ranks/group.h"
#include "train/report.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

struct Ready {};

}  // namespace

Json TrainResult::json() const {
  const auto or_null = [](const std::optional<double>& value) { return value ? Json(*value) : Json(); };
  Json fields = {{"steps", state.step},
                 {"tokens_per_s", tokens_per_s()},
                 {"tokens", record.tokens},
                 {"first_loss", or_null(record.first_loss)},
                 {"loss", or_null(record.last_loss)},
                 {"eval_loss", or_null(record.eval_loss)},
                 {"best_checkpoint", best ? Json(best_checkpoint) : Json()},
                 {"best_step", best ? Json(best->step) : Json()},
                 {"stopped_early", stopped_early},
                 {"skipped_steps", state.skipped},
                 {"rollbacks", state.rollbacks},
                 {"cut_records", cut},
                 {"dropped_records", dropped},
                 {"skipped_records", skipped},
                 {"peak_bytes", peak_bytes},
                 {"startup_s", startup_seconds},
                 {"output", output}};
  for (const auto& [name, value] : record.eval_figures) fields["eval_" + name] = value;
  return fields;
}

TrainJob::TrainJob(TrainOptions options)
    : options_(std::move(options)),
      inputs_(inputs_of(TrainingTable(options_).table)),
      resumed_(inspect()),
      runtime_(model_options()),
      teacher_(open_models()),
      data_(read_data()),
      eval_data_(data_.evaluation ? format_text("{:016x}", fingerprint_of(data_.evaluation->records)) : ""),
      order_(data_.train, options_.settings.batching),
      settings_(runtime_, options_, data_, teacher_, order_.total_steps()) {
  if (const Keeping& keeping = options_.keeping;
      !data_.evaluation && (keeping.patience > 0 || keeping.ends_with_best)) {
    throw InputError("{} needs data to evaluate on; give --eval-dataset",
                     keeping.patience > 0 ? "--early-stopping-patience" : "--load-best-model-at-end");
  }
  TrainingNeeds needs{data_.train, data_.evaluation ? &*data_.evaluation : nullptr, options_.settings, order_,
                      options_.recompute};
  if (const Group* group = options_.replicas) {
    join_replicas();
    needs.share = {group->rank(), group->size(), options_.settings.router_losses.any()};
  }
  if (resumed_) {
    check_resumable();
    needs.preferred = resumed_->state.plan;
  }
  planned_ = plan_training(runtime_, needs);
  if (options_.full && options_.settings.objective.stage != Stage::Pretraining)
    planned_.memory.advice += ", or --fine-tune-type lora";
}

bool TrainJob::follows() const { return options_.replicas != nullptr && !options_.replicas->leads(); }

std::optional<ResumedCheckpoint> TrainJob::inspect() const {
  if (follows()) return std::nullopt;
  protect_inputs(options_, inputs_);
  return inspect_output(options_);
}

void TrainJob::check_resumable() const {
  const auto& [checkpoint, state] = resumed_.value();
  if (const auto changed = settings_.difference_from(state.settings, state.unrecorded)) {
    if (changed->key == "dataset" && state.format < CheckpointState::kFormatVersion) {
      throw OutputInUse(
          "cannot resume, since {} has changed, or this version reads those records differently from the one that "
          "began the run. With {} {} and another --output, training goes on from its weights; --overwrite starts again",
          changed->name, options_.full ? "--model" : "--lora", checkpoint.string());
    }
    throw OutputInUse(
        "cannot resume, since {} has changed: the run had {}, and this one has {}. Use the same, or start again with "
        "--overwrite or another --output",
        changed->name, changed->theirs, changed->ours);
  }
  // The result may be ahead of the checkpoints that are left.
  const int64_t reached = std::max(state.train.step, ResultNote::read(options_.output).value_or(ResultNote{}).step);
  if (reached > order_.total_steps()) {
    throw OutputInUse(
        "cannot resume {}, since it has reached step {}, and --epochs or --max-steps ends the run at step {}",
        options_.output, reached, order_.total_steps());
  }
}

DiskPlan TrainJob::disk_plan() {
  const int64_t done = resumed_ ? resumed_->state.train.step : 0;
  return plan_disk(runtime_, options_, order_.total_steps() - done, data_.evaluation.has_value());
}

void TrainJob::join_replicas() {
  Group& group = *options_.replicas;
  const auto all = group.exchange(json_text(settings_.values().json()), Group::Wait::Stoppable);
  const auto evaluated = group.exchange(eval_data_, Group::Wait::Stoppable);
  for (int rank = 1; rank < group.size() && group.leads(); ++rank) {
    auto differs = settings_.difference_from({parse_json(all[rank], group.name_of(rank)), group.name_of(rank)});
    if (!differs && evaluated[rank] != eval_data_)
      differs = {"", "the data of --eval-dataset", json_text(evaluated[rank]), json_text(eval_data_)};
    if (!differs) continue;
    throw InputError(
        "{} differs from rank 0 in {}: it has {}, and rank 0 has {}. All ranks need the same weights, data and flags",
        group.name_of(rank), differs->name, differs->theirs, differs->ours);
  }
  runtime_.link_gpus(group, LinkedGpus::Use::Sums);
  runtime_.expect_on_host("messages", Replicas::host_bytes(group, runtime_.device(), runtime_.model()));
}

ModelOptions TrainJob::model_options() const {
  ModelOptions model = options_.model;
  // The same threads give the same bits.
  if (resumed_ && model.threads == 0) model.threads = std::min<int64_t>(resumed_->state.threads, os::usable_cores());
  return model;
}

// Returns the teacher, if there is one.
const ModelSource* TrainJob::open_models() {
  // Only now is the folder of a hub's model known.
  if (!follows()) protect_inputs(options_, {{"--model", settings::Path::Model, runtime_.folder()}});
  TrainSettings& settings = options_.settings;
  if (settings.embedding_learning_rate && !options_.full)
    throw InputError("--embedding-lr needs --fine-tune-type full, since LoRA does not train the embedding");
  choose_trained_parts(runtime_, options_, resumed_ ? resumed_->folder : fs::path());
  settings.router_losses =
      RouterLossSettings::read(with_family_defaults(runtime_.source().config()), runtime_.model().routing());
  if (!options_.full && runtime_.source().has_new_lookahead_head() &&
      settings.router_losses.weights[RouterLossSettings::kLookahead] > 0)
    throw InputError("the model has no lookahead head yet, and LoRA cannot train one; use --fine-tune-type full");
  if (options_.teacher.empty()) return nullptr;
  ModelSource& teacher = runtime_.open_teacher(options_.teacher, options_.teacher_quantize);
  settings.objective.teacher = &teacher.model();
  return &teacher;
}

TrainData TrainJob::read_data() {
  // One after the other, since ranks that share a disk also share a corpus's tokens.
  Group* queue = options_.settings.objective.stage == Stage::Pretraining ? options_.replicas : nullptr;
  if (queue != nullptr && !queue->leads()) queue->receive<Ready>(queue->rank() - 1, Group::Wait::Stoppable);
  TrainData data = read_train_data(runtime_, options_);
  if (queue != nullptr && queue->rank() + 1 < queue->size()) queue->send(queue->rank() + 1, Ready{});
  TrainSettings& settings = options_.settings;
  Batching& batching = settings.batching;
  // Windows have one length, so that steps can be counted without reading them.
  if (settings.objective.stage == Stage::Pretraining && batching.tokens_per_step > 0)
    batching.records_per_step =
        std::max<int64_t>(1, std::exchange(batching.tokens_per_step, 0) / static_cast<int64_t>(data.max_seq_len));
  if (settings.time_budget > 0) batching.max_steps = int64_t{1} << 30;
  if (data.rewards) {
    settings.objective.grpo.rewards = data.rewards.get();
    settings.objective.grpo.sampling.seed = batching.seed;
    settings.objective.grpo.stop_ids = data.stop_ids;
  }
  return data;
}

// Scores on other data cannot be compared with those to come.
RunRecord TrainJob::continued(RunRecord record) const {
  if (eval_data_.empty()) return record;
  if (!record.eval_data.empty() && record.eval_data != eval_data_) {
    notice("The validation data has changed, so the search for the best checkpoint starts again");
    record.evaluated_step = -1;
    record.best_score = record.eval_loss = std::nullopt;
    record.eval_figures.clear();
    record.evaluations_without_gain = 0;
  }
  record.eval_data = eval_data_;
  return record;
}

void TrainJob::restore(const ResumedCheckpoint& checkpoint, Trainer& trainer) {
  const auto load = [&](const char* name, const std::vector<NamedTensor>& tensors) {
    const TensorFiles file = TensorFiles::open_file(checkpoint.folder / name);
    check_stored(file, tensors, (checkpoint.folder / name).string());
    load_tensors(runtime_.device(), tensors, stored_values(file), runtime_.threads());
  };
  try {
    load(trained_weights_file(runtime_), as_exported(runtime_.source(), trainer.optimizer.masters()));
    load(CheckpointState::kMomentsFile, trainer.optimizer.moments());
  } catch (const InputError& error) {
    throw InputError("{}. Move {} away to resume from the checkpoint before it", error.what(),
                     checkpoint.folder.string());
  }
  trainer.take_checkpoint(checkpoint.state.train);
}

void TrainJob::follow() {
  plan().require_fit();
  Trainer trainer(runtime_.reserve(), runtime_.model(), runtime_.dtype(), options_.settings, order_, planned_.passes,
                  options_.replicas);
  runtime_.load();
  trainer.take_starting_weights();
  trainer.dry_run(planned_.graph_sizes);
  options_.replicas->exchange(Ready{});
  trainer.follow(evaluation_data());
}

void TrainJob::start(Trainer& trainer) {
  runtime_.load();
  trainer.take_starting_weights();
  if (resumed_) {
    restore(*resumed_, trainer);
    notice("Resuming from {}", resumed_->folder.string());
  }
  trainer.dry_run(planned_.graph_sizes);
  if (Group* group = options_.replicas) {
    group->exchange(Ready{}, Group::Wait::Stoppable);
    group->has_unsaved_work = true;
    notice("{} ranks share each step", group->size());
  }
  const double budget = options_.settings.time_budget;
  notice("Training {} parameters in {} for {}", trainer.optimizer.parameter_count(), name_of(runtime_.dtype()),
         budget > 0 ? format_text("{:g} s", budget) : format_text("{} steps", total_steps()));
}

void TrainJob::clear_output(RunFolder& folder) {
  folder.clear();
  const std::vector<fs::path> stale = stale_shards(options_, inputs_);
  for (const fs::path& shards : stale) fs::remove_all(shards);
  if (std::error_code not_empty; !stale.empty()) fs::remove(stale.front().parent_path(), not_empty);
}

TrainResult TrainJob::run(const OnProgress& on_progress) {
  plan().require_fit();
  disk_plan().require_fit();
  RunFolder folder(options_.output);
  // Reading the data may have taken long, and only the lock keeps other runs out.
  const std::optional<ResumedCheckpoint> newest = inspect_output(options_);
  if (newest.has_value() != resumed_.has_value() ||
      (newest && (newest->state.train.step != resumed_->state.train.step ||
                  newest->state.record.seconds != resumed_->state.record.seconds)))
    throw InputError("another process has trained into {} meanwhile; run the command again", options_.output);
  notice("Memory: {}", plan().summary());
  Trainer trainer(runtime_.reserve(), runtime_.model(), runtime_.dtype(), options_.settings, order_, planned_.passes,
                  options_.replicas);
  start(trainer);

  // Only now, when the job is sure to start, is anything of an earlier run touched.
  const DiskPlan disk = disk_plan();
  disk.require_fit();
  if (const std::string shortage = disk.shortage(); !shortage.empty()) notice("Disk: {}", shortage);
  if (options_.overwrite) clear_output(folder);
  folder.reserve(disk.result_bytes);
  TrainResult result{.output = options_.output,
                     .record = continued(resumed_ ? resumed_->state.record : RunRecord{}),
                     .cut = data_.train.cut,
                     .dropped = data_.train.dropped,
                     .skipped = data_.train.skipped};
  folder.metrics().keep(result.record.metrics_bytes);

  const auto write_tensors = [&](const fs::path& checkpoint) {
    export_trained(runtime_, trainer.optimizer.masters(), checkpoint);
    save_tensors(runtime_.device(), trainer.optimizer.moments(), checkpoint / CheckpointState::kMomentsFile);
  };
  const auto write_state = [&](const fs::path& checkpoint) {
    CheckpointState{settings_.values(), trainer.state, result.record, planned_.passes, runtime_.threads()}.write(
        checkpoint);
  };
  const auto read_checkpoint = [&] {
    const StopDeferral deferral;  // or a stopped run would save weights that are half loaded
    const ResumedCheckpoint last = ResumedCheckpoint::newest_in(folder.path()).value();
    restore(last, trainer);
    result.record = continued(last.state.record);
  };
  TrainingLoop loop{.trainer = trainer,
                    .folder = folder,
                    .record = result.record,
                    .cadence = options_.cadence,
                    .recovery = options_.recovery,
                    .keeping = options_.keeping,
                    .evaluation_data = evaluation_data(),
                    .checkpoint_bytes = disk.checkpoint_bytes,
                    .peak_bytes = [&] { return runtime_.peak_bytes(); },
                    .write_tensors = write_tensors,
                    .write_state = write_state,
                    .read_checkpoint = read_checkpoint,
                    .on_progress =
                        [&](const TrainProgress& progress) {
                          if (result.startup_seconds == 0) result.startup_seconds = started_.seconds();
                          if (on_progress) on_progress(progress);
                        }};
  const auto finish = [&](bool is_complete) {
    const StopDeferral deferral;
    result.state = trainer.state;
    result.peak_bytes = runtime_.peak_bytes();
    result.stopped_early = is_complete && trainer.progress() < 1;
    result.best = loop.best;
    if (loop.best) result.best_checkpoint = folder.checkpoint_path(loop.best->step).string();
    // A run that went on from an older checkpoint, and was stopped, may not have caught up with its own result.
    const int64_t reached = is_complete ? 0 : ResultNote::read(folder.path()).value_or(ResultNote{}).step;
    if (result.state.step == 0 || result.state.step < reached) return;
    if (is_complete && options_.keeping.ends_with_best) end_with_best(folder, trainer, result);
    save_result(folder, trainer, result);
    write_summaries(folder, result);
  };
  try {
    loop.run();
  } catch (const Interrupted&) {
    finish(false);
    throw;
  } catch (const StepError&) {
    finish(false);
    throw;
  } catch (const RankLost&) {
    finish(false);
    throw;
  }
  finish(true);
  return result;
}

void TrainJob::end_with_best(const RunFolder& folder, Trainer& trainer, TrainResult& result) {
  RunRecord& record = result.record;
  const double last = record.score().value();
  if (!result.best || last <= result.best->score) {
    if (last > record.best_score.value_or(last))
      notice("The best step has no checkpoint, so the result is the last step");
    return;
  }
  const fs::path checkpoint = folder.checkpoint_path(result.best->step);
  const ResumedCheckpoint best{checkpoint, CheckpointState::read(checkpoint)};
  restore(best, trainer);
  record.eval_loss = best.state.record.eval_loss;
  record.eval_figures = best.state.record.eval_figures;
  notice("The result has the weights of step {}, the best checkpoint", result.best->step);
}

void TrainJob::save_result(RunFolder& folder, const Trainer& trainer, const TrainResult& result) {
  try {
    folder.save_result(result.state.step, [&](const fs::path& place) {
      export_trained(runtime_, options_.full ? trainer.optimizer.working_copies() : trainer.optimizer.masters(), place);
    });
  } catch (const std::runtime_error& error) {
    const auto newest = RunFolder::newest_checkpoint(folder.path());
    throw Error("the result was not saved: {}{}", error.what(),
                newest ? format_text(". {} is whole; make room and go on with --resume", newest->string()) : "");
  }
}

// The result is safe by now, so a failure here is no failure of the run.
void TrainJob::write_summaries(RunFolder& folder, const TrainResult& result) {
  MetricsLog& metrics = folder.metrics();
  metrics.sync();
  if (!metrics.is_complete()) notice("{} lacks lines that could not be written", metrics.path().string());
  const auto& adapter = runtime_.source().adapter();
  const Schedule& schedule = options_.settings.schedule;
  std::vector<std::pair<std::string, std::string>> facts = {
      {"Stage", name_of(options_.settings.objective.stage)},
      {"Model", options_.model.config_file.empty() ? options_.model.model : options_.model.config_file},
      {"Data", format_text("{} ({} records)", data_.name, data_.train.size())},
      {"Method", adapter ? format_text("LoRA, rank {}, alpha {}", adapter->rank, adapter->alpha) : "All weights"},
      {"Steps", format_text("{}{}, {} skipped{}", result.state.step,
                            options_.settings.time_budget > 0 ? "" : format_text(" of {}", total_steps()),
                            result.state.skipped, result.stopped_early ? "; stopped early" : "")},
      {"Learning rate", format_text("{}, {}", schedule.peak, schedule.shape)},
      {"Device", format_text("{}, {}", runtime_.device().info().description, name_of(runtime_.dtype()))},
      {"Speed", format_text("{:.0f} tokens/s", result.tokens_per_s())},
      {"Planned memory", plan().summary()}};
  if (result.best) facts.emplace_back("Best checkpoint", result.best_checkpoint);
  const auto attempt = [](const char* what, const std::function<void()>& write) {
    try {
      write();
    } catch (const std::runtime_error& error) {
      notice("{} was not written: {}", what, error.what());
    }
  };
  attempt("The report", [&] { write_report(metrics.path(), folder.path() / RunFolder::kReportFile, facts); });
  attempt("--log-metrics", [&] { copy_metrics(options_, metrics.path()); });
}

}  // namespace ferrule
