#pragma once

#include <algorithm>
#include <cmath>

// For losses that the host computes.
namespace ferrule {

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
// Finite also where the sigmoid rounds to 0.
inline double log_sigmoid(double x) { return std::min(x, 0.0) - std::log1p(std::exp(-std::abs(x))); }

}  // namespace ferrule
