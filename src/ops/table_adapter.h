#pragma once

#include <span>

#include "ops/stack_scope.h"

// Adapters of the embedding and the head, the two tables that have a row for each token.
namespace ferrule::ops {

// Some rows of the table are replaced, and then a low-rank update is added. Either part may be absent.
struct TableAdapter {
  std::span<const int32_t> tokens;
  Weight rows;  // [tokens, hidden]
  // For the embedding, float32: [vocabulary, 1] with each token's place among `tokens` counted from 1, or else 0; and
  // [1, tokens] with those places.
  Tensor places;
  Tensor numbers;

  Weight by_token;  // [vocabulary, rank]
  Weight basis;     // [rank, hidden]
  bool basis_is_transposed = false;
  float scale = 1;
  float dropout = 0;  // on the head's input
};

// Changes `embedded`, the table's own rows for the ids, in place.
Var adapt_embedding(Context& context, const Var& embedded, const Tensor& ids, const TableAdapter& adapter);

// The adapter's part in the head's product, for chunks of at most `rows` hidden states. Its memory is the stack's.
class AdaptedHead {
 public:
  AdaptedHead(Context& context, StackScope& stack, const TableAdapter& adapter, DType dtype, DType logit_type,
              int64_t rows);

  // `lora_input` is x after any dropout.
  void forward(const Tensor& x, const Tensor& lora_input, const Tensor& logits) const;
  // Adds to the adapter's gradients, and clears the columns of the table's replaced rows, which then get none.
  void backward(const Tensor& x, const Tensor& lora_input, const Tensor& dlogits) const;
  // After that, each adds its share of the input's gradient.
  void add_rows_gradient(const Tensor& dx) const;
  void add_lora_gradient(const Tensor& dx) const;

 private:
  Context& context_;
  const TableAdapter& adapter_;
  Tensor token_logits_;  // of the replaced rows; later their gradient
  Tensor low_;           // the input in the LoRA's rank; later its gradient
};

}  // namespace ferrule::ops
