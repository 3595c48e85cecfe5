#include "text/component.h"

#include <nlohmann/json.hpp>
#include <utility>

namespace ferrule::text {
namespace {

constexpr size_t kMaxSteps = 64;

void flatten(const Json& json, const char* role, const char* list_key, std::vector<Component>& steps) {
  const Component component(json, role);
  if (component.type() == "Sequence") {
    for (const Json& step : component.list(list_key)) flatten(step, role, list_key, steps);
    return;
  }
  if (steps.size() == kMaxSteps) throw InputError("the {} has more than {} steps", role, kMaxSteps);
  steps.push_back(component);
}

}  // namespace

Component::Component(const Json& json, std::string role) : json_(&json), role_(std::move(role)) {
  if (!json.is_object()) throw InputError("the {} must be an object, not {}", role_, json.type_name());
}

std::vector<Component> Component::steps(const Json& parent, const char* role, const char* list_key) {
  std::vector<Component> steps;
  if (parent.contains(role) && !parent[role].is_null()) flatten(parent[role], role, list_key, steps);
  return steps;
}

bool Component::has(const char* key) const { return json_->contains(key) && !json()[key].is_null(); }

Component Component::child(const char* key) const {
  if (!has(key)) throw bad_field(key, "an object");
  return {json()[key], key};
}

const Json& Component::list(const char* key) const {
  if (!has(key) || !json()[key].is_array()) throw bad_field(key, "a list");
  return json()[key];
}

std::string Component::text(const char* key) const {
  if (!has(key) || !json()[key].is_string()) throw bad_field(key, "a string");
  return json()[key].get<std::string>();
}

std::string Component::text(const char* key, std::string_view fallback) const {
  return has(key) ? text(key) : std::string(fallback);
}

bool Component::flag(const char* key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!json()[key].is_boolean()) throw bad_field(key, "true or false");
  return json()[key].get<bool>();
}

int64_t Component::integer(const char* key) const {
  if (!has(key) || !json()[key].is_number_integer()) throw bad_field(key, "an integer");
  return json()[key].get<int64_t>();
}

Regex Component::pattern() const {
  const Component pattern = child("pattern");
  return pattern.has("Regex") ? Regex(pattern.text("Regex")) : Regex::literal(pattern.text("String"));
}

InputError Component::unsupported(std::string_view detail) const {
  return InputError("the {} '{}'{}{} is not supported", role_, text("type", "BPE"), detail.empty() ? "" : " ", detail);
}

InputError Component::bad_field(const char* key, const char* expected) const {
  return InputError("'{}' of the {} must be {}", key, role_, expected);
}

}  // namespace ferrule::text
