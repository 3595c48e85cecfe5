#include "ops/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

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
                                   const AttentionLayer& layer, const Batch& batch) {
  const AttentionShape& shape = layer.shape;
  const float scale =
      shape.scale != 0 ? shape.scale : static_cast<float>(1 / std::sqrt(static_cast<double>(shape.head_dim)));
  kernel::Attention call{{q, k, v, batch.positions, shape.head_dim, scale, shape.window, layer.sinks.value},
                         context.result(q.dtype, q.rows, q.cols)};
  if (const PagedLayout* paged = batch.paged) {
    attend_paged(context, call.in, *paged, layer.state, call.out);
  } else {
    call.log_sum_exp = context.result(DType::F32, shape.heads, q.rows);
    context.launch(call);
  }
  return call;
}

int64_t query_width(const AttentionShape& shape) { return shape.heads * shape.head_dim; }
int64_t key_width(const AttentionShape& shape) { return shape.kv_heads * shape.head_dim; }

// `qk` and `v` are what attention sees, and `kv` is their [k | v] if other layers may share that. `unprepare` turns the
// gradient of [q | k | v], in place, into one that starts with that of `projected`.
template <class Unprepare>
Attended attend(Context& context, const Var& projected, const Tensor& qk, const Tensor& v, const Tensor& kv,
                const AttentionLayer& layer, const Batch& batch, Unprepare unprepare) {
  const int64_t queries = query_width(layer.shape);
  const int64_t keys = v.cols;
  const kernel::Attention attention =
      launch_attention(context, qk.col_range(0, queries), qk.col_range(queries, keys), v, layer, batch);
  const bool trained = projected.needs_grad() || layer.q_norm.grad || layer.sinks.grad;
  const Var shared = context.tracked(kv, trained && kv);
  const auto backward = [=, &context, dsinks = layer.sinks.grad](const Tensor& dout) {
    const Tensor dqkv = context.temporary(dout.dtype, dout.rows, queries + 2 * keys);
    const Tensor dkv = dqkv.col_range(queries, 2 * keys);
    context.launch(kernel::AttentionBackward{attention, dout, dqkv.col_range(0, queries), dkv.col_range(0, keys),
                                             dkv.col_range(keys, keys), dsinks});
    if (shared.needs_grad() && *shared.grad) context.launch(kernel::Add{.a = dkv, .b = *shared.grad, .out = dkv});
    unprepare(dqkv.col_range(0, queries + keys), dkv.col_range(keys, keys));
    context.add_gradient(projected, dqkv.col_range(0, projected.value.cols));
  };
  return {context.output(attention.out, trained, backward), shared};
}

// [q | k] and v.
std::pair<Tensor, Tensor> split_projected(const Tensor& qkv, const AttentionLayer& layer, const Batch& batch) {
  const int64_t keys = key_width(layer.shape);
  const int64_t width = query_width(layer.shape) + keys;
  check_shape("the input of attention", qkv, qkv.dtype, batch.positions.cols,
              width + (layer.values_are_keys ? 0 : keys));
  return {qkv.col_range(0, width), qkv.col_range(qkv.cols - keys, keys)};
}

// `heads` are the queries, and any keys after them.
kernel::NormRope norm_rope(const Tensor& heads, const Tensor& out, const AttentionLayer& layer) {
  const AttentionShape& shape = layer.shape;
  const Tensor& rotation = layer.rotation;
  check_shape("the table of rotations", rotation, DType::F32, heads.rows, std::min(rotation.cols, shape.head_dim));
  return {heads,
          rotation,
          shape.heads,
          layer.q_norm.value,
          layer.k_norm.value,
          layer.eps,
          out,
          shape.head_dim - rotation.cols,
          layer.norm_offset};
}

}  // namespace

Tensor rope_table(Context& context, const Batch& batch, const Tensor& frequencies, float magnitude) {
  const Tensor rotation = context.lasting(DType::F32, batch.positions.cols, 2 * frequencies.cols);
  context.launch(kernel::RopeTable{batch.positions, frequencies, magnitude, rotation});
  return rotation;
}

Attended self_attention(Context& context, const Var& qkv, const AttentionLayer& layer, const Batch& batch) {
  const auto [qk, v] = split_projected(qkv.value, layer, batch);
  if (!layer.rotation) return attend(context, qkv, qk, v, {}, layer, batch, [](const Tensor&, const Tensor&) {});

  kernel::NormRope rope = norm_rope(qk, qk, layer);
  Tensor kv;
  if (layer.norms_values) {
    const Tensor prepared = context.result(qk.dtype, qk.rows, qk.cols + v.cols);
    rope.out = prepared.col_range(0, qk.cols);
    rope.v = v;
    rope.v_out = prepared.col_range(qk.cols, v.cols);
    kv = prepared.col_range(qk.cols - v.cols, 2 * v.cols);
  } else if (layer.q_norm.value && (qkv.needs_grad() || layer.q_norm.grad)) {
    // A norm's backward step needs its input; a bare rotation's does not.
    rope.out = context.result(qk.dtype, qk.rows, qk.cols);
  }
  context.launch(rope);
  const auto unprepare = [&context, rope, layer](const Tensor& dqk, const Tensor& dv) {
    context.launch(kernel::NormRopeBackward{rope, dqk, layer.q_norm.grad, layer.k_norm.grad, rope.v ? dv : Tensor{}});
    const Tensor dk = dqk.col_range(dqk.cols - dv.cols, dv.cols);
    if (layer.values_are_keys) context.launch(kernel::Add{.a = dk, .b = dv, .out = dk});
  };
  return attend(context, qkv, rope.out, rope.v ? rope.v_out : v, kv, layer, batch, unprepare);
}

Attended gated_attention(Context& context, const Var& projected, const AttentionLayer& layer, const Batch& batch) {
  const AttentionShape& shape = layer.shape;
  const int64_t size = shape.head_dim;
  const int64_t q_width = shape.heads * size;
  const int64_t kv_width = 2 * shape.kv_heads * size;
  const Var packed = pack_columns(
      context, projected,
      {{{0, size, shape.heads, 2 * size}, {2 * q_width, kv_width, 1, 0}, {size, size, shape.heads, 2 * size}}});
  const auto [qkv, gate] = split_columns(context, packed, q_width + kv_width);
  return {sigmoid_gate(context, self_attention(context, qkv, layer, batch).out, gate)};
}

Attended wide_norm_attention(Context& context, const Var& qkv, const AttentionLayer& layer, const Batch& batch) {
  const AttentionShape& shape = layer.shape;
  const auto [qk, v] = split_projected(qkv.value, layer, batch);
  const int64_t q_width = shape.heads * shape.head_dim;
  check_shape("the queries' norm", layer.q_norm.value, qk.dtype, 1, q_width);
  check_shape("the keys' norm", layer.k_norm.value, qk.dtype, 1, qk.cols - q_width);
  const std::array norms = {std::pair(int64_t{0}, layer.q_norm), std::pair(q_width, layer.k_norm)};
  const Tensor rotated = context.result(qk.dtype, qk.rows, qk.cols);
  for (const auto& [first, weight] : norms) {
    context.launch(kernel::AddRmsNorm{.x = qk.col_range(first, weight.cols()),
                                      .weight = weight.value,
                                      .eps = layer.eps,
                                      .y = rotated.col_range(first, weight.cols())});
  }
  const kernel::RotateHeads rope{rotated, shape.heads + shape.kv_heads, shape.head_dim, layer.rotation};
  context.launch(rope);

  const auto unrotate = [&context, qk, norms, rope, eps = layer.eps](const Tensor& dqk, const Tensor& /*dv*/) {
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
  return attend(context, qkv, rotated, v, {}, layer, batch, unrotate);
}

Var shared_attention(Context& context, const Var& q, const Var& keys_values, const AttentionLayer& layer,
                     const Batch& batch) {
  const Tensor& kv = keys_values.value;
  const int64_t keys = key_width(layer.shape);
  check_shape("the queries", q.value, kv.dtype, batch.positions.cols, query_width(layer.shape));
  check_shape("the shared keys and values", kv, kv.dtype, batch.positions.cols, 2 * keys);
  const kernel::NormRope rope = norm_rope(q.value, context.result(kv.dtype, kv.rows, q.value.cols), layer);
  context.launch(rope);
  const kernel::Attention call =
      launch_attention(context, rope.out, kv.col_range(0, keys), kv.col_range(keys, keys), layer, batch);
  const bool trained = q.needs_grad() || keys_values.needs_grad() || layer.q_norm.grad;
  return context.output(call.out, trained, [=, &context, dnorm = layer.q_norm.grad](const Tensor& dout) {
    const Tensor dq = context.temporary_like(q.value);
    const Tensor dkv = context.temporary_like(kv);
    context.launch(kernel::AttentionBackward{call, dout, dq, dkv.col_range(0, keys), dkv.col_range(keys, keys)});
    context.launch(kernel::NormRopeBackward{rope, dq, dnorm});
    context.add_gradient(q, dq);
    context.add_gradient(keys_values, dkv);
  });
}

Var attention(Context& context, const Var& q, const Var& k, const Var& v, const AttentionShape& shape,
              const Batch& batch, size_t state) {
  const DType dtype = q.value.dtype;
  check_shape("the queries", q.value, dtype, batch.positions.cols, shape.heads * shape.head_dim);
  for (const Tensor& own : {k.value, v.value})
    check_shape("the keys or values", own, dtype, batch.positions.cols, shape.kv_heads * shape.head_dim);
  const kernel::Attention call =
      launch_attention(context, q.value, k.value, v.value, {.shape = shape, .state = state}, batch);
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
