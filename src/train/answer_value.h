#pragma once

#include <optional>
#include <string_view>

namespace ferrule {

// The number that a text gives as its result: that of its last \boxed{}, else of its last term. A term may have a
// sign, a currency, separators of thousands, an exponent, fractions, roots and pi, in plain text or LaTeX. Empty if
// there is none, or if it is part of something without a value, such as 2x.
std::optional<double> final_value(std::string_view text);

// The same for a data set's answer. One that is a formula and no prose must have a value as a whole, so that (1, 2) is
// not taken for 2.
std::optional<double> reference_value(std::string_view text);

// Within the rounding of the arithmetic.
bool same_value(double left, double right);

}  // namespace ferrule
