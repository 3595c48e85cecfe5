#include "text/tokenizer_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/json_builder.h"

namespace ferrule::text {
namespace {

// Builds a document from parser events, but diverts the contents of model.vocab and model.merges.
class Reader final : public nlohmann::json_sax<Json> {
 public:
  Reader(JsonBuilder& document, Vocabulary& vocabulary, MergeList& merges)
      : document_(document), vocabulary_(vocabulary), merges_(merges) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*spelling*/) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool number_unsigned(number_unsigned_t value) override {
    return number_integer(static_cast<number_integer_t>(std::min<number_unsigned_t>(value, INT64_MAX)));
  }
  bool number_integer(number_integer_t value) override {
    if (table_ != Table::Vocabulary) return add(value);
    vocabulary_.add(key_, value);
    return true;
  }

  bool string(string_t& value) override {
    if (merges_.size() > kMaxTokenId) throw InputError("there are more than {} merges", kMaxTokenId);
    if (table_ == Table::MergePair) {
      merges_.add_half(value);
    } else if (table_ == Table::Merges) {
      add_spaced_merge(value);
    } else {
      add(value);
    }
    return true;
  }

  bool key(string_t& name) override {
    key_ = name;
    has_key_ = true;
    if (document_.depth() == 1) section_ = name;
    return true;
  }

  bool start_object(size_t /*size*/) override {
    if (!at_model_field("vocab")) return open(&JsonBuilder::open_object);
    table_ = Table::Vocabulary;
    return true;
  }

  bool start_array(size_t /*size*/) override {
    if (table_ == Table::Merges) {
      table_ = Table::MergePair;
      pair_start_ = merges_.halves();
    } else if (at_model_field("merges")) {
      table_ = Table::Merges;
    } else {
      open(&JsonBuilder::open_list);
    }
    return true;
  }

  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    throw InputError("not valid JSON: {}", message.substr(message.find("] ") + 2, 300));
  }

 private:
  enum class Table : uint8_t { None, Vocabulary, Merges, MergePair };

  bool at_model_field(std::string_view name) const {
    return table_ == Table::None && document_.depth() == 2 && section_ == "model" && key_ == name;
  }

  static InputError bad_merge(size_t index) { return InputError("merge {} is not a pair of tokens", index + 1); }

  void add_spaced_merge(std::string_view pair) {
    if (pair.starts_with("#version")) return;
    if (std::ranges::count(pair, ' ') != 1) throw bad_merge(merges_.size());
    merges_.add_half(pair.substr(0, pair.find(' ')));
    merges_.add_half(pair.substr(pair.find(' ') + 1));
  }

  void make_place() {
    if (table_ == Table::Vocabulary) throw InputError("the id of the token '{}' is not an integer", key_);
    if (table_ != Table::None) throw bad_merge(merges_.size());
    if (std::exchange(has_key_, false)) document_.key(key_);
  }

  bool add(Json value) {
    make_place();
    document_.add(std::move(value));
    return true;
  }

  bool open(void (JsonBuilder::*kind)()) {
    make_place();
    (document_.*kind)();
    return true;
  }

  bool close() {
    has_key_ = false;
    if (table_ == Table::MergePair && merges_.halves() != pair_start_ + 2) throw bad_merge(pair_start_ / 2);
    if (table_ == Table::None) document_.close();
    table_ = table_ == Table::MergePair ? Table::Merges : Table::None;
    return true;
  }

  JsonBuilder& document_;
  Vocabulary& vocabulary_;
  MergeList& merges_;
  std::string section_;
  std::string key_;
  bool has_key_ = false;  // the document gets a key only with its value, so those of the two tables stay out
  Table table_ = Table::None;
  size_t pair_start_ = 0;
};

}  // namespace

Json parse_tokenizer_file(std::string_view text, Vocabulary& vocabulary, MergeList& merges) {
  JsonBuilder document;
  Reader reader(document, vocabulary, merges);
  Json::sax_parse(text, &reader);
  return document.take();
}

}  // namespace ferrule::text
