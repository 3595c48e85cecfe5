#include "engine/train_job.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/files.h"
#include "core/log.h"
#include "engine/export.h"
#include "engine/model_defaults.h"
#include "engine/run_settings.h"
#include "engine/trained_parts.h"
#include "placement/named_tensors.h"
#include "ranks/group.h"
#include "train/report.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

// Whether writing a run into `output` could replace `input`.
bool overwrites(const fs::path& output, const std::string& input) {
  if (input.empty() || !fs::exists(input) || !fs::exists(output)) return false;
  const fs::path folder = fs::is_directory(input) ? fs::canonical(input) : fs::canonical(input).parent_path();
  return folder == fs::canonical(output) || folder.parent_path() == fs::canonical(output) / "checkpoints";
}

struct Ready {};

}  // namespace

TrainJob::TrainJob(TrainOptions options)
    : options_(std::move(options)),
      resumed_(inspect_output()),
      runtime_(model_options()),
      teacher_(open_models()),
      data_(read_data()),
      order_(data_.train, options_.settings.batching),
      settings_(run_settings(runtime_, options_, data_, teacher_, total_steps())) {
  TrainingNeeds needs{data_.train, data_.evaluation ? &*data_.evaluation : nullptr, options_.settings, order_,
                      options_.recompute};
  if (const Group* group = options_.replicas) {
    join_replicas();
    needs.share = {group->rank(), group->size(), options_.settings.router_losses.any()};
  }
  if (resumed_) {
    resumed_->state.check_same_settings(settings_);
    if (resumed_->state.train.step > total_steps()) {
      throw InputError("cannot resume {}, since --epochs or --max-steps ends the run at step {}",
                       resumed_->folder.string(), total_steps());
    }
    needs.preferred = resumed_->state.plan;
  }
  planned_ = plan_training(runtime_, needs);
  if (options_.full && options_.settings.objective.stage != Stage::Pretraining)
    planned_.memory.advice += ", or --fine-tune-type lora";
}

std::optional<TrainJob::Resumed> TrainJob::inspect_output() const {
  if (options_.replicas != nullptr && !options_.replicas->leads()) return std::nullopt;
  const fs::path output = options_.output;
  if (options_.resume && options_.overwrite) throw InputError("give either --resume or --overwrite, not both");
  const bool is_new = !options_.model.config_file.empty();
  if ((!is_new && overwrites(output, options_.model.model)) || overwrites(output, options_.model.lora) ||
      overwrites(output, options_.teacher)) {
    throw InputError("--output {} holds the model or adapter that this run starts from; choose another folder",
                     options_.output);
  }
  if (!options_.resume && !options_.overwrite && !options_.model.plan_only && RunFolder::holds_run(output)) {
    throw InputError(
        "{} already holds a run; add --resume to go on with it or --overwrite to replace it, or choose "
        "another --output",
        options_.output);
  }
  return options_.resume ? newest_checkpoint() : std::nullopt;
}

std::optional<TrainJob::Resumed> TrainJob::newest_checkpoint() const {
  const auto newest = RunFolder::newest_checkpoint(options_.output);
  if (!newest) return std::nullopt;
  try {
    return Resumed{*newest, CheckpointState::read(*newest)};
  } catch (const InputError& error) {
    throw InputError("{}. Move {} away to resume from the checkpoint before it", error.what(), newest->string());
  }
}

void TrainJob::join_replicas() {
  Group& group = *options_.replicas;
  Json own = settings_.json();
  own["the data of --eval-dataset"] = data_.evaluation ? data_.evaluation->fingerprint : 0;
  const std::vector<std::string> all = group.exchange(json_text(own), Group::Wait::Stoppable);
  for (int rank = 1; rank < group.size() && group.leads(); ++rank) {
    const Json theirs = parse_json(all[rank], group.name_of(rank));
    for (const auto& [name, value] : own.items()) {
      if (theirs.value(name, Json()) == value) continue;
      throw InputError(
          "{} differs from rank 0 in {}: it has {}, and rank 0 has {}. All ranks need the same weights, data and flags",
          group.name_of(rank), name, json_text(theirs.value(name, Json())), json_text(value));
    }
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
    settings.objective.grpo.stop_ids = ModelText::load(runtime_.text_options()).stop_ids;
  }
  return data;
}

void TrainJob::restore(const Resumed& resumed, Trainer& trainer) {
  const auto load = [&](const char* name, const std::vector<NamedTensor>& tensors) {
    const TensorFiles file = TensorFiles::open_file(resumed.folder / name);
    check_stored(file, tensors, (resumed.folder / name).string());
    load_tensors(runtime_.device(), tensors, stored_values(file), runtime_.threads());
  };
  try {
    load(trained_weights_file(runtime_), as_exported(trainer.optimizer.masters()));
    load(CheckpointState::kMomentsFile, trainer.optimizer.moments());
  } catch (const InputError& error) {
    throw InputError("{}. Move {} away to resume from the checkpoint before it", error.what(), resumed.folder.string());
  }
  trainer.take_checkpoint(resumed.state.train);
}

void TrainJob::follow() {
  plan().require_fit();
  Trainer trainer(runtime_.reserve(), runtime_.model(), runtime_.dtype(), options_.settings, order_, planned_.passes,
                  options_.replicas);
  runtime_.load();
  trainer.take_starting_weights();
  trainer.rehearse(planned_.graph_sizes);
  options_.replicas->exchange(Ready{});
  trainer.follow(evaluation_data());
}

TrainResult TrainJob::run(const std::function<void(const TrainProgress&)>& on_progress) {
  plan().require_fit();
  RunFolder folder(options_.output);
  notice("Memory: {}", plan().summary());
  Trainer trainer(runtime_.reserve(), runtime_.model(), runtime_.dtype(), options_.settings, order_, planned_.passes,
                  options_.replicas);
  runtime_.load();
  trainer.take_starting_weights();
  if (resumed_) {
    restore(*resumed_, trainer);
    notice("Resuming from {}", resumed_->folder.string());
  }
  trainer.rehearse(planned_.graph_sizes);
  if (Group* group = options_.replicas) {
    group->exchange(Ready{}, Group::Wait::Stoppable);
    group->has_unsaved_work = true;
    notice("{} ranks share each step", group->size());
  }
  const double budget = options_.settings.time_budget;
  notice("Training {} parameters in {} for {}", trainer.optimizer.parameter_count(), name_of(runtime_.dtype()),
         budget > 0 ? format_text("{:g} s", budget) : format_text("{} steps", total_steps()));

  // Only now, when the job is sure to start, is anything of an earlier run touched.
  TrainResult result{.record = resumed_ ? resumed_->state.record : RunRecord{},
                     .cut = data_.train.cut,
                     .dropped = data_.train.dropped};
  if (options_.overwrite) folder.clear();
  folder.keep_metrics(result.record.metrics_bytes);

  const auto write_checkpoint = [&](const fs::path& checkpoint) {
    export_trained(runtime_, trainer.optimizer.masters(), checkpoint);
    save_tensors(runtime_.device(), trainer.optimizer.moments(), checkpoint / CheckpointState::kMomentsFile);
    CheckpointState{settings_, trainer.state, result.record, planned_.passes, runtime_.threads()}.write(checkpoint);
  };
  const auto finish = [&] {
    result.state = trainer.state;
    result.peak_bytes = runtime_.peak_bytes();
    if (trainer.state.step == 0) return;
    export_trained(runtime_, options_.full ? trainer.optimizer.working_copies() : trainer.optimizer.masters(),
                   folder.path());
    write_summaries(folder, result);
  };
  TrainingLoop loop{.trainer = trainer,
                    .folder = folder,
                    .record = result.record,
                    .cadence = options_.cadence,
                    .recovery = options_.recovery,
                    .evaluation_data = evaluation_data(),
                    .peak_bytes = [&] { return runtime_.peak_bytes(); },
                    .write_checkpoint = write_checkpoint,
                    .read_checkpoint =
                        [&] {
                          const Resumed newest = newest_checkpoint().value();
                          restore(newest, trainer);
                          result.record = newest.state.record;
                        },
                    .on_progress =
                        [&](const TrainProgress& progress) {
                          if (result.startup_seconds == 0) result.startup_seconds = started_.seconds();
                          if (on_progress) on_progress(progress);
                        }};
  try {
    loop.run();
  } catch (const Interrupted&) {
    finish();
    throw;
  } catch (const StepError&) {
    finish();
    throw;
  } catch (const RankLost&) {
    finish();
    throw;
  }
  finish();
  return result;
}

void TrainJob::write_summaries(const RunFolder& folder, const TrainResult& result) {
  const auto& adapter = runtime_.source().adapter();
  const Schedule& schedule = options_.settings.schedule;
  write_report(
      folder.metrics_path(), folder.path() / "report.html",
      {{"Stage", name_of(options_.settings.objective.stage)},
       {"Model", options_.model.config_file.empty() ? options_.model.model : options_.model.config_file},
       {"Data", format_text("{} ({} records)", data_.name, data_.train.size())},
       {"Method", adapter ? format_text("LoRA, rank {}, alpha {}", adapter->rank, adapter->alpha) : "All weights"},
       {"Steps", format_text("{}{}, {} skipped", result.state.step,
                             options_.settings.time_budget > 0 ? "" : format_text(" of {}", total_steps()),
                             result.state.skipped)},
       {"Learning rate", format_text("{}, {}", schedule.peak, schedule.shape)},
       {"Device", format_text("{}, {}", runtime_.device().info().description, name_of(runtime_.dtype()))},
       {"Speed", format_text("{:.0f} tokens/s", result.tokens_per_s())},
       {"Planned memory", plan().summary()}});
  if (!options_.metrics_copy.empty()) write_file(options_.metrics_copy, read_file(folder.metrics_path()));
}

}  // namespace ferrule
