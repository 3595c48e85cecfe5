#include "engine/train_job.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/files.h"
#include "core/log.h"
#include "engine/export.h"
#include "engine/records.h"
#include "engine/trained_parts.h"
#include "placement/loader.h"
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

}  // namespace

TrainJob::TrainJob(TrainOptions options)
    : options_(std::move(options)),
      resumed_(inspect_output()),
      runtime_(model_options()),
      data_(read_data()),
      order_(data_.train, options_.settings.batching),
      settings_(result_settings()) {
  TrainingNeeds needs{data_.train, data_.evaluation ? &*data_.evaluation : nullptr, options_.settings, order_,
                      options_.recompute};
  if (resumed_) {
    resumed_->state.check_same_settings(settings_);
    if (resumed_->state.train.step > total_steps()) {
      throw InputError("cannot resume {}, since --epochs or --max-steps ends the run at step {}",
                       resumed_->folder.string(), total_steps());
    }
    needs.preferred = resumed_->state.plan;
  }
  planned_ = plan_training(runtime_, needs);
  if (options_.full) planned_.memory.advice += ", or --fine-tune-type lora";
}

std::optional<TrainJob::Resumed> TrainJob::inspect_output() const {
  const fs::path output = options_.output;
  if (options_.resume && options_.overwrite) throw InputError("give either --resume or --overwrite, not both");
  if (overwrites(output, options_.model.model) || overwrites(output, options_.model.lora)) {
    throw InputError("--output {} holds the model or adapter that this run starts from; choose another folder",
                     options_.output);
  }
  if (!options_.resume && !options_.overwrite && !options_.model.plan_only && RunFolder::holds_run(output)) {
    throw InputError(
        "{} already holds a run; add --resume to go on with it or --overwrite to replace it, or choose "
        "another --output",
        options_.output);
  }
  const auto newest = options_.resume ? RunFolder::newest_checkpoint(output) : std::nullopt;
  if (!newest) return std::nullopt;
  try {
    return Resumed{*newest, CheckpointState::read(*newest)};
  } catch (const InputError& error) {
    throw InputError("{}. Move {} away to resume from the checkpoint before it", error.what(), newest->string());
  }
}

ModelOptions TrainJob::model_options() const {
  ModelOptions model = options_.model;
  // The same threads give the same bits.
  if (resumed_ && model.threads == 0) model.threads = std::min<int64_t>(resumed_->state.threads, os::usable_cores());
  return model;
}

TrainJob::Data TrainJob::read_data() {
  if (options_.settings.embedding_learning_rate && !options_.full) {
    throw InputError("--embedding-lr needs --fine-tune-type full, since LoRA does not train the embedding");
  }
  choose_trained_parts(runtime_, options_.full, options_.lora);
  const RecordReader reader(runtime_, options_.data);
  Data data{reader.read(options_.dataset), std::nullopt, reader.max_seq_len()};
  if (!options_.eval_dataset.empty()) data.evaluation = reader.read(options_.eval_dataset);
  return data;
}

Config TrainJob::result_settings() {
  const TrainSettings& settings = options_.settings;
  const Schedule& schedule = settings.schedule;
  const Batching& batching = settings.batching;
  const AdapterConfig adapter = runtime_.source().adapter().value_or(AdapterConfig{});
  const auto optional = [](const std::optional<double>& value) { return value ? Json(*value) : Json(); };
  const auto digest = [](uint64_t fingerprint) { return format_text("fingerprint {:016x}", fingerprint); };
  // Causes come before their effects, since a refusal names the first difference.
  const Json named = {
      {"--fine-tune-type", options_.full ? "full" : "lora"},
      {"--dtype", name_of(runtime_.dtype())},
      {"--quantize or --quantization", runtime_.source().quantization()},
      {"--seed", batching.seed},
      {"--lora-r", adapter.rank},
      {"--lora-alpha", adapter.alpha},
      {"--lora-dropout", adapter.dropout},
      {"--use-rslora", adapter.rslora},
      {"--target-modules", adapter.target_modules},
      {"--model or --lora", digest(runtime_.source().fingerprint())},
      {"--max-seq-len", data_.train.cut > 0 ? Json(data_.max_seq_len) : Json()},
      {"the data of --dataset", digest(data_.train.fingerprint)},
      {"--tokens-per-step", batching.tokens_per_step},
      {"--batch-size times --gradient-accumulation-steps",
       batching.tokens_per_step > 0 ? 0 : batching.records_per_step},
      {"--no-shuffle", !batching.shuffle},
      {"--learning-rate", schedule.peak},
      {"--embedding-lr", optional(settings.embedding_learning_rate)},
      {"--lr-schedule", schedule.shape},
      {"--min-lr", optional(schedule.floor)},
      {"--warmup-steps", schedule.warmup_steps},
      {"--warmup-ratio", schedule.warmup_ratio},
      {"--lr-cycles", schedule.cycles},
      {"--lr-power", schedule.power},
      {"--wsd-stable-ratio", schedule.stable_ratio},
      {"the number of steps (--epochs or --max-steps)", schedule.depends_on_total() ? Json(total_steps()) : Json()},
      {"--weight-decay", settings.weight_decay},
      {"--max-grad-norm", settings.max_grad_norm}};
  return {named, "the run's settings"};
}

void TrainJob::restore(const Resumed& resumed, Trainer& trainer) {
  const auto load = [&](const char* name, const std::vector<NamedTensor>& tensors) {
    const TensorFiles file = TensorFiles::open_file(resumed.folder / name);
    check_stored(file, tensors, (resumed.folder / name).string());
    load_tensors(runtime_.device(), tensors, stored_values(file), runtime_.threads());
  };
  try {
    load(trained_weights_file(runtime_), trainer.optimizer.masters());
    load(CheckpointState::kMomentsFile, trainer.optimizer.moments());
  } catch (const InputError& error) {
    throw InputError("{}. Move {} away to resume from the checkpoint before it", error.what(), resumed.folder.string());
  }
  trainer.state = resumed.state.train;
  notice("Resuming from {}", resumed.folder.string());
}

TrainResult TrainJob::run(const std::function<void(const TrainProgress&)>& on_progress) {
  plan().require_fit();
  RunFolder folder(options_.output);
  notice("Memory: {}", plan().summary());
  Trainer trainer(runtime_.reserve(), runtime_.model(), runtime_.dtype(), options_.settings, order_, planned_.passes);
  runtime_.load();
  if (resumed_) restore(*resumed_, trainer);
  trainer.optimizer.refresh_working_copy();
  trainer.rehearse(planned_.graph_sizes);
  notice("Training {} parameters in {} for {} steps", trainer.optimizer.parameter_count(), name_of(runtime_.dtype()),
         total_steps());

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
                    .total_steps = total_steps(),
                    .evaluation_data = data_.evaluation ? all_sequences(*data_.evaluation) : Sequences{},
                    .peak_bytes = [&] { return runtime_.peak_bytes(); },
                    .write_checkpoint = write_checkpoint,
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
  }
  finish();
  return result;
}

void TrainJob::write_summaries(const RunFolder& folder, const TrainResult& result) {
  const auto& adapter = runtime_.source().adapter();
  const Schedule& schedule = options_.settings.schedule;
  write_report(
      folder.metrics_path(), folder.path() / "report.html",
      {{"Model", options_.model.model},
       {"Data", format_text("{} ({} records)", options_.dataset, data_.train.records.size())},
       {"Method", adapter ? format_text("LoRA, rank {}, alpha {}", adapter->rank, adapter->alpha) : "All weights"},
       {"Steps", format_text("{} of {}, {} skipped", result.state.step, total_steps(), result.state.skipped)},
       {"Learning rate", format_text("{}, {}", schedule.peak, schedule.shape)},
       {"Device", format_text("{}, {}", runtime_.device().info().description, name_of(runtime_.dtype()))},
       {"Speed", format_text("{:.0f} tokens/s", result.tokens_per_s())},
       {"Planned memory", plan().summary()}});
  if (!options_.metrics_copy.empty()) write_file(options_.metrics_copy, read_file(folder.metrics_path()));
}

}  // namespace ferrule
