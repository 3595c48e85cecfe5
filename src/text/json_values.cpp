#include "text/json_values.h"

#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    uint8_t byte = 0;
    const char* digits = text.data() + at + 1;
    if (text[at] == '%' && at + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      decoded += static_cast<char>(byte);
      at += 2;
    } else {
      decoded += text[at];
    }
  }
  return decoded;
}

}  // namespace

Types type_of(const Json& value) {
  if (value.is_number_float()) return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_number()) return kInteger;
  if (value.is_string()) return kString;
  if (value.is_boolean()) return kBoolean;
  if (value.is_array()) return kArray;
  return value.is_object() ? kObject : kNull;
}

Types named_types(const Json& keyword) {
  static constexpr std::array<std::pair<std::string_view, Types>, 7> kNames = {{{"null", kNull},
                                                                                {"boolean", kBoolean},
                                                                                {"integer", kInteger},
                                                                                {"number", kNumber},
                                                                                {"string", kString},
                                                                                {"array", kArray},
                                                                                {"object", kObject}}};
  Types types = 0;
  for (const Json& entry : keyword) {  // a string iterates over itself
    for (const auto& [name, type] : kNames) {
      if (entry.is_string() && entry.get_ref<const std::string&>() == name) types |= type;
    }
  }
  return types;
}

const Json* member(const Json& object, std::string_view key) {
  if (!object.is_object()) return nullptr;
  const auto found = object.find(key);
  return found == object.end() ? nullptr : &*found;
}

const Json* resolve_reference(const Json& root, const Json& reference) {
  if (!reference.is_string()) return nullptr;
  const std::string_view address = reference.get_ref<const std::string&>();
  if (!address.starts_with('#')) return nullptr;
  try {
    return &root.at(Json::json_pointer(percent_decoded(address.substr(1))));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

bool try_parse_json(std::string_view text, Json& value) {
  // The parser would skip a byte order mark, and take a zero byte for the end.
  if (without_byte_order_mark(text) != text || text.find('\0') != std::string_view::npos) return false;
  try {
    value = parse_json(text, "a tool call");
    return true;
  } catch (const InputError&) {
    return false;
  }
}

std::string spaced_json(const Json& value) {
  if (!value.is_structured()) return json_text(value);
  std::string text;
  for (const auto& [key, item] : value.items()) {
    text += (text.empty() ? "" : ", ") + (value.is_object() ? json_text(key) + ": " : "") + spaced_json(item);
  }
  return value.is_object() ? '{' + text + '}' : '[' + text + ']';
}

std::string json_escaped(std::string_view text) {
  const std::string quoted = json_text(text);
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace ferrule::text
