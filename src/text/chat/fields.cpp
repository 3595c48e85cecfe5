#include "text/chat/fields.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/json_values.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

struct SpellingReader final : nlohmann::json_sax<Json> {
  bool number_float(number_float_t value, const string_t& spelling) override {
    return found.try_emplace({last_key, value}, spelling), true;
  }
  bool key(string_t& name) override { return last_key = folded_name(name), true; }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return true; }
  bool start_array(size_t /*size*/) override { return true; }
  bool end_object() override { return true; }
  bool end_array() override { return true; }
  bool parse_error(size_t /*at*/, const std::string& /*token*/, const Json::exception& /*error*/) override {
    return false;
  }

  std::string last_key;
  std::map<std::pair<std::string, double>, std::string> found;
};

}  // namespace

std::string NumberSpellings::of(std::string_view key, const Json& number) const {
  if (!number.is_number_float()) return json_text(number);
  if (!found_) {
    SpellingReader reader;
    Json::sax_parse(json_, &reader);
    found_ = std::move(reader.found);
  }
  const auto spelling = found_->find({folded_name(key), number.get<double>()});
  return spelling != found_->end() ? spelling->second : json_text(number);
}

LooseFields::LooseFields(const Json& object, const NumberSpellings& spellings)
    : object_(object), spellings_(spellings) {
  if (!object.is_object()) throw InputError("must be an object, not {}", object.type_name());
}

std::string_view LooseFields::first_of(Keys keys) const {
  const auto* const found = std::ranges::find_if(keys, [&](std::string_view key) { return has(key); });
  return found != keys.end() ? *found : std::string_view();
}

const Json* LooseFields::peek(std::string_view key) const {
  if (key.empty()) return nullptr;
  if (const auto exact = object_.find(key); exact != object_.end() && !exact->is_null()) return &*exact;
  const std::string wanted = folded_name(key);
  const Json* found = nullptr;
  for (auto field = object_.begin(); field != object_.end(); ++field) {
    if (field.key().size() < wanted.size() || field->is_null() || folded_name(field.key()) != wanted) continue;
    if (found != nullptr && *found != *field) throw InputError("two fields are called '{}'; rename one", wanted);
    found = &*field;
  }
  return found;
}

const Json& LooseFields::take(std::string_view key) {
  const Json* value = peek(key);
  if (value == nullptr) throw InputError("'{}' is missing; the fields are {}", key, names());
  read_.push_back(value);
  return *value;
}

std::string LooseFields::text(std::string_view key) {
  const Json& value = take(key);
  // A list may be one answer, or several that would each do.
  if (value.is_array()) throw InputError("'{}' must be a string, not a list", key);
  return spelled(key, value);
}

std::string LooseFields::spelled(std::string_view key, const Json& value) const {
  if (value.is_string()) return value.get<std::string>();
  return value.is_number() ? spellings_.of(key, value) : spaced_json(value);
}

std::vector<std::string> LooseFields::unread() const {
  std::vector<std::string> keys;
  for (auto field = object_.begin(); field != object_.end(); ++field) {
    const bool is_empty = field->empty() || (field->is_string() && field->get_ref<const std::string&>().empty());
    if (!is_empty && std::ranges::find(read_, &*field) == read_.end()) keys.push_back(field.key());
  }
  return keys;
}

std::string LooseFields::names() const {
  std::string names;
  for (auto field = object_.begin(); field != object_.end(); ++field) {
    if (names.size() > 200) return names + ", ...";
    names +=
        format_text("{}{}{}", names.empty() ? "" : ", ", text::quoted(field.key()), field->is_null() ? " (null)" : "");
  }
  return names.empty() ? "none" : names;
}

std::string folded_name(std::string_view name) {
  constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
  std::string plain(without_outer_blank(replaced(name, kNoBreakSpace, " ")));
  for (char& letter : plain) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return plain;
}

std::string quoted(std::string_view text) {
  constexpr size_t kMostBytes = 60;
  const std::string_view start = whole_characters(text, kMostBytes);
  const std::string escaped = json_text(start);
  return format_text("'{}{}'", escaped.substr(1, escaped.size() - 2), start.size() < text.size() ? "..." : "");
}

}  // namespace ferrule::text
