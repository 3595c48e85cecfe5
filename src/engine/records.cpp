#include "engine/records.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/os.h"
#include "train/steps.h"

namespace ferrule {

RecordReader::RecordReader(Runtime& runtime, DataOptions options)
    : text_(ModelText::load(runtime.text_options())),
      memory_limit_(runtime.options().max_memory.of("cpu", runtime.device().info().host_memory)),
      options_(std::move(options)) {
  if (options_.max_seq_len == 0) options_.max_seq_len = std::min<size_t>(runtime.max_context(), 8192);
  options_.vocab_size = static_cast<size_t>(runtime.model().vocab_size());
  options_.threads = runtime.threads();
}

Dataset RecordReader::read(const DataSource& source) const {
  const std::string& path = source.name;
  DataOptions options = options_;
  options.memory_bytes = os::available_memory();
  // A limit that is too small for any job is the planner's to refuse, which knows the whole job's figures.
  constexpr size_t kLeastBytes = size_t{32} << 20;
  if (const size_t used = os::resident_memory(); memory_limit_)
    options.memory_bytes = std::min(options.memory_bytes, std::max(*memory_limit_, used + kLeastBytes) - used);
  size_t skipped = 0;
  if (options.skip_bad_records && !options.on_bad_record) {
    options.on_bad_record = [&](const std::string& error) {
      constexpr size_t kMostShown = 5;
      if (++skipped <= kMostShown) notice("Skipped {}", error);
    };
  }
  Dataset dataset = load_dataset(source, text_, options);
  dataset.skipped = skipped;
  const Sequences sequences = all_sequences(dataset);
  notice("{}: {} records, {} tokens{}", path, dataset.records.size(), token_count(sequences),
         options_.kind == RecordKind::Prompt ? "" : format_text(", {} of them trained", trained_count(sequences)));
  dataset.survey.report(path);
  if (skipped > 0) notice("{}: {} bad records were skipped", path, skipped);
  if (dataset.cut > 0) notice("{}: {} records were cut to --max-seq-len {}", path, dataset.cut, options_.max_seq_len);
  if (const size_t empty = dataset.dropped - dataset.survey.labelled_bad(); empty > 0)
    notice("{}: {} records were dropped, having nothing left to train on", path, empty);
  return dataset;
}

}  // namespace ferrule
