#pragma once

#include <initializer_list>

#include "ops/context.h"

// Small ops with gradients, for losses and rare layers. An operand with one row or one column is repeated along it.
// A result has the type of the operand that has its shape, and float32 where that leaves a doubt.
namespace ferrule::ops {

// A variable with its pass, so that formulas can be written as such.
struct Term {
  Context* context = nullptr;
  Var var;

  explicit operator bool() const { return static_cast<bool>(var.value); }
  int64_t rows() const { return var.value.rows; }
  int64_t cols() const { return var.value.cols; }
  // The same values, through which no gradient flows.
  Term detached() const { return {context, {var.value}}; }

  Term row_range(int64_t first, int64_t count) const;
  Term col_range(int64_t first, int64_t count) const;
  Term reshaped(int64_t new_rows, int64_t new_cols) const;
  Term as(DType dtype) const;
};

// A vector of the model's.
Term parameter(Context& context, const Weight& weight);

Term operator+(const Term& a, const Term& b);
Term operator-(const Term& a, const Term& b);
Term operator*(const Term& a, const Term& b);
Term operator/(const Term& a, const Term& b);
// An empty `sum` counts as 0.
Term& operator+=(Term& sum, const Term& term);

// factor * x + offset
Term affine(const Term& x, float factor, float offset);
inline Term operator*(float factor, const Term& x) { return affine(x, factor, 0); }
// factor * x, at no cost if the factor is 1.
inline Var scaled(Context& context, const Var& x, float factor) {
  return factor == 1 ? x : (factor * Term{&context, x}).var;
}
inline Term operator-(float minuend, const Term& x) { return affine(x, -1, minuend); }

Term larger(const Term& a, const Term& b);
Term larger(const Term& x, float floor);
// Float32, 1 or 0, without a gradient.
Term at_least(const Term& x, float bound);
Term log(const Term& x);
Term sigmoid(const Term& x);
// Of each float32 row.
Term softmax(const Term& x);

// These give float32: [rows, 1], [1, cols] and [1, 1].
Term sum_columns(const Term& x);
Term sum_rows(const Term& x);
Term total(const Term& x);
// Row i of the result is the sum of the float32 rows whose index is i. Those with -1 count nowhere.
Term sum_rows_by(const Term& x, const Tensor& indices, int64_t rows);

Term join_columns(std::initializer_list<Term> parts);
// Float32 [columns.rows, width]: 1 in the listed columns, else 0.
Term marks(Context& context, const Tensor& columns, int64_t width);

// Lets a later loss read x, and gives x whatever gradient that loss leaves. It does nothing if the tap is empty.
void feed(Context& context, const Var& x, const Tap& tap);
// The loss's end of it.
Term drain(Context& context, const Tap& tap);

}  // namespace ferrule::ops
