#include "nn/config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace ferrule {
namespace {

// Products of two sizes then fit in 64 bits, and each fits a kernel's 32.
constexpr int64_t kMaxSize = int64_t{1} << 30;

bool is_count(const Json& value) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= 0 && number <= kMaxSize && number == std::floor(number);
}

}  // namespace

Config::Config(const Json& object, std::string origin)
    : object_(std::make_shared<Json>(object)), origin_(std::move(origin)) {
  if (!object.is_object()) throw InputError("{} must be a JSON object", origin_);
}

Config Config::read(const std::filesystem::path& path) { return {read_json_file(path), path.string()}; }

const Json* Config::find(std::string_view key) const {
  const auto entry = object_->find(key);
  return entry == object_->end() || entry->is_null() ? nullptr : &*entry;
}

bool Config::is_null(std::string_view key) const { return object_->contains(key) && !has(key); }

void Config::refuse(std::string_view key, std::string_view reason) const {
  const Json* value = find(key);
  if (value == nullptr) throw InputError("{}: '{}' is missing", origin_, key);
  throw InputError("{}: '{}' is {}, {}", origin_, key, json_text(*value).substr(0, 200), reason);
}

int64_t Config::size(std::string_view key, std::optional<int64_t> fallback) const {
  const int64_t value = count(key, fallback);
  if (value < 1) refuse(key, "but must be at least 1");
  return value;
}

int64_t Config::size_up_to(std::string_view key, int64_t most) const {
  if (size(key) > most) refuse(key, format_text("but at most {} is supported", most));
  return size(key);
}

void Config::require(std::string_view key, std::string_view only) const {
  if (const Json* value = find(key); value != nullptr && *value != parse_json(only, "a family's setting"))
    refuse(key, format_text("but only {} is supported", only));
}

int64_t Config::count(std::string_view key, std::optional<int64_t> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !is_count(*value)) refuse(key, format_text("but must be a whole number up to {}", kMaxSize));
  return value->get<int64_t>();
}

double Config::number(std::string_view key, std::optional<double> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_number()) refuse(key, "but must be a number");
  // Kernels take these as float32, where others would turn into zero or infinity.
  if (const double size = std::abs(value->get<double>()); size != 0 && (size < 1e-37 || size > 1e38)) {
    refuse(key, "but must be within the range of float32");
  }
  return value->get<double>();
}

double Config::positive(std::string_view key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (value <= 0) refuse(key, "but must be above 0");
  return value;
}

bool Config::flag(std::string_view key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(key, "but must be true or false");
  return value->get<bool>();
}

std::string Config::text(std::string_view key, std::optional<std::string> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *std::move(fallback);
  if (value == nullptr || !value->is_string()) refuse(key, "but must be a string");
  return value->get<std::string>();
}

size_t Config::choice(std::string_view key, std::initializer_list<std::string_view> names) const {
  const auto* const found = std::ranges::find(names, text(key, std::string(*names.begin())));
  if (found != names.end()) return static_cast<size_t>(found - names.begin());
  std::string listed;
  for (const std::string_view name : names) listed.append(listed.empty() ? "" : ", ").append(name);
  refuse(key, "but must be one of " + listed);
}

std::vector<std::string> Config::texts(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array() || !std::ranges::all_of(*value, &Json::is_string)) refuse(key, "but must list strings");
  return value->get<std::vector<std::string>>();
}

std::vector<int32_t> Config::ids(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  const Json list = value->is_array() ? *value : Json::array({*value});
  if (!std::ranges::all_of(list, is_count)) refuse(key, "but must be a whole number or a list of them");
  return list.get<std::vector<int32_t>>();
}

Config Config::section(std::string_view key) const {
  const Json* value = find(key);
  return {value != nullptr ? *value : Json::object(), format_text("{}: {}", origin_, key)};
}

}  // namespace ferrule
