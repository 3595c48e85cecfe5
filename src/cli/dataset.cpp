#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"
#include "core/log.h"
#include "core/printable.h"
#include "data/dataset_split.h"
#include "data/dataset_tools.h"
#include "data/record_file.h"
#include "data/shards.h"
#include "jobs/records.h"
#include "jobs/tables/common.h"
#include "train/stage.h"

namespace ferrule::cli {
namespace {

struct DatasetJob {
  std::string action;
  ModelOptions model{.device = "cpu", .random_weights = true, .on_download = show_download};
  Stage stage = Stage::Supervised;
  DataLocation location{.on_download = show_download};
  DataOptions data;
  size_t line = 1;
  size_t count = 1;
  SplitOptions split;
  bool json = false;

  // Only its config and tokenizer are read.
  RecordReader reader() const {
    settings::require(model.model, "--model, for its tokenizer and chat template,");
    Runtime runtime(model);
    return {runtime, data};
  }
};

void validate(DatasetJob& job, const DataSource& source) {
  constexpr size_t kMostShown = 20;
  size_t bad = 0;
  std::string errors;
  // The bad records are wanted here either way, and the flag only decides whether they are an error.
  const bool skips = std::exchange(job.data.skip_bad_records, false);
  job.data.on_bad_record = [&](const std::string& error) {
    if (++bad <= kMostShown) errors += '\n' + printable_message(error);
  };
  Json figures;
  try {
    if (job.model.model.empty() || job.location.is_corpus) {
      figures = {{"records", check_layouts(source, job.data, job.location.is_corpus)}};
    } else {
      const Dataset dataset = job.reader().read(source);
      figures = {{"records", dataset.size()}, {"cut_records", dataset.cut}, {"dropped_records", dataset.dropped}};
    }
  } catch (const InputError& error) {
    if (bad == 0) throw;
    throw InputError("{} has {} bad records or more:{}\n{}", source.name, bad, errors, error.what());
  }
  if (bad > 0) {
    const std::string listed =
        format_text("{} has {} bad record{}{}:{}", source.name, bad, bad > 1 ? "s" : "",
                    bad > kMostShown ? format_text(", of which the first {} are", kMostShown) : "", errors);
    if (!skips) throw InputError("{}", listed);
    notice("{}", listed);
  }
  if (skips) figures["skipped_records"] = bad;
  const auto records = figures["records"].get<size_t>();
  if (records == 0) throw InputError("{} has no records", source.name);
  print(job.json ? json_text(figures) + '\n'
                 : format_text("{}: {} records can be used by {}.\n", source.name, records, name_of(job.stage)));
}

void show_lengths(const DatasetJob& job, const DataSource& source) {
  const Dataset dataset = job.reader().read(source);
  std::vector<int64_t> tokens;
  std::vector<int64_t> trained;
  for (const Record& record : dataset.records) {
    for (const Sequence& sequence : record.sequences) {
      tokens.push_back(std::ssize(sequence.ids));
      trained.push_back(std::ranges::count(sequence.trained, 1));
    }
  }
  Json figures = {{"records", dataset.size()},
                  {"sequences", tokens.size()},
                  {"cut_records", dataset.cut},
                  {"dropped_records", dataset.dropped},
                  {"skipped_records", dataset.skipped}};
  constexpr const char* kRow = "{:<16}{:>12}{:>8}{:>8}{:>8}{:>8}{:>8}\n";
  std::string table =
      format_text(kRow, format_text("{} sequences", tokens.size()), "total", "least", "median", "90%", "99%", "most");
  for (const auto& [name, lengths] : {std::pair{"tokens", &tokens}, {"trained_tokens", &trained}}) {
    const auto [total, least, median, p90, p99, most] = LengthFigures::of(*lengths);
    figures[name] = {{"total", total}, {"least", least}, {"median", median},
                     {"p90", p90},     {"p99", p99},     {"most", most}};
    table += format_text(kRow, name, total, least, median, p90, p99, most);
  }
  print(job.json ? json_text(figures) + '\n' : table);
}

void preview(const DatasetJob& job, const DataSource& source) {
  const RecordReader reader = job.reader();
  const Dataset dataset = reader.read(source);
  auto record = std::ranges::find_if(dataset.records, [&](const Record& own) { return own.line >= job.line; });
  if (record == dataset.records.end())
    throw InputError("--line {}: the last record of {} is at {}", job.line, source.name, dataset.records.back().line);
  Json records = Json::array();
  std::string text;
  for (; record != dataset.records.end() && records.size() < job.count; ++record) {
    Json sequences = Json::array();
    for (const Sequence& sequence : record->sequences) {
      const char* side = record->chosen == 0 ? "" : sequences.size() < record->chosen ? ", chosen" : ", rejected";
      text +=
          format_text("--- {}{}: {} tokens, {} of them trained\n", data::place_of(source, record->file, record->line),
                      side, sequence.ids.size(), std::ranges::count(sequence.trained, 1));
      Json parts = Json::array();
      for (const auto& [part, trained] : stretches_of(sequence, reader.tokenizer())) {
        parts.push_back({{"text", part}, {"trained", trained}});
        text += trained ? "⟦" + printable(part) + "⟧" : printable(part);
      }
      text += '\n';
      sequences.push_back({{"ids", sequence.ids}, {"trained", sequence.trained}, {"parts", parts}});
    }
    records.push_back({{"line", record->line}, {"sequences", sequences}});
  }
  print(job.json ? json_text({{"records", records}}) + '\n' : text);
}

void split(const DatasetJob& job, const DataSource& source) {
  settings::require(job.split.output.string(), "--output");
  const auto [train, valid, test] = split_dataset(source, job.data, job.split);
  const std::string output = job.split.output.string();
  print(job.json ? json_text({{"train", train}, {"valid", valid}, {"test", test}, {"output", output}}) + '\n'
                 : format_text("Wrote {} records to train on, {} to validate and {} to test to {}\n", train, valid,
                               test, output));
}

void add_settings(settings::Table& table, DatasetJob& job) {
  const std::vector<std::string> encoding = {"validate", "lengths", "preview"};
  table.choice("action", {"validate", "lengths", "preview", "split"}, job.action,
               "List bad records, count tokens, show which are trained, or hold some records out");
  table.named("--stage", {kStageNames.begin(), kStageNames.end()}, job.stage, "The command that will read it");
  add_text_settings(table, job.model);
  table.at("--model").only_for(encoding).help = "Whose tokenizer and chat template apply; optional for validate";
  table.at("--lora").help = "An adapter, whose own tokenizer and template come first";
  add_data_settings(table, job.location, job.data);
  for (const char* flag : {"--lora", "--chat-template", "--allow-special-tokens", "--max-seq-len"})
    table.at(flag).only_for(encoding).needs("--model");
  table.group("For preview");
  table.integer("--line", job.line, {1, 0x1p53}, "Start with the record at or after this line or row")
      .only_for({"preview"});
  table.integer("--count", job.count, {1}, "Records to show").only_for({"preview"});
  table.group("For split");
  table.text("-o,--output", "DIR", job.split.output, "Gets train.jsonl, valid.jsonl and test.jsonl")
      .only_for({"split"});
  table.number("--valid", job.split.valid, {0}, "The share of the records for validation, or their number")
      .only_for({"split"});
  table.number("--test", job.split.test, {0}, "The same for the test").only_for({"split"});
  table.integer("--seed", job.split.seed, {0, 0x1p53}, "Of the draw").only_for({"split"});
  table.toggle("--overwrite", job.split.overwrite, "Replace those files").only_for({"split"});
}

}  // namespace

void dataset(Invocation& call) {
  DatasetJob job;
  settings::Table table;
  add_settings(table, job);
  if (!call.parse(table)) return;
  settings::require(job.action, "an action, validate, lengths, preview or split,");
  require_dataset(job.location);
  table.check("dataset", job.action);
  job.json = call.json;
  job.location.output = job.split.output;
  job.data.kind = record_kind(job.stage);
  if (job.stage == Stage::Pretraining) {
    if (job.action == "lengths" || job.action == "preview")
      throw InputError("pretraining cuts its text into windows of one length, and trains all of it");
    table.refuse({"--lora", "--chat-template", "--allow-special-tokens"}, "pretraining reads plain text");
    job.location.is_corpus = true;
  }

  const DataSource source = job.location.find(DataLocation::Use::Training);
  if (data::holds_shards(source) && (job.model.model.empty() || job.location.is_corpus))
    throw InputError("{} holds token shards, which are checked when training starts", source.name);
  if (job.action == "validate") return validate(job, source);
  if (job.action == "lengths") return show_lengths(job, source);
  job.action == "preview" ? preview(job, source) : split(job, source);
}

}  // namespace ferrule::cli
