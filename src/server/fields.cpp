#include "server/fields.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api_error.h"
#include "server/http/http_limits.h"

namespace ferrule::server {
namespace {

// Each value but the first follows a comma or a bracket. Parsed, a value can take 30 times its bytes.
size_t count_values(std::string_view json) {
  size_t values = 1;
  bool in_string = false;
  for (size_t at = 0; at < json.size(); ++at) {
    const char letter = json[at];
    if (letter == '\\') ++at;
    if (letter == '"') in_string = !in_string;
    if (!in_string && (letter == ',' || letter == '[' || letter == '{')) ++values;
  }
  return values;
}

bool asks_for_nothing(const Json& value) {
  if (value.is_string()) return value.get_ref<const std::string&>().empty();
  return value == false || value == 0 || (value.is_array() && value.empty());
}

}  // namespace

Json parse_body(std::string_view body) {
  if (body.size() > kMaxJsonValues && count_values(body) > kMaxJsonValues) {
    throw InputError("the body holds more than {} JSON values; send less", kMaxJsonValues);
  }
  return body.empty() ? Json::object() : parse_json(body, "the body");
}

Fields::Fields(const Json& object, std::string path) : object_(&object), path_(std::move(path)) {
  if (object.is_object()) return;
  throw ApiError(400, "invalid_request", (path_.empty() ? "the body" : "'" + path_ + "'") + " must be a JSON object",
                 path_);
}

const Json* Fields::find(const char* name) const {
  const auto found = object_->find(name);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Fields::is_text(const char* name) const { return has(name) && find(name)->is_string(); }

const Json& Fields::required(const char* name) const {
  if (!has(name)) refuse(name, "is required");
  return *find(name);
}

const std::string& Fields::text(const char* name) const {
  const Json& value = required(name);
  if (!value.is_string()) refuse(name, "must be a string");
  return value.get_ref<const std::string&>();
}

std::string Fields::text_or(const char* name, std::string_view fallback) const {
  return has(name) ? text(name) : std::string(fallback);
}

std::string Fields::one_of(const char* name, std::initializer_list<std::string_view> allowed) const {
  std::string value = text_or(name, *allowed.begin());
  if (std::ranges::find(allowed, value) != allowed.end()) return value;
  std::string names;
  for (const std::string_view choice : allowed) names += (names.empty() ? "" : ", ") + excerpt(choice);
  refuse(name, format_text("is {}, which is not supported; use {}{}", excerpt(value),
                           allowed.size() > 1 ? "one of " : "", names));
}

std::optional<bool> Fields::flag(const char* name) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) refuse(name, "must be true or false");
  return value->get<bool>();
}

std::optional<double> Fields::number(const char* name, double least, double most) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number() || value->get<double>() < least || value->get<double>() > most) {
    refuse(name, format_text("must be a number from {} to {}", least, most));
  }
  return value->get<double>();
}

std::optional<int64_t> Fields::integer(const char* name, int64_t least, int64_t most) const {
  constexpr double kLargest = 0x1p53;
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (value->is_number()) {
    const double real = std::clamp(value->get<double>(), -kLargest, kLargest);
    const auto whole = static_cast<int64_t>(real);
    if (real == std::floor(real) && whole >= least && whole <= most) return whole;
  }
  refuse(name, most == INT64_MAX ? format_text("must be a whole number, at least {}", least)
                                 : format_text("must be a whole number from {} to {}", least, most));
}

Fields Fields::object(const char* name) const {
  static const Json nothing = Json::object();
  return Fields(has(name) ? *find(name) : nothing, path_of(name));
}

std::vector<Fields> Fields::objects(const char* name) const {
  std::vector<Fields> items;
  const Json* list = find(name);
  if (list == nullptr) return items;
  if (!list->is_array()) refuse(name, "must be a list");
  const std::string path = path_of(name);
  for (const Json& item : *list) items.emplace_back(item, format_text("{}[{}]", path, items.size()));
  return items;
}

std::vector<std::string> Fields::texts(const char* name) const {
  if (!has(name)) return {};
  if (is_text(name)) return {text(name)};
  const Json& list = *find(name);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), [](const Json& item) { return item.is_string(); })) {
    refuse(name, "must be a string or a list of strings");
  }
  return list.get<std::vector<std::string>>();
}

std::vector<int32_t> Fields::token_ids(const char* name, const Json& list, int64_t vocab_size) const {
  if (!list.is_array()) refuse(name, "must be a list of token ids");
  std::vector<int32_t> ids;
  for (const Json& id : list) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= static_cast<uint64_t>(vocab_size)) {
      refuse(name, format_text("must hold token ids from 0 to {}", vocab_size - 1));
    }
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

void Fields::refuse(const char* name, std::string_view complaint) const {
  throw ApiError(400, "invalid_request", format_text("'{}' {}", path_of(name), complaint), path_of(name));
}

void Fields::refuse_unsupported(std::initializer_list<const char*> names, std::string_view cure) const {
  for (const char* name : names) {
    if (has(name) && !asks_for_nothing(*find(name))) refuse(name, format_text("is not supported; {}", cure));
  }
}

std::string Fields::path_of(const char* name) const { return path_.empty() ? name : path_ + '.' + name; }

}  // namespace ferrule::server
