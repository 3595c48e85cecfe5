#include "data/dataset.h"

#include <xxhash.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/os.h"
#include "core/parallel.h"
#include "data/example_encoder.h"
#include "data/layouts.h"
#include "data/record_file.h"
#include "text/unicode.h"

namespace ferrule {
namespace {

constexpr size_t kMaxRecordBytes = size_t{64} << 20;

Json parse_record(std::string_view json, const std::string& origin) {
  if (json.size() > kMaxRecordBytes) {
    throw InputError("{}: the record is larger than {}; split it", origin, format_bytes(kMaxRecordBytes));
  }
  if (text::valid_utf8_length(json) < json.size()) throw InputError("{}: not UTF-8; save the file as UTF-8", origin);
  if (json == "{" || json == "{\r") {
    throw InputError("{}: a record spans several lines; give one object a line, or one JSON array", origin);
  }
  try {
    return parse_json(json, origin);
  } catch (const InputError& error) {
    // The parser counts lines from the start of the record, which would contradict the file's.
    const std::string message = text::replaced(error.what(), "error at line 1, ", "error at ");
    throw InputError("{}", text::replaced(message, "error at line ", "error at the record's line "));
  }
}

// Each piece is hashed under the hash so far, so that boundaries count too.
uint64_t fingerprint_of(const std::vector<Record>& records) {
  uint64_t hash = 0;
  for (const Record& record : records) {
    hash += record.sequences.size();
    for (const Sequence& sequence : record.sequences) {
      hash = XXH3_64bits_withSeed(sequence.ids.data(), sequence.ids.size() * sizeof(int32_t), hash);
      hash = XXH3_64bits_withSeed(sequence.trained.data(), sequence.trained.size(), hash);
    }
  }
  return hash;
}

InputError nothing_left(const std::string& name, const Dataset& dataset, const DataOptions& options) {
  if (dataset.dropped == 0) return InputError("{} has no records", name);
  if (dataset.cut == 0) return InputError("{}: none of its {} records has a text or an answer", name, dataset.dropped);
  return InputError("{}: none of its {} records has anything to train on within {} tokens; raise --max-seq-len", name,
                    dataset.dropped, options.max_seq_len);
}

}  // namespace

Dataset load_dataset(const std::filesystem::path& path, const Tokenizer& tokenizer, const ChatTemplate* chat_template,
                     const DataOptions& options) {
  data::check_columns(options);
  const std::string name = path.string();
  const std::string contents = data::read_record_file(path);
  const std::vector<data::RawRecord> raw = data::split_records(contents, name);

  const data::ExampleEncoder encoder(tokenizer, chat_template, options);
  std::vector<data::EncodedExample> encoded(raw.size());
  parallel_tasks(raw.size(), options.threads, [&](size_t index) {
    if (os::stop_requested()) throw Interrupted("stopped while reading the data set");
    const std::string origin = format_text("{} line {}", name, raw[index].line);
    const Json record = parse_record(raw[index].json, origin);
    try {
      encoded[index] = encoder.encode(data::read_example(record, options, chat_template != nullptr));
    } catch (const InputError& error) {
      throw InputError("{}: {}", origin, error.what());
    }
  });

  Dataset dataset;
  for (size_t index = 0; index < raw.size(); ++index) {
    if (encoded[index].cut) ++dataset.cut;
    if (encoded[index].sequences.empty()) {
      ++dataset.dropped;
    } else {
      dataset.records.push_back({std::move(encoded[index].sequences), raw[index].line});
    }
  }
  if (dataset.records.empty()) throw nothing_left(name, dataset, options);
  dataset.fingerprint = fingerprint_of(dataset.records);
  return dataset;
}

}  // namespace ferrule
