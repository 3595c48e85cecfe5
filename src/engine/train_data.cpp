#include "engine/train_data.h"

#include <algorithm>

#include "core/log.h"
#include "data/corpus.h"
#include "engine/records.h"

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

std::shared_ptr<const Corpus> open_corpus(Runtime& runtime, const TrainOptions& options, const DataSource& source,
                                          int64_t length) {
  DataOptions data = options.data;
  data.vocab_size = static_cast<size_t>(runtime.model().vocab_size());
  data.threads = runtime.threads();
  const fs::path cache =
      options.corpus.shards.empty() ? fs::path(options.output) / "shards" : fs::path(options.corpus.shards);
  const fs::path shards =
      data::holds_shards(source) ? source.files.front() : data::tokenize_once(source, runtime.folder(), data, cache);
  const Windowing windowing{length, options.corpus.masks_documents, Tokenizer::load(runtime.folder()).eos_id()};
  auto corpus = std::make_shared<const Corpus>(data::open_shards(shards, data.vocab_size), windowing);
  notice("{}: {} tokens in {} windows of {}", source.name, corpus->tokens(), corpus->windows(), length);
  return corpus;
}

// Memory depends on the windows' length alone.
Dataset stand_in_corpus(int64_t length) {
  constexpr size_t kWindows = 256;
  return {std::vector<Record>(kWindows, {{{std::vector<int32_t>(length), std::vector<uint8_t>(length, 1)}}})};
}

TrainData read_corpora(Runtime& runtime, const TrainOptions& options) {
  const int64_t length = options.data.max_seq_len > 0 ? static_cast<int64_t>(options.data.max_seq_len)
                                                      : std::min<int64_t>(runtime.max_context(), 2048);
  TrainData data{.max_seq_len = static_cast<size_t>(length)};
  if (options.model.plan_only) {
    data.train = stand_in_corpus(length);
    if (!options.eval_dataset.empty() || !options.eval_split.empty()) data.evaluation = data.train;
    return data;
  }
  const auto [train, evaluation] = find_sources(options);
  data.name = train.name;
  data.train.corpus = open_corpus(runtime, options, train, length);
  data.train.fingerprint = data.train.corpus->fingerprint();
  if (evaluation)
    data.evaluation =
        Dataset{open_corpus(runtime, options, *evaluation, length)->sample(options.corpus.evaluation_tokens)};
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
  data.rewards = std::make_unique<Rewards>(options.rewards, Tokenizer::load(runtime.folder()));
  data.rewards->check(data.train, train);
  if (evaluation) data.rewards->check(*data.evaluation, *evaluation);
  return data;
}

}  // namespace ferrule
