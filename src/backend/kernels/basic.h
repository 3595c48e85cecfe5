#pragma once

#include "core/tensor.h"

// What losses and rare layers are composed of.
namespace ferrule::kernel {

// out = a function of a and b, element by element. Each tensor has any float type. An input with one row or one column
// is repeated along it. out may be an input of its own shape.
struct Map {
  enum class Function : uint8_t {
    Sum,       // alpha * a + beta * b
    Product,   // alpha * a * b
    Quotient,  // alpha * a / b
    Larger,    // of a and b
    AtLeast,   // 1 where a >= b, else 0
    Log,       // of a normal, positive a
    Sigmoid,   // of a
    Gated,     // alpha * a * sigmoid(beta * b)
    SoftCap,   // alpha * tanh(a / alpha); NaN where a is not finite, so that an overflow stays visible
  };

  Function function = Function::Sum;
  Tensor a;
  Tensor b;  // if absent, all its elements are 1
  Tensor out;
  float alpha = 1;
  float beta = 1;  // Larger and AtLeast also take beta * b
  bool operator==(const Map&) const = default;
};

struct SumColumns {
  Tensor x;
  Tensor sums;  // out, float32 [x.rows, 1]
  bool operator==(const SumColumns&) const = default;
};

// Of each row, in float32.
struct Softmax {
  Tensor x;
  Tensor out;
  bool operator==(const Softmax&) const = default;
};

// out[r][c] = 1 where row r of `columns` holds c, else 0.
struct MarkColumns {
  Tensor columns;  // int32 [out.rows, any]
  Tensor out;      // float32
  bool operator==(const MarkColumns&) const = default;
};

// Cuts packed sequences into units. A document starts with its sequence and after each `separator`. A unit starts with
// its document and then every `window` tokens, unless that is 0. A token gets the row at which its sequence starts,
// plus the number of units before its own in that sequence; or -1, with `whole_only`, if its unit is short of a window.
struct NumberUnits {
  Tensor ids;  // int32 [1, tokens], as are the others
  Tensor positions;
  int32_t separator = -1;
  int32_t window = 0;
  bool whole_only = false;
  Tensor units;  // out
  bool operator==(const NumberUnits&) const = default;
};

// For the sequence that starts at row `first`. Both back ends walk it so.
constexpr void number_units(const NumberUnits& call, const int32_t* ids, const int32_t* positions, int32_t* units,
                            int32_t first) {
  int32_t unit = first;
  int32_t start = first;
  for (int32_t row = first;; ++row) {
    units[row] = unit;
    const bool last = row + 1 == call.ids.cols || positions[row + 1] == 0;
    const int32_t length = row + 1 - start;
    if (!last && ids[row] != call.separator && length != call.window) continue;
    for (; call.whole_only && length < call.window && start <= row; ++start) units[start] = -1;
    if (last) return;
    start = row + 1;
    ++unit;
  }
}

}  // namespace ferrule::kernel
