#include "ops/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/activation.h"
#include "ops/columns.h"
#include "ops/shapes.h"

namespace ferrule::ops {
namespace {

void attend_paged(Context& context, const kernel::AttentionInputs& all, const PagedLayout& paged, size_t state,
                  const Tensor& out) {
  const Tensor& cache = paged.caches[state];
  const int64_t width = all.k.cols + all.v.cols;
  const bool quantized = cache.dtype == DType::U8;
  check_shape("a layer's cache", cache, quantized ? DType::U8 : out.dtype, cache.rows,
              quantized ? kernel::quantized_cache_cols(width, all.head_dim) : width);
  for (const PagedLayout::Group& group : paged.groups) {
    kernel::AttentionInputs in = all;
    for (Tensor* rows : {&in.q, &in.k, &in.v}) *rows = rows->row_range(group.first_row, group.rows);
    in.positions = all.positions.col_range(group.first_row, group.rows);
    context.launch(kernel::PagedAttention{in, cache, group.offsets, group.block_tables[state], group.max_queries,
                                          group.max_context, out.row_range(group.first_row, group.rows)});
  }
}

kernel::Attention launch_attention(Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                                   const AttentionShape& shape, const Batch& batch, size_t state) {
  const float scale =
      shape.scale != 0 ? shape.scale : static_cast<float>(1 / std::sqrt(static_cast<double>(shape.head_dim)));
  kernel::Attention call{{q, k, v, batch.positions, shape.head_dim, scale, shape.window},
                         context.result(q.dtype, q.rows, q.cols)};
  if (const PagedLayout* paged = batch.paged) {
    attend_paged(context, call.in, *paged, state, call.out);
  } else {
    call.log_sum_exp = context.result(DType::F32, shape.heads, q.rows);
    context.launch(call);
  }
  return call;
}

// `rotated` is [q | k] as attention sees them. `unrotate` turns their gradient, in place, into that of qkv's.
template <class Unrotate>
Var attend(Context& context, const Var& qkv, const Tensor& rotated, const AttentionShape& shape, const Batch& batch,
           size_t state, bool trained, Unrotate unrotate) {
  const int64_t q_width = shape.heads * shape.head_dim;
  const int64_t kv_width = shape.kv_heads * shape.head_dim;
  const kernel::Attention attention =
      launch_attention(context, rotated.col_range(0, q_width), rotated.col_range(q_width, kv_width),
                       qkv.value.col_range(rotated.cols, kv_width), shape, batch, state);
  return context.output(attention.out, trained, [&context, qkv, attention, unrotate](const Tensor& dout) {
    const Tensor dqkv = context.temporary_like(qkv.value);
    const int64_t queries = attention.in.q.cols;
    const int64_t keys = attention.in.k.cols;
    context.launch(kernel::AttentionBackward{attention, dout, dqkv.col_range(0, queries), dqkv.col_range(queries, keys),
                                             dqkv.col_range(queries + keys, keys)});
    unrotate(dqkv.col_range(0, queries + keys));
    context.add_gradient(qkv, dqkv);
  });
}

Tensor queries_and_keys(const Tensor& qkv, const AttentionShape& shape, const Batch& batch) {
  const int64_t width = (shape.heads + shape.kv_heads) * shape.head_dim;
  check_shape("the input of attention", qkv, qkv.dtype, batch.positions.cols, width + shape.kv_heads * shape.head_dim);
  return qkv.col_range(0, width);
}

}  // namespace

Tensor rope_table(Context& context, const Batch& batch, const Tensor& frequencies, float magnitude) {
  const Tensor rotation = context.lasting(DType::F32, batch.positions.cols, 2 * frequencies.cols);
  context.launch(kernel::RopeTable{batch.positions, frequencies, magnitude, rotation});
  return rotation;
}

Var self_attention(Context& context, const Var& qkv, const AttentionShape& shape, const QkNorm& norm,
                   const Tensor& rotation, const Batch& batch, size_t state) {
  const Tensor qk = queries_and_keys(qkv.value, shape, batch);
  check_shape("the table of rotations", rotation, DType::F32, qk.rows, std::min(rotation.cols, shape.head_dim));

  // A norm's backward step needs its input; a bare rotation's does not.
  const bool trained = qkv.needs_grad() || norm.q.grad;
  const Tensor rotated = trained && norm.q.value ? context.result(qk.dtype, qk.rows, qk.cols) : qk;
  const kernel::NormRope rope{qk,
                              rotation,
                              shape.heads,
                              norm.q.value,
                              norm.k.value,
                              norm.eps,
                              rotated,
                              shape.head_dim - rotation.cols,
                              norm.weight_offset};
  context.launch(rope);
  return attend(context, qkv, rotated, shape, batch, state, trained, [&context, rope, norm](const Tensor& dqk) {
    context.launch(kernel::NormRopeBackward{rope, dqk, norm.q.grad, norm.k.grad});
  });
}

Var gated_attention(Context& context, const Var& projected, const AttentionShape& shape, const QkNorm& norm,
                    const Tensor& rotation, const Batch& batch, size_t state) {
  const int64_t size = shape.head_dim;
  const int64_t q_width = shape.heads * size;
  const int64_t kv_width = 2 * shape.kv_heads * size;
  const Var packed = pack_columns(
      context, projected,
      {{{0, size, shape.heads, 2 * size}, {2 * q_width, kv_width, 1, 0}, {size, size, shape.heads, 2 * size}}});
  const auto [qkv, gate] = split_columns(context, packed, q_width + kv_width);
  return sigmoid_gate(context, self_attention(context, qkv, shape, norm, rotation, batch, state), gate);
}

Var wide_norm_attention(Context& context, const Var& qkv, const AttentionShape& shape, const QkNorm& norm,
                        const Tensor& rotation, const Batch& batch, size_t state) {
  const Tensor qk = queries_and_keys(qkv.value, shape, batch);
  const int64_t q_width = shape.heads * shape.head_dim;
  check_shape("the queries' norm", norm.q.value, qk.dtype, 1, q_width);
  check_shape("the keys' norm", norm.k.value, qk.dtype, 1, qk.cols - q_width);
  const std::array norms = {std::pair(int64_t{0}, norm.q), std::pair(q_width, norm.k)};
  const Tensor rotated = context.result(qk.dtype, qk.rows, qk.cols);
  for (const auto& [first, weight] : norms) {
    context.launch(kernel::AddRmsNorm{.x = qk.col_range(first, weight.cols()),
                                      .weight = weight.value,
                                      .eps = norm.eps,
                                      .y = rotated.col_range(first, weight.cols())});
  }
  const kernel::RotateHeads rope{rotated, shape.heads + shape.kv_heads, shape.head_dim, rotation};
  context.launch(rope);

  const auto unrotate = [&context, qk, norms, rope, eps = norm.eps](const Tensor& dqk) {
    kernel::RotateHeads back = rope;
    back.x = context.temporary_like(dqk);
    back.inverse = true;
    context.launch(kernel::Copy{.x = dqk, .out = back.x});
    context.launch(back);
    for (const auto& [first, weight] : norms) {
      const auto own = [&](const Tensor& both) { return both.col_range(first, weight.cols()); };
      context.launch(kernel::AddRmsNormBackward{own(qk), weight.value, eps, own(back.x), {}, own(dqk), weight.grad});
    }
  };
  return attend(context, qkv, rotated, shape, batch, state, qkv.needs_grad() || norm.q.grad, unrotate);
}

Var attention(Context& context, const Var& q, const Var& k, const Var& v, const AttentionShape& shape,
              const Batch& batch, size_t state) {
  const DType dtype = q.value.dtype;
  check_shape("the queries", q.value, dtype, batch.positions.cols, shape.heads * shape.head_dim);
  for (const Tensor& own : {k.value, v.value})
    check_shape("the keys or values", own, dtype, batch.positions.cols, shape.kv_heads * shape.head_dim);
  const kernel::Attention call = launch_attention(context, q.value, k.value, v.value, shape, batch, state);
  return context.output(
      call.out, q.needs_grad() || k.needs_grad() || v.needs_grad(), [=, &context](const Tensor& dout) {
        const kernel::AttentionBackward back{call, dout, context.temporary_like(q.value),
                                             context.temporary_like(k.value), context.temporary_like(v.value)};
        context.launch(back);
        context.add_gradient(q, back.dq);
        context.add_gradient(k, back.dk);
        context.add_gradient(v, back.dv);
      });
}

Var rotate_heads(Context& context, const Var& x, const Tensor& rotation) {
  const auto rotated = [&context, rotation](const Tensor& in, const Tensor& out, bool inverse) {
    context.launch(kernel::Copy{in, out});
    context.launch(kernel::RotateHeads{out, out.cols / rotation.cols, rotation.cols, rotation, false, inverse});
    return out;
  };
  const Tensor out = rotated(x.value, context.result(x.value.dtype, x.value.rows, x.value.cols), false);
  return context.output(out, x.needs_grad(), [&context, x, rotated](const Tensor& dout) {
    context.add_gradient(x, rotated(dout, context.temporary_like(dout), true));
  });
}

}  // namespace ferrule::ops
