#include "jobs/run_output.h"

#include <algorithm>

#include "checkpoint/model_files.h"
#include "checkpoint/output_files.h"
#include "core/files.h"
#include "data/shards.h"
#include "data/token_cache.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;
using settings::Path;

bool is_own_log(const TrainOptions& options) {
  return resolved(options.metrics_copy) == resolved(fs::path(options.output) / RunFolder::kMetricsFile);
}

void check_metrics_copy(const TrainOptions& options) {
  if (options.metrics_copy.empty() || is_own_log(options)) return;
  const fs::path output = resolved(options.output);
  const fs::path copy = resolved(options.metrics_copy);
  const auto refuse = [&](const std::string& reason) {
    throw InputError("--log-metrics {} {}", options.metrics_copy, reason);
  };
  if (RunFolder::claims(output, copy)) refuse("is one of the run's own files; choose another name");
  if (is_within(output, copy) || (is_present(copy) && !fs::is_regular_file(copy))) refuse("is no regular file");
  if (!is_folder(copy.parent_path()) && !is_within(output, copy.parent_path()))
    refuse("is in a folder that does not exist; create it first");
  if (is_present(copy) && !options.overwrite && !MetricsLog::is_log(copy))
    refuse("holds something other than metrics; choose another file, or add --overwrite");
}

// An empty metrics.jsonl is what a run leaves that was stopped at once.
std::vector<fs::path> held_in(const fs::path& output) {
  std::vector<fs::path> held = RunFolder::contents(output);
  if (is_present(output / "config.json")) held.push_back(output / "config.json");
  std::erase_if(held, [](const fs::path& entry) {
    std::error_code unreadable;
    return !is_folder(entry) && fs::is_empty(entry, unreadable);
  });
  return held;
}

// Resuming may replace only what the run itself wrote, since its checkpoints can give that again.
void check_result_is_own(const fs::path& output, const fs::path& checkpoint) {
  const std::optional<ResultNote> note = ResultNote::read(output);
  for (const fs::path& file : entries_in(output, is_model_file)) {
    const bool is_written = is_present(checkpoint / file.filename());
    const bool is_own = is_written ? !note || is_folder(file) || std::ranges::count(note->digests, digest_of(file)) > 0
                                   : !is_weights_file(file.filename().string());
    if (is_own) continue;
    throw OutputInUse(
        "cannot resume, since {} is not what this run wrote, and would be lost. "
        "Move it away to go on from {}, or start again with --overwrite or another --output",
        file.string(), checkpoint.string());
  }
}

}  // namespace

std::vector<fs::path> JobInput::files(const fs::path& output) const {
  if (!is_folder(path)) return {path};
  if (kind == Path::Model) return entries_in(path, is_model_file);
  const fs::path skipped = resolved(output);
  std::vector<fs::path> found;
  for (auto entry = fs::recursive_directory_iterator(path, fs::directory_options::skip_permission_denied);
       entry != end(entry); ++entry) {
    if (entry->path().filename().string().starts_with('.') || (is_folder(*entry) && resolved(*entry) == skipped)) {
      entry.disable_recursion_pending();
    } else if (!is_folder(*entry)) {
      found.push_back(*entry);
    }
  }
  std::ranges::sort(found);
  return found;
}

std::vector<JobInput> inputs_of(const settings::Table& table) {
  std::vector<JobInput> inputs;
  for (const settings::Setting& setting : table.rows()) {
    for (const std::string& path : setting.paths()) {
      if (setting.path != Path::Place && is_present(path)) inputs.push_back({setting.flag(), setting.path, path});
    }
  }
  if (const settings::Setting* reward = table.find("--reward")) {
    constexpr std::string_view kSchema = "json-schema:";
    const settings::Value kinds = reward->get();
    for (const std::string& kind : std::get<std::vector<std::string>>(kinds)) {
      if (kind.starts_with(kSchema) && is_present(kind.substr(kSchema.size())))
        inputs.push_back({"--reward", Path::File, kind.substr(kSchema.size())});
    }
  }
  return inputs;
}

std::optional<ResumedCheckpoint> ResumedCheckpoint::newest_in(const fs::path& output) {
  const auto newest = RunFolder::newest_checkpoint(output);
  if (!newest) return std::nullopt;
  try {
    return ResumedCheckpoint{*newest, CheckpointState::read(*newest)};
  } catch (const InputError& error) {
    throw InputError("{}. Move {} away to resume from the checkpoint before it", error.what(), newest->string());
  }
}

void protect_inputs(const TrainOptions& options, const std::vector<JobInput>& inputs) {
  const fs::path output = resolved(options.output);
  const fs::path copy = options.metrics_copy.empty() ? fs::path() : resolved(options.metrics_copy);
  for (const JobInput& input : inputs) {
    // In a folder of data that is the output too, a run's own files are no data.
    const bool is_output = input.kind == Path::Data && resolved(input.path) == output;
    for (const fs::path& file : input.files(output)) {
      for (const fs::path& place : places_of(file)) {
        const bool is_claimed = RunFolder::claims(output, place);
        if (is_claimed && input.kind == Path::Model) {
          throw InputError(
              "--output {} holds the model, adapter or tokenizer that this run starts from; choose another folder",
              options.output);
        }
        if (is_claimed && (!is_output || (place == output / RunFolder::kMetricsFile && !MetricsLog::is_log(place)))) {
          throw InputError("a run in --output {} would replace {}, which {} reads; choose another folder",
                           options.output, file.string(), input.flag);
        }
        if (place == copy && !is_claimed &&
            (input.kind != Path::Data || file == input.path || !MetricsLog::is_log(file))) {
          throw InputError("--log-metrics {} would replace {}, which {} reads; choose another file",
                           options.metrics_copy, file.string(), input.flag);
        }
      }
    }
    if (!copy.empty() && input.kind == Path::Data && is_within(copy, resolved(input.path)) &&
        !is_within(copy, output)) {
      throw InputError(
          "--log-metrics {} is in the folder that {} reads, and would be taken for data; choose another file",
          options.metrics_copy, input.flag);
    }
  }
}

std::optional<ResumedCheckpoint> inspect_output(const TrainOptions& options) {
  check_metrics_copy(options);
  const fs::path output = is_folder(options.output) ? fs::path(options.output) : resolved(options.output);
  if (is_present(output) && !is_folder(output))
    throw InputError("--output {} is in the way, since it is no folder; choose another", options.output);
  if (options.overwrite) return std::nullopt;
  std::optional<ResumedCheckpoint> newest = options.resume ? ResumedCheckpoint::newest_in(output) : std::nullopt;
  if (newest) {
    check_result_is_own(output, newest->folder);
    return newest;
  }
  std::vector<fs::path> held = held_in(output);
  // A run that was killed before its first checkpoint has left only these, and starts afresh.
  if (options.resume) {
    std::erase_if(held, [](const fs::path& file) {
      return file.filename() == RunFolder::kMetricsFile ? MetricsLog::is_log(file)
                                                        : !is_model_file(file.filename().string());
    });
  }
  if (held.empty() || options.model.plan_only) return std::nullopt;
  if (RunFolder::newest_checkpoint(output)) {
    throw OutputInUse(
        "{} already holds a run; add --resume to go on with it or --overwrite to replace it, or choose another "
        "--output",
        options.output);
  }
  const std::string name = held.front().filename().string();
  const bool is_result = options.resume && is_weights_file(name);
  throw OutputInUse("{} already holds {}{}; add --overwrite to replace it, or choose another --output{}",
                    options.output, name, is_result ? ", and no checkpoint to resume from" : "",
                    is_result ? ". A new run trains those weights further if it gets them as --lora or --model" : "");
}

std::vector<fs::path> stale_shards(const TrainOptions& options, const std::vector<JobInput>& inputs) {
  const fs::path cache = resolved(options.output) / "shards";
  const std::string& named = options.corpus.shards;
  if (named.empty() ? options.settings.objective.stage == Stage::Pretraining : resolved(named) == cache) return {};
  std::vector<fs::path> stale = entries_in(cache, data::TokenCache::is_entry_name);
  std::erase_if(stale, [&](const fs::path& folder) {
    return !data::holds_shards(folder) ||
           std::ranges::any_of(inputs, [&](const JobInput& input) { return is_within(resolved(input.path), cache); });
  });
  return stale;
}

void copy_metrics(const TrainOptions& options, const fs::path& metrics) {
  if (options.metrics_copy.empty() || is_own_log(options)) return;
  check_metrics_copy(options);
  write_file(resolved(options.metrics_copy), read_file(metrics));
}

}  // namespace ferrule
