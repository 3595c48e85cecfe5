#include "train/answer_value.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <numbers>

#include "core/error.h"

namespace ferrule {
namespace {

TEST(AnswerValues, AreComparedAsValues) {
  const std::pair<const char*, double> cases[] = {{"\\frac{1}{2}", 0.5},
                                                  {"1/2", 0.5},
                                                  {"$\\dfrac12$", 0.5},
                                                  {"½", 0.5},
                                                  {"-\\frac{3}{4}", -0.75},
                                                  {"1 1/2", 1.5},
                                                  {"2\\frac{1}{4}", 2.25},
                                                  {"3\\sqrt{2}", 3 * std::numbers::sqrt2},
                                                  {"\\frac{\\sqrt{3}}{2}", std::sqrt(3) / 2},
                                                  {"2\\pi", 2 * std::numbers::pi},
                                                  {"1+\\sqrt{2}", 1 + std::numbers::sqrt2},
                                                  {"2^{10}", 1024},
                                                  {"1.5e3", 1500},
                                                  {"3 \\times 10^{-2}", 0.03},
                                                  {"-$5", -5},
                                                  {"$-5", -5},
                                                  {"−5", -5},
                                                  {"It costs \\$1,250.50.", 1250.5},
                                                  {"10{,}000", 10000},
                                                  {"25%", 25},
                                                  {"x = 3", 3},
                                                  {"12 cm^2", 12},
                                                  {"So it is \\boxed{\\frac{1}{4}}, as 2 shows.", 0.25},
                                                  {"\\boxed{x = -3}", -3},
                                                  {"\\boxed{5\\text{ km}}", 5},
                                                  {"The answer is **7**.", 7},
                                                  {"She has 9 * 2 = <<9*2=18>>18 eggs.\n#### 18", 18},
                                                  {"The share is 3/8 of it", 0.375}};
  for (const auto& [text, value] : cases) {
    for (const auto found : {final_value(text), reference_value(text)}) {
      ASSERT_TRUE(found) << text;
      EXPECT_TRUE(same_value(*found, value)) << text << " gives " << *found;
    }
  }
  EXPECT_FALSE(same_value(0.333, 1.0 / 3));
  EXPECT_FALSE(same_value(1e12, 1e12 + 1));
}

TEST(AnswerValues, APartOfAFormulaIsNone) {
  for (const char* text :
       {"2x", "x^2", "\\frac{x}{2}", "\\frac{2}{x}", "\\boxed{x+1}", "\\boxed{(1, 2)}", "1/0", "3i", "none"}) {
    EXPECT_FALSE(final_value(text)) << text;
    EXPECT_FALSE(reference_value(text)) << text;
  }
  for (const char* text : {"(1, 2)", "x + 1", "[0, 5)", "\\log 2", "1:30"}) EXPECT_FALSE(reference_value(text)) << text;
}

RC_GTEST_PROP(AnswerValues, AnyFractionEqualsItsQuotient, (int16_t above, uint8_t below)) {
  RC_PRE(below > 0);
  for (const std::string& text :
       {format_text("It is {}/{}.", above, below), format_text("\\frac{{{}}}{{{}}}", above, below)})
    RC_ASSERT(same_value(final_value(text).value(), static_cast<double>(above) / below));
}

RC_GTEST_PROP(AnswerValues, AnyFormulaIsFiniteOrNone, ()) {
  std::string text;
  for (const char* piece : *rc::gen::container<std::vector<const char*>>(
           rc::gen::element<const char*>("\\frac", "\\sqrt", "\\boxed{", "\\text{", "{", "}", "(", ")", "[", "^", "/",
                                         "-", "0", "9", "e", ".", ",", " ", "é")))
    text += piece;
  RC_ASSERT(std::isfinite(final_value(text).value_or(0)) && std::isfinite(reference_value(text).value_or(0)));
}

}  // namespace
}  // namespace ferrule
