// Lets the oracle tests reach the tokenizer, chat template and data set: one JSON request a line in, one reply out.

#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "core/error.h"
#include "data/dataset.h"
#include "text/chat_template.h"

namespace ferrule {
namespace {

Json describe(const Dataset& dataset) {
  Json records = Json::array();
  for (const Record& record : dataset.records) {
    Json sequences = Json::array();
    for (const Sequence& sequence : record.sequences) {
      sequences.push_back({{"ids", sequence.ids}, {"trained", sequence.trained}});
    }
    records.push_back(sequences);
  }
  return {{"records", records}, {"cut", dataset.cut}, {"dropped", dataset.dropped}};
}

class Probe {
 public:
  Json answer(const Json& request) {
    const auto model = request.at("model").get<std::string>();
    if (request.contains("render")) return {{"text", ChatTemplate::load(model).value().render(request["render"])}};

    const Tokenizer& tokenizer = tokenizer_of(model);
    if (request.contains("encode")) {
      return {{"ids", tokenizer.encode(request["encode"].get<std::string>(), request.value("special", false))}};
    }
    if (request.contains("decode")) {
      const auto ids = request["decode"].get<std::vector<int32_t>>();
      StreamDecoder stream(tokenizer);
      std::string streamed;
      for (const int32_t id : ids) streamed += stream.push(id);
      return {{"text", tokenizer.decode(ids)}, {"streamed", streamed + stream.finish()}};
    }
    if (request.contains("dataset")) {
      const DataOptions options{.max_seq_len = request.value("max_seq_len", size_t{0}), .threads = 2};
      const auto path = request["dataset"].get<std::string>();
      return describe(load_dataset(DataSource::of_file(path), ModelText::load({.model = model}), options));
    }
    return {{"size", tokenizer.size()}, {"eos_id", tokenizer.eos_id().value_or(-1)}};
  }

 private:
  const Tokenizer& tokenizer_of(const std::string& model) {
    if (!tokenizer_ || model != model_) tokenizer_ = Tokenizer::load(model);
    model_ = model;
    return *tokenizer_;
  }

  std::string model_;
  std::optional<Tokenizer> tokenizer_;
};

}  // namespace
}  // namespace ferrule

int main() try {
  ferrule::Probe probe;
  for (std::string line; std::getline(std::cin, line);) {
    try {
      // A strict dump, so that text which is not UTF-8 fails the test.
      std::cout << probe.answer(ferrule::Json::parse(line)).dump() << '\n' << std::flush;
    } catch (const ferrule::InputError& error) {
      std::cout << ferrule::json_text({{"error", error.what()}}) << '\n' << std::flush;
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
