#include "jobs/tokenizer_job.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/output_files.h"
#include "core/files.h"
#include "core/log.h"
#include "data/documents.h"
#include "jobs/run_output.h"
#include "jobs/tables/common.h"
#include "text/bpe_trainer.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

// Weights count too, since another tokenizer would make them useless.
std::vector<fs::path> held_in(const fs::path& folder) {
  return entries_in(folder, [](const std::string& name) { return is_tokenizer_file(name) || is_weights_file(name); });
}

[[noreturn]] void refuse_output(const TokenizerOptions& options, const fs::path& held) {
  throw OutputInUse("{} already holds {}; add --overwrite, or choose another --output", options.output,
                    is_weights_file(held.filename().string()) ? "a model or an adapter" : "a tokenizer");
}

void protect_corpus(const TokenizerOptions& options, const DataSource& corpus) {
  const fs::path output = resolved(options.output);
  for (const fs::path& file : corpus.files) {
    for (const fs::path& place : places_of(file)) {
      if (place.parent_path() != output || !is_tokenizer_file(place.filename().string())) continue;
      throw InputError("a tokenizer in --output {} would replace {}, which --dataset reads; choose another folder",
                       options.output, file.string());
    }
  }
}

void move_into_output(const TokenizerOptions& options, const fs::path& made) {
  for (const fs::path& held : held_in(options.output)) {
    const fs::path twin = made / held.filename();
    if (!options.overwrite && !(options.accepts_same && fs::exists(twin) && read_file(twin) == read_file(held)))
      refuse_output(options, held);
  }
  // tokenizer.json goes first and comes last, so that a crash leaves no mix that passes for a tokenizer.
  const fs::path output = options.output;
  fs::remove(output / "tokenizer.json");
  for (const fs::path& stale : entries_in(output, is_tokenizer_file)) fs::remove_all(stale);
  std::vector<fs::path> files = entries_in(made, is_tokenizer_file);
  std::ranges::stable_partition(files, [](const fs::path& file) { return file.filename() != "tokenizer.json"; });
  for (const fs::path& file : files) fs::rename(file, output / file.filename());
  os::sync_folder(output);
}

}  // namespace

void add_tokenizer_settings(settings::Table& table, TokenizerOptions& options) {
  add_source_settings(table, options.corpus, options.data);
  table.at("--dataset").help = "Text, as pretrain takes it. Several are joined";
  table.at("--sample-by").by_default("document");
  table.at("--text-column").by_default("text").help = "The field with the text";
  table.integer("--vocab-size", options.size, {BpeTrainer::kSmallestSize, 1 << 24},
                "Tokens, the special ones included");
  add_threads_setting(table, options.threads);
  table.text("-o,--output", "DIR", options.output, "Where its files go").naming(settings::Path::Place);
  table.toggle("--overwrite", options.overwrite, "Replace the tokenizer that is there");
}

void check_tokenizer_options(const TokenizerOptions& options) {
  require_dataset(options.corpus);
  settings::require(options.output, "--output");
}

Json train_tokenizer(TokenizerOptions options) {
  check_tokenizer_options(options);
  if (const auto held = held_in(resolved(options.output)); !held.empty() && !options.overwrite && !options.accepts_same)
    refuse_output(options, held.front());
  options.corpus.output = options.output;
  const DataSource corpus = options.corpus.find(DataLocation::Use::Training);
  protect_corpus(options, corpus);

  DataOptions& data = options.data;
  data.threads = options.threads > 0 ? static_cast<int>(options.threads) : os::usable_cores();
  BpeTrainer trainer;
  data::for_each_text(corpus, data,
                      [&](std::span<const std::string> texts) { trainer.count_words(texts, data.threads); });

  const os::File lock = lock_folder(
      options.output, format_text("another process is writing into {}; choose another --output", options.output));
  const fs::path made = fs::path(options.output) / ".unfinished";
  int64_t size = 0;
  try {
    fs::remove_all(made);
    size = trainer.write(made, options.size);
    move_into_output(options, made);
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove_all(made, ignored);
    throw;
  }
  fs::remove_all(made);
  if (size < options.size) notice("The text repeats enough for only {} tokens, not {}", size, options.size);
  return {{"vocab_size", size}, {"output", options.output}};
}

}  // namespace ferrule
