#include "data/dataset.h"

#include <xxhash.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/os.h"
#include "core/parallel.h"
#include "data/corpus.h"
#include "data/example_encoder.h"
#include "data/layouts.h"
#include "data/record_file.h"
#include "data/shards.h"

namespace ferrule {
namespace {

// A side that is cut down to nothing takes the other with it.
data::EncodedExample encode_preference(const data::ExampleEncoder& encoder, std::vector<data::Example> sides,
                                       Record& record) {
  data::EncodedExample both = encoder.encode(std::move(sides[0]));
  data::EncodedExample rejected = encoder.encode(std::move(sides[1]));
  both.cut = both.cut || rejected.cut;
  record.chosen = both.sequences.size();
  if (both.sequences.empty() || rejected.sequences.empty()) return {{}, both.cut};
  std::ranges::move(rejected.sequences, std::back_inserter(both.sequences));
  for (Sequence& sequence : std::span(both.sequences).subspan(1)) sequence.joined = true;
  return both;
}

// It is what would come before an answer in training, and so what generation would be given.
data::EncodedExample encode_prompt(const data::ExampleEncoder& encoder, data::Example answered) {
  data::EncodedExample encoded = encoder.encode(std::move(answered));
  if (encoded.sequences.empty()) return encoded;
  Sequence& prompt = encoded.sequences.front();
  prompt.trained.erase(std::ranges::find(prompt.trained, 1), prompt.trained.end());
  prompt.ids.resize(prompt.trained.size());
  return {{std::move(prompt)}};
}

// With the heap's own bytes for each block, and the room that the list of records takes while it grows.
size_t bytes_of(const Record& record) {
  constexpr size_t kBlockBytes = 24;
  size_t bytes = 2 * sizeof(Record) + record.json.size() + kBlockBytes;
  for (const Sequence& sequence : record.sequences)
    bytes += sizeof(Sequence) + 2 * kBlockBytes + sequence.ids.size() * (sizeof(int32_t) + sizeof(uint8_t));
  return bytes;
}

// Encodes records on all threads, some megabytes at a time, so that only their tokens add up in memory.
class DatasetBuilder {
 public:
  DatasetBuilder(const DataSource& source, const ModelText& text, const DataOptions& options)
      : source_(source), options_(options), encoder_(text, options), chat_(text.has_template()) {}

  void add(data::RawRecord record) {
    waiting_bytes_ += waiting_.emplace_back(std::move(record)).json.size();
    if (waiting_bytes_ > size_t{4} << 20) encode_waiting();
  }

  void encode_waiting() {
    const std::vector<data::RawRecord> raw = std::exchange(waiting_, {});
    waiting_bytes_ = 0;
    std::vector<Outcome> outcomes(raw.size());
    parallel_tasks(raw.size(), options_.threads, [&](size_t index) {
      if (os::stop_requested()) throw Interrupted("stopped while reading the data set");
      try {
        outcomes[index] = encode(raw[index]);
      } catch (const InputError& error) {
        if (!options_.on_bad_record) throw;
        outcomes[index].error = error.what();
      }
    });
    for (Outcome& outcome : outcomes) keep(std::move(outcome));
  }

  Dataset dataset;

 private:
  struct Outcome {
    Record record;
    bool cut = false;
    std::string error;
    data::Reading reading;  // without its examples
  };

  Outcome encode(const data::RawRecord& raw) const {
    Outcome outcome{.record = {.line = raw.line, .file = raw.file}};
    data::read_record(source_, raw, [&](const Json& fields) {
      outcome.reading = data::read_layout(fields, raw.json, options_, chat_);
      std::vector<data::Example> examples = std::exchange(outcome.reading.examples, {});
      if (examples.empty()) return;
      data::EncodedExample encoded;
      if (options_.kind == RecordKind::Preference) {
        encoded = encode_preference(encoder_, std::move(examples), outcome.record);
      } else if (options_.kind == RecordKind::Prompt) {
        encoded = encode_prompt(encoder_, std::move(examples.front()));
        outcome.record.json = json_text(fields);
      } else {
        encoded = encoder_.encode(std::move(examples.front()));
      }
      if (encoded.hides_reasoning) outcome.reading.left_out.emplace_back("reasoning_content");
      outcome.record.sequences = std::move(encoded.sequences);
      outcome.cut = encoded.cut;
    });
    return outcome;
  }

  void keep(Outcome outcome) {
    if (!outcome.error.empty()) return options_.on_bad_record(outcome.error);
    dataset.survey.add(outcome.reading.layout, outcome.reading.left_out, outcome.reading.labelled_bad);
    dataset.cut += outcome.cut ? 1 : 0;
    if (outcome.record.sequences.empty()) {
      ++dataset.dropped;
      return;
    }
    held_bytes_ += bytes_of(outcome.record);
    if (held_bytes_ > options_.memory_bytes) {
      throw MemoryError(
          format_text("{}: the tokens up to here take {}, and {} are left for data; raise --max-memory, or use fewer "
                      "or shorter records",
                      data::place_of(source_, outcome.record.file, outcome.record.line), format_bytes(held_bytes_),
                      format_bytes(options_.memory_bytes)),
          held_bytes_, options_.memory_bytes);
    }
    dataset.records.push_back(std::move(outcome.record));
  }

  const DataSource& source_;
  const DataOptions& options_;
  data::ExampleEncoder encoder_;
  bool chat_;
  std::vector<data::RawRecord> waiting_;
  size_t waiting_bytes_ = 0;
  size_t held_bytes_ = 0;
};

InputError nothing_left(const std::string& name, const Dataset& dataset, const DataOptions& options) {
  if (dataset.dropped == 0) return InputError("{} has no records", name);
  if (dataset.survey.labelled_bad() == dataset.dropped)
    return InputError("{}: the label of each of its {} records marks a bad answer", name, dataset.dropped);
  if (dataset.cut == 0) return InputError("{}: none of its {} records has a text or an answer", name, dataset.dropped);
  return InputError("{}: none of its {} records has anything to train on within {} tokens; raise --max-seq-len", name,
                    dataset.dropped, options.max_seq_len);
}

}  // namespace

size_t Dataset::size() const { return corpus ? corpus->windows() : records.size(); }

// Each piece is hashed under the hash so far, so that boundaries count too.
uint64_t fingerprint_of(const std::vector<Record>& records) {
  uint64_t hash = 0;
  for (const Record& record : records) {
    hash += record.sequences.size() + record.chosen;
    if (!record.json.empty()) hash = XXH3_64bits_withSeed(record.json.data(), record.json.size(), hash);
    for (const Sequence& sequence : record.sequences) {
      hash = XXH3_64bits_withSeed(sequence.ids.data(), sequence.ids.size() * sizeof(int32_t), hash);
      hash = XXH3_64bits_withSeed(sequence.trained.data(), sequence.trained.size(), hash);
    }
  }
  return hash;
}

Dataset load_dataset(const DataSource& source, const ModelText& text, const DataOptions& options) {
  data::check_columns(options);
  if (data::holds_shards(source)) {
    if (options.kind != RecordKind::Answer)
      throw InputError("{} holds token shards, which have no prompts", source.name);
    return data::load_answer_shards(source.files.front(), options);
  }
  DatasetBuilder builder(source, text, options);
  try {
    data::for_each_record(source, options, [&](data::RawRecord record) { builder.add(std::move(record)); });
  } catch (const InputError&) {
    builder.encode_waiting();  // an earlier record's error comes first
    throw;
  }
  builder.encode_waiting();
  if (builder.dataset.records.empty()) throw nothing_left(source.name, builder.dataset, options);
  builder.dataset.fingerprint = fingerprint_of(builder.dataset.records);
  return std::move(builder.dataset);
}

}  // namespace ferrule
