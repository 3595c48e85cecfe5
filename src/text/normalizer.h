#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/component.h"

namespace ferrule::text {

// Rewrites the text between added tokens before it is split into words.
class Normalizer {
 public:
  using Step = std::function<std::string(std::string_view text, Place place, const GrowthLimit& limit)>;

  explicit Normalizer(const Json& file);

  std::string apply(std::string_view text, Place place) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace ferrule::text
