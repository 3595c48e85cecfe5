#pragma once

#include "core/weight_matrix.h"

// A mixture of experts. Each token makes `chosen` choices, and the choices are sorted by expert, so that an expert's
// rows lie together. Which rows those are is known only on the device, so one graph serves any routing.
namespace ferrule::kernel {

constexpr int64_t kMaxExperts = 1024;
constexpr int64_t kMaxChosenExperts = 32;

// p = softmax or sigmoid of a token's logits, and c = p + bias. With groups, the experts are cut into that many equal
// runs, each scored by the sum of its two best c, and only the best `kept_groups` can be chosen from. The experts with
// the largest c are chosen, best first; of equal experts or groups, the first. Their weights are p, divided by
// (their sum + 1e-20) if `normalize`, times `scale`. Whatever the logits hold, a token's experts differ and are in
// range.
struct Route {
  Tensor logits;  // float32 [tokens, experts]
  Tensor bias;    // optional, float32 [1, experts]
  bool sigmoid = false;
  int64_t groups = 1;
  int64_t kept_groups = 1;
  bool normalize = false;
  float scale = 1;
  Tensor experts;  // out, int32 [tokens, chosen], contiguous
  Tensor weights;  // out, float32 like experts
  bool operator==(const Route&) const = default;
};

// No gradient flows through the choice.
struct RouteBackward {
  Route forward;
  Tensor dweights;  // float32 like the weights
  Tensor dlogits;   // out, float32 like the logits
  bool operator==(const RouteBackward&) const = default;
};

// Sorts the choices by expert, and those of one expert by token. All four are int32 and contiguous.
struct SortChoices {
  Tensor experts;  // [tokens, chosen]
  Tensor offsets;  // out, [1, experts + 1]: expert e has the sorted rows offsets[e] up to offsets[e + 1]
  Tensor tokens;   // out, [1, tokens * chosen]: each sorted row's token
  Tensor places;   // out, like experts: each choice's sorted row
  bool operator==(const SortChoices&) const = default;
};

// For each expert e and its sorted rows r: c[r] = alpha * a[r] w', added to c[r] if `accumulate`, where w is that
// expert's `expert_rows` rows of b. Without `transpose_b` it is a[r] w. An expert without rows is not read.
// a and c share a type, and so does b unless it is quantized; then the product is as for Matmul's quantized_b.
struct GroupedMatmul {
  Tensor a;
  Tensor a_rows;   // optional, int32 [1, c.rows]: a[a_rows[r]] stands for a[r]
  Tensor offsets;  // as SortChoices gives them
  WeightMatrix b;  // contiguous planes
  int64_t expert_rows = 0;
  // Optional, int32 [1, experts]: expert e's rows start at slots[e] * expert_rows, rather than e * expert_rows.
  // Where it is -1, that expert's rows of c stay as they are.
  Tensor slots;
  Tensor c;
  bool transpose_b = false;
  bool accumulate = false;
  float alpha = 1;
  bool may_quantize_a = false;
  Tensor
      bias;  // optional, [experts, c.cols] of a's type, with `transpose_b`: row e, whatever the slot, is added to c[r]
  bool operator==(const GroupedMatmul&) const = default;
};

// For each expert and its sorted rows: its dy.cols rows of dw += alpha * dy[rows]' x[rows], summed in a fixed order.
struct GroupedOuterProduct {
  Tensor dy;
  Tensor x;
  Tensor x_rows;  // optional, as a_rows above
  Tensor offsets;
  Tensor dw;  // float32 [experts * dy.cols, x.cols], contiguous
  float alpha = 1;
  bool operator==(const GroupedOuterProduct&) const = default;
};

// out[t] = base[t] + the sum over choices k, in order, of weights[t][k] * sorted[places[t][k]].
struct CombineChoices {
  Tensor sorted;
  Tensor places;
  Tensor weights;  // optional, float32 like places; else all are 1
  Tensor base;     // optional; may be out
  Tensor out;
  bool operator==(const CombineChoices&) const = default;
};

// dsorted[places[t][k]] = weights[t][k] * dout[t], and dweights[t][k] = dout[t] . sorted[places[t][k]].
struct CombineChoicesBackward {
  Tensor sorted;
  Tensor places;
  Tensor weights;
  Tensor dout;
  Tensor dsorted;   // out
  Tensor dweights;  // out, float32 like places
  bool operator==(const CombineChoicesBackward&) const = default;
};

}  // namespace ferrule::kernel
