#include "generate/thinking_filter.h"

#include <gtest/gtest.h>

namespace ferrule {
namespace {

// The same for every size of piece.
void expect_shown(std::string_view prompt, std::string_view answer, std::string_view expected) {
  for (size_t size = 1; size <= answer.size(); ++size) {
    ThinkingFilter filter(prompt);
    std::string shown;
    for (size_t first = 0; first < answer.size(); first += size) shown += filter.push(answer.substr(first, size));
    EXPECT_EQ(shown + filter.finish(), expected);
  }
}

TEST(ThinkingFilter, DropsThoughtsAndKeepsAllElse) {
  expect_shown("", "<think>a < b </thin</think>\n\nSo 1 <<2 <thin", "So 1 <<2 <thin");
  expect_shown("assistant\n<think>\n", "hm</think> Yes", "Yes");
  expect_shown("<think></think>\n", "Yes", "Yes");
  expect_shown("", "<think>never closed</th", "");
}

}  // namespace
}  // namespace ferrule
