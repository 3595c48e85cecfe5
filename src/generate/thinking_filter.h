#pragma once

#include <string>
#include <string_view>

namespace ferrule {

// Drops <think>...</think>, and the blank space after it, from text that arrives in pieces.
class ThinkingFilter {
 public:
  // Some templates end the prompt inside an open <think>.
  explicit ThinkingFilter(std::string_view prompt);

  std::string push(std::string_view piece);
  std::string finish();

 private:
  bool inside_;
  bool just_closed_ = false;
  std::string held_;  // may be the start of a tag
};

}  // namespace ferrule
