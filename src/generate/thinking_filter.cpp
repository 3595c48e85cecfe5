#include "generate/thinking_filter.h"

#include <utility>

namespace ferrule {
namespace {

constexpr std::string_view kOpen = "<think>";
constexpr std::string_view kClose = "</think>";
constexpr std::string_view kBlank = " \t\r\n";

}  // namespace

ThinkingFilter::ThinkingFilter(std::string_view prompt)
    : inside_(prompt.substr(0, prompt.find_last_not_of(kBlank) + 1).ends_with(kOpen)) {}

std::string ThinkingFilter::push(std::string_view piece) {
  std::string shown;
  for (const char letter : piece) {
    if (just_closed_ && kBlank.find(letter) != std::string_view::npos) continue;
    just_closed_ = false;
    held_ += letter;
    const std::string_view tag = inside_ ? kClose : kOpen;
    while (!tag.starts_with(held_)) {
      if (!inside_) shown += held_.front();
      held_.erase(0, 1);
    }
    if (held_ == tag) {
      held_.clear();
      just_closed_ = inside_;
      inside_ = !inside_;
    }
  }
  return shown;
}

std::string ThinkingFilter::finish() { return inside_ ? "" : std::exchange(held_, ""); }

}  // namespace ferrule
