#include "core/parse_float.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>
#include <string>

namespace ferrule {
namespace {

TEST(ParseFloat, StopsAtTheEndOfTheRange) {
  const std::string text = "1.2575";
  double number = 0;
  EXPECT_EQ(parse_float(text.data(), text.data() + 4, number).ptr, text.data() + 4);
  EXPECT_EQ(number, 1.25);
}

#ifndef __APPLE__
TEST(ParseFloat, AgreesWithFromChars) {
  constexpr std::array kPieces = {"0", "1",   "7",    "25", ".", "-",   "+",   "e",
                                  "E", "400", "-320", "x",  " ", "inf", "nan", ","};
  std::mt19937 random(1);
  for (int round = 0; round < 20'000; ++round) {
    std::string text;
    for (size_t count = random() % 6; count > 0; --count) text += kPieces.at(random() % kPieces.size());
    double ours = 3;
    double theirs = 3;
    const auto got = parse_float(text.data(), text.data() + text.size(), ours);
    const auto expected = std::from_chars(text.data(), text.data() + text.size(), theirs);
    ASSERT_TRUE(got == expected && (ours == theirs || (std::isnan(ours) && std::isnan(theirs)))) << text;
  }
}
#endif

}  // namespace
}  // namespace ferrule
