#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "core/json.h"

namespace ferrule {

// Builds a Json from a parser's events in linear time; nlohmann's own builders are quadratic in the size of an
// object or a list. Throws InputError past kMaxJsonDepth or kMaxValues.
class JsonBuilder {
 public:
  static constexpr size_t kMaxValues = 8'000'000;

  JsonBuilder();
  ~JsonBuilder();

  // The objects and lists that are open.
  size_t depth() const;
  void open_object();
  void open_list();
  // A key that comes twice keeps its first place and its last value.
  void key(const std::string& name);
  void add(Json value);
  void close();
  Json take();

 private:
  struct Level;

  void open(bool is_object);

  std::vector<Level> levels_;  // the first holds the document
  size_t values_ = 0;
};

}  // namespace ferrule
