#include "data/dataset_tools.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/error.h"
#include "data/layouts.h"
#include "data/record_file.h"

namespace ferrule {

size_t check_layouts(const DataSource& source, const DataOptions& options, bool is_corpus) {
  data::check_columns(options);
  size_t sound = 0;
  data::Survey survey;
  data::for_each_record(source, options, [&](const data::RawRecord& raw) {
    try {
      data::read_record(source, raw, [&](const Json& record) {
        if (is_corpus) return void(data::read_document(record, options));
        const data::Reading reading = data::read_layout(record, raw.json, options, true);
        survey.add(reading.layout, reading.left_out, reading.labelled_bad);
      });
      ++sound;
    } catch (const InputError& error) {
      options.on_bad_record(error.what());
    }
  });
  survey.report(source.name);
  return sound - survey.labelled_bad();
}

LengthFigures LengthFigures::of(std::vector<int64_t> lengths) {
  std::ranges::sort(lengths);
  const auto percentile = [&](size_t percent) { return lengths.at((lengths.size() * percent + 99) / 100 - 1); };
  return {std::reduce(lengths.begin(), lengths.end()),
          lengths.at(0),
          percentile(50),
          percentile(90),
          percentile(99),
          lengths.back()};
}

std::vector<Stretch> stretches_of(const Sequence& sequence, const Tokenizer& tokenizer) {
  std::vector<Stretch> stretches;
  StreamDecoder decoder(tokenizer);
  for (size_t at = 0; at < sequence.ids.size(); ++at) {
    const bool trained = sequence.trained[at] != 0;
    if (stretches.empty() || stretches.back().trained != trained) stretches.push_back({.trained = trained});
    stretches.back().text += decoder.push(sequence.ids[at]);
  }
  if (!stretches.empty()) stretches.back().text += decoder.finish();
  return stretches;
}

}  // namespace ferrule
