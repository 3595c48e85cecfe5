#include "data/documents.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "data/layouts.h"
#include "data/record_file.h"
#include "data/skipped_records.h"
#include "data/text_reader.h"

namespace ferrule::data {

size_t for_each_text(const DataSource& source, const DataOptions& options,
                     const std::function<void(std::span<const std::string>)>& take) {
  // A batch's tokens and words take several times its bytes.
  const size_t batch_bytes = std::min(size_t{8} << 20, options.memory_bytes / 32);
  std::vector<std::string> texts;
  size_t bytes = 0;
  bool has_text = false;
  DataSource corpus = source;
  corpus.is_corpus = true;
  DataOptions counting = options;
  const SkippedRecords skipped(counting);
  for_each_record(corpus, counting, [&](RawRecord raw) {
    std::string text;
    try {
      const auto read = [&](const Json& record) { text = read_document(record, options); };
      read_record(source, std::exchange(raw, {}), read, ". --text-column names another field");
    } catch (const InputError& error) {
      if (!counting.on_bad_record) throw;
      counting.on_bad_record(error.what());
    }
    if (is_blank(text)) return;
    has_text = true;
    bytes += sizeof(std::string) + texts.emplace_back(std::move(text)).size();
    if (bytes <= batch_bytes) return;
    take(std::exchange(texts, {}));
    bytes = 0;
  });
  SkippedRecords::report(source.name, skipped.count());
  if (!has_text) throw InputError("{} has no text", source.name);
  if (!texts.empty()) take(texts);
  return skipped.count();
}

}  // namespace ferrule::data
