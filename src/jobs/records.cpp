#include "jobs/records.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "data/skipped_records.h"
#include "jobs/reading_memory.h"
#include "train/steps.h"

namespace ferrule {

RecordReader::RecordReader(Runtime& runtime, DataOptions options)
    : text_(ModelText::load(runtime.text_options())), options_(std::move(options)) {
  if (options_.max_seq_len == 0) options_.max_seq_len = std::min<size_t>(runtime.max_context(), 8192);
  options_.vocab_size = static_cast<size_t>(runtime.model().vocab_size());
  options_.threads = runtime.threads();
  options_.memory_bytes = memory_for_reading(runtime);
  resident_at_start_ = os::resident_memory();
}

Dataset RecordReader::read(const DataSource& source) const {
  const std::string& path = source.name;
  DataOptions options = options_;
  const size_t taken =
      std::max(os::resident_memory(), resident_at_start_) - resident_at_start_;  // by earlier data sets
  options.memory_bytes -= std::min(taken, options.memory_bytes);
  const data::SkippedRecords skipped(options);
  Dataset dataset = load_dataset(source, text_, options);
  dataset.skipped = skipped.count();
  const Sequences sequences = all_sequences(dataset);
  notice("{}: {} records, {} tokens{}", path, dataset.records.size(), token_count(sequences),
         options_.kind == RecordKind::Prompt ? "" : format_text(", {} of them trained", trained_count(sequences)));
  dataset.survey.report(path);
  data::SkippedRecords::report(path, dataset.skipped);
  if (dataset.cut > 0) notice("{}: {} records were cut to --max-seq-len {}", path, dataset.cut, options_.max_seq_len);
  if (const size_t empty = dataset.dropped - dataset.survey.labelled_bad(); empty > 0)
    notice("{}: {} records were dropped, having nothing left to train on", path, empty);
  return dataset;
}

}  // namespace ferrule
