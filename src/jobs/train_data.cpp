#include "jobs/train_data.h"

#include <algorithm>

#include "core/log.h"
#include "data/corpus.h"
#include "data/token_cache.h"
#include "jobs/reading_memory.h"
#include "jobs/records.h"
#include "ranks/group.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

struct Sources {
  DataSource train;
  std::optional<DataSource> evaluation;
};

Sources find_sources(const TrainOptions& options) {
  DataLocation location = options.dataset;
  location.is_corpus = options.settings.objective.stage == Stage::Pretraining;
  location.output = options.output;
  location.further_outputs = {options.metrics_copy, options.corpus.shards};
  const bool is_held = !options.records.empty();
  if (is_held && !(location.subset + location.split).empty())
    throw InputError("--subset and --split are for a folder or a hub id, not for a list of records");
  Sources sources{is_held ? DataSource{"the data set", {}, options.records}
                          : location.find(DataLocation::Use::Training)};
  if (!options.eval_records.empty()) {
    sources.evaluation = DataSource{"the data set for evaluation", {}, options.eval_records};
  } else if (!options.eval_dataset.empty() || !options.eval_split.empty()) {
    if (!options.eval_dataset.empty() && std::vector{options.eval_dataset} != location.paths) {
      location.paths = {options.eval_dataset};
      location.subset.clear();
    }
    location.split = options.eval_split;
    sources.evaluation = location.find(DataLocation::Use::Validation);
  } else if (options.evaluates_own_split && !is_held) {
    sources.evaluation = location.own_validation();
    if (sources.evaluation)
      notice("Evaluating on the validation split of {}; --no-eval turns that off", sources.train.name);
  }
  return sources;
}

DataOptions corpus_options(Runtime& runtime, const TrainOptions& options) {
  DataOptions data = options.data;
  data.vocab_size = static_cast<size_t>(runtime.model().vocab_size());
  data.threads = runtime.threads();
  data.memory_bytes = memory_for_reading(runtime);
  return data;
}

// How the job names its corpus, which stays the same when the files change.
std::string label_of(const std::vector<std::string>& paths, const std::string& subset, const std::string& split) {
  std::string label = subset + '\n' + split;
  for (const std::string& path : paths) label += '\n' + (fs::exists(path) ? fs::canonical(path).string() : path);
  return label;
}

std::shared_ptr<const Corpus> open_corpus(Runtime& runtime, data::TokenCache& cache, const DataSource& source,
                                          const std::string& label, const Windowing& windowing) {
  DataSource text = source;
  text.files.clear();
  std::vector<fs::path> folders;
  for (const fs::path& file : source.files) (data::holds_shards(file) ? folders : text.files).push_back(file);
  if (folders.empty() || !text.files.empty()) folders.push_back(cache.tokenize_once(text, label));
  std::vector<data::Shard> shards;
  for (const fs::path& folder : folders) {
    cache.keep(folder);
    std::ranges::move(data::open_shards(folder, static_cast<size_t>(runtime.model().vocab_size())),
                      std::back_inserter(shards));
  }
  auto corpus = std::make_shared<const Corpus>(std::move(shards), windowing);
  notice("{}: {} tokens in {} windows of {}", source.name, corpus->tokens(), corpus->windows(), windowing.length);
  return corpus;
}

TrainData read_corpora(Runtime& runtime, const TrainOptions& options) {
  const int64_t length = options.data.max_seq_len > 0 ? static_cast<int64_t>(options.data.max_seq_len)
                                                      : std::min<int64_t>(runtime.max_context(), 2048);
  TrainData data{.max_seq_len = static_cast<size_t>(length)};
  if (options.model.plan_only) {
    data.train.corpus = std::make_shared<const Corpus>(Corpus::stand_in(length));
    if (!options.eval_dataset.empty() || !options.eval_split.empty()) data.evaluation = data.train;
    return data;
  }
  const auto [train, evaluation] = find_sources(options);
  data.name = train.name;
  const bool owns_cache = options.corpus.shards.empty();
  data::TokenCache cache(owns_cache ? fs::path(options.output) / "shards" : fs::path(options.corpus.shards),
                         runtime.folder(), corpus_options(runtime, options));
  const Windowing windowing{length, options.corpus.masks_documents, Tokenizer::load(runtime.folder()).eos_id()};
  const DataLocation& asked = options.dataset;
  data.train.corpus = open_corpus(runtime, cache, train, label_of(asked.paths, asked.subset, asked.split), windowing);
  data.train.fingerprint = data.train.corpus->fingerprint();
  if (evaluation) {
    const std::string label = label_of(options.eval_dataset.empty() ? asked.paths : std::vector{options.eval_dataset},
                                       asked.subset, "evaluation " + options.eval_split);
    data.evaluation =
        Dataset{open_corpus(runtime, cache, *evaluation, label, windowing)->sample(options.corpus.evaluation_tokens)};
  }
  // The first rank reads before the others, so it removes nothing that they have open.
  if (options.replicas == nullptr || options.replicas->leads())
    owns_cache ? cache.remove_unused() : cache.remove_outdated();
  return data;
}

}  // namespace

TrainData read_train_data(Runtime& runtime, const TrainOptions& options) {
  const Stage stage = options.settings.objective.stage;
  if (stage == Stage::Pretraining) return read_corpora(runtime, options);
  DataOptions layout = options.data;
  layout.kind = record_kind(stage);
  const auto [train, evaluation] = find_sources(options);
  const RecordReader reader(runtime, layout);
  TrainData data{.train = reader.read(train), .max_seq_len = reader.max_seq_len(), .name = train.name};
  if (evaluation) data.evaluation = reader.read(*evaluation);
  if (stage != Stage::Grpo) return data;
  data.rewards = std::make_unique<Rewards>(options.rewards, reader.text().tokenizer);
  data.stop_ids = reader.text().stop_ids;
  data.rewards->check(data.train, train);
  if (evaluation) data.rewards->check(*data.evaluation, *evaluation);
  return data;
}

}  // namespace ferrule
