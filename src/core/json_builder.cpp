#include "core/json_builder.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"

namespace ferrule {

struct JsonBuilder::Level {
  bool is_object = false;
  Json::array_t values;
  std::map<std::string, size_t> places;  // of an object's values
  size_t next_place = 0;
};

JsonBuilder::JsonBuilder() : levels_(1) {}
JsonBuilder::~JsonBuilder() = default;

size_t JsonBuilder::depth() const { return levels_.size() - 1; }
void JsonBuilder::open_object() { open(true); }
void JsonBuilder::open_list() { open(false); }

void JsonBuilder::open(bool is_object) {
  if (depth() == kMaxJsonDepth) throw InputError("JSON is nested more than {} levels deep", kMaxJsonDepth);
  levels_.emplace_back().is_object = is_object;
}

void JsonBuilder::key(const std::string& name) {
  Level& level = levels_.back();
  level.next_place = level.places.try_emplace(name, level.values.size()).first->second;
}

void JsonBuilder::add(Json value) {
  if (++values_ > kMaxValues) throw InputError("JSON holds more than {} values", kMaxValues);
  Level& level = levels_.back();
  if (level.is_object && level.next_place < level.values.size()) {
    level.values[level.next_place] = std::move(value);
  } else {
    level.values.push_back(std::move(value));
  }
}

void JsonBuilder::close() {
  Level level = std::move(levels_.back());
  levels_.pop_back();
  if (!level.is_object) return add(std::move(level.values));

  std::vector<const std::string*> keys(level.values.size());
  for (const auto& [name, place] : level.places) keys[place] = &name;
  Json::object_t members;
  members.reserve(keys.size());
  for (size_t place = 0; place < keys.size(); ++place) {
    members.emplace_back(*keys[place], std::move(level.values[place]));
  }
  add(std::move(members));
}

Json JsonBuilder::take() { return std::move(levels_.front().values.front()); }

}  // namespace ferrule
