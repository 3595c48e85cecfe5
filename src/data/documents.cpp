#include "data/documents.h"

#include <utility>

#include "core/error.h"
#include "data/layouts.h"
#include "data/record_file.h"
#include "data/text_reader.h"

namespace ferrule::data {

void for_each_text(const DataSource& source, const DataOptions& options,
                   const std::function<void(std::span<const std::string>)>& take) {
  constexpr size_t kBatchBytes = size_t{8} << 20;
  std::vector<std::string> texts;
  size_t bytes = 0;
  DataOptions as_corpus = options;
  as_corpus.text_unit = corpus_unit(options);
  for_each_record(source, as_corpus, [&](const RawRecord& raw) {
    std::string text;
    const auto read = [&](const Json& record) { text = read_document(record, options); };
    read_record(source, raw, read, ". --text-column names another field");
    if (is_blank(text)) return;
    if (bytes > kBatchBytes) {
      take(std::exchange(texts, {}));
      bytes = 0;
    }
    bytes += texts.emplace_back(std::move(text)).size();
  });
  if (texts.empty()) throw InputError("{} has no text", source.name);
  take(texts);
}

}  // namespace ferrule::data
