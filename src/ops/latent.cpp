#include "ops/latent.h"

#include <algorithm>
#include <vector>

#include "ops/head_products.h"
#include "ops/shapes.h"

namespace ferrule::ops {
namespace {

// Rows of a batch that see their keys in one call.
struct Reach {
  int64_t first_row;
  kernel::KeyRows keys;

  Tensor of(const Tensor& all) const { return all.row_range(first_row, keys.positions.cols); }
  // Every layer decides this alike, so a choice is read only where it was made.
  bool chooses(int64_t count) const { return keys.max_context > count; }
};

// `rows` are a cache when generating, and else the batch's own.
std::vector<Reach> reaches_of(const Batch& batch, const Tensor& rows, size_t state) {
  if (batch.paged == nullptr) {
    const int64_t longest = batch.longest > 0 ? std::min(batch.longest, batch.positions.cols) : batch.positions.cols;
    return {{0, {.rows = rows, .positions = batch.positions, .max_context = longest}}};
  }
  std::vector<Reach> reaches;
  for (const PagedLayout::Group& group : batch.paged->groups) {
    reaches.push_back({group.first_row,
                       {rows, batch.positions.col_range(group.first_row, group.rows), group.offsets,
                        group.block_tables[state], group.max_queries, group.max_context}});
  }
  return reaches;
}

// Returns the rows that the batch then attends to.
Tensor store_keys(Context& context, const Tensor& keys, const Batch& batch, size_t state) {
  if (batch.paged == nullptr) return keys;
  const Tensor& cache = batch.paged->caches[state];
  check_shape("a layer's cache", cache, keys.dtype, cache.rows, keys.cols);
  for (const Reach& reach : reaches_of(batch, cache, state))
    context.launch(kernel::StoreKeyRows{reach.of(keys), reach.keys});
  return cache;
}

// Each head's last elements, which are the rotated ones, as a row of their own.
Tensor rotated_part(const Tensor& heads, const LatentShape& shape) {
  const int64_t width = heads.cols / shape.heads;
  return heads.reshaped(heads.rows * shape.heads, width).col_range(width - shape.rotated, shape.rotated);
}

// Of rows that are one or more heads of [latent | rotated].
void rotate(Context& context, const Tensor& rows, const LatentShape& shape, const Tensor& rotation, bool inverse) {
  const int64_t width = shape.latent + shape.rotated;
  context.launch(kernel::RotateHeads{rows.col_range(shape.latent, rows.cols - shape.latent), rows.cols / width, width,
                                     rotation, shape.interleaved, inverse});
}

Var make_keys(Context& context, const Var& low_keys, const LatentShape& shape, const LatentWeights& weights,
              const Tensor& rotation) {
  const auto latent = [shape](const Tensor& rows) { return rows.col_range(0, shape.latent); };
  const auto rotated = [shape](const Tensor& rows) { return rows.col_range(shape.latent, shape.rotated); };
  const Tensor& in = low_keys.value;
  const Tensor keys = context.result(in.dtype, in.rows, in.cols);
  const kernel::AddRmsNorm norm{.x = latent(in), .weight = weights.norm.value, .eps = weights.eps, .y = latent(keys)};
  context.launch(norm);
  context.launch(kernel::Copy{.x = rotated(in), .out = rotated(keys)});
  rotate(context, keys, shape, rotation, false);
  const Tensor dnorm = weights.norm.grad;
  return context.output(keys, low_keys.needs_grad() || dnorm, [=, &context](const Tensor& dkeys) {
    const Tensor din = context.temporary_like(dkeys);
    context.launch(kernel::AddRmsNormBackward{norm.x, norm.weight, norm.eps, latent(dkeys), {}, latent(din), dnorm});
    context.launch(kernel::Copy{.x = rotated(dkeys), .out = rotated(din)});
    rotate(context, din, shape, rotation, true);
    context.add_gradient(low_keys, din);
  });
}

HeadProduct key_product(const LatentShape& shape, const LatentWeights& weights) {
  const HeadShares rows{0, shape.plain, shape.plain + shape.value};
  const bool apart = weights.values.rows() > 0;
  return {.heads = shape.heads,
          .inputs = {0, shape.plain, shape.plain + shape.rotated},
          .outputs = {0, shape.latent, shape.latent + shape.rotated},
          .weight = apart ? weights.transposed_keys : weights.expansion.weight,
          .weight_rows = apart ? HeadShares{0, shape.latent, shape.latent} : rows,
          .weight_rows_are_outputs = apart,
          .adapted = weights.expansion,
          .adapted_rows = rows};
}

HeadProduct value_product(const LatentShape& shape, const LatentWeights& weights) {
  const HeadShares rows{shape.plain, shape.value, shape.plain + shape.value};
  const HeadShares outputs{0, shape.value, shape.value};
  const bool apart = weights.values.rows() > 0;
  return {.heads = shape.heads,
          .inputs = {0, shape.latent, shape.latent},
          .outputs = outputs,
          .weight = apart ? weights.values : weights.expansion.weight,
          .weight_rows = apart ? outputs : rows,
          .weight_rows_are_outputs = true,
          .adapted = weights.expansion,
          .adapted_rows = rows,
          .adapted_rows_are_outputs = true};
}

Var absorb(Context& context, const Var& queries, const LatentShape& shape, const HeadProduct& product,
           const WeightMatrix& matrix, const Tensor& rotation) {
  const Tensor& q = queries.value;
  const Tensor absorbed = context.result(q.dtype, q.rows, shape.heads * (shape.latent + shape.rotated));
  const Tensor kept = multiply_heads(context, product, matrix, q, absorbed);
  context.launch(kernel::Copy{.x = rotated_part(q, shape), .out = rotated_part(absorbed, shape)});
  rotate(context, absorbed, shape, rotation, false);
  const bool trained = queries.needs_grad() || product.trained();
  return context.output(absorbed, trained, [=, &context](const Tensor& dabsorbed) {
    const Tensor dq = context.temporary_like(q);
    multiply_heads_back(context, product, whole_matrix(context, product.weight), q, kept, dabsorbed, dq);
    context.launch(kernel::Copy{.x = rotated_part(dabsorbed, shape), .out = rotated_part(dq, shape)});
    context.launch(kernel::RotateHeads{dq.col_range(shape.plain, dq.cols - shape.plain), shape.heads,
                                       shape.plain + shape.rotated, rotation, shape.interleaved, true});
    context.add_gradient(queries, dq);
  });
}

Var expand(Context& context, const Var& attended, const HeadProduct& product, const WeightMatrix& matrix) {
  const Tensor& x = attended.value;
  const Tensor y = context.result(x.dtype, x.rows, product.heads * product.outputs.size);
  const Tensor kept = multiply_heads(context, product, matrix, x, y);
  return context.output(y, attended.needs_grad() || product.trained(), [=, &context](const Tensor& dy) {
    const Tensor dx = context.temporary_like(x);
    multiply_heads_back(context, product, whole_matrix(context, product.weight), x, kept, dy, dx);
    context.add_gradient(attended, dx);
  });
}

// A plan is made at the longest context. Shorter ones attend densely, which may take more scratch.
void count_dense_too(Context& context, kernel::LatentAttention call) {
  if (!call.chosen || !context.workspace().counting()) return;
  call.keys.max_context = call.chosen.cols;
  call.chosen = {};
  context.launch(call);
}

Var attend(Context& context, const Var& queries, const Var& keys, const LatentShape& shape, const Batch& batch,
           size_t state, const Tensor& chosen_keys) {
  const Tensor& q = queries.value;
  const bool trained = queries.needs_grad() || keys.needs_grad();
  const Tensor out = context.result(q.dtype, q.rows, shape.heads * shape.latent);
  kernel::LatentAttention call{.value_dim = shape.latent, .scale = shape.scale};
  if (trained) call.log_sum_exp = context.result(DType::F32, q.rows, shape.heads);
  for (const Reach& reach : reaches_of(batch, store_keys(context, keys.value, batch, state), state)) {
    call.q = reach.of(q);
    call.keys = reach.keys;
    call.chosen = chosen_keys && reach.chooses(chosen_keys.cols) ? reach.of(chosen_keys) : Tensor{};
    call.out = reach.of(out);
    context.launch(call);
    count_dense_too(context, call);
  }
  // A batch with gradients has one reach.
  return context.output(out, trained, [&context, queries, keys, call](const Tensor& dout) {
    const Tensor dq = context.temporary_like(call.q);
    const Tensor sum = context.temporary(DType::F32, keys.value.rows, keys.value.cols);
    const Tensor dkeys = context.temporary_like(keys.value);
    context.launch(kernel::Zero{sum});
    context.launch(kernel::LatentAttentionBackward{call, dout, dq, sum});
    context.launch(kernel::Copy{.x = sum, .out = dkeys});
    context.add_gradient(queries, dq);
    context.add_gradient(keys, dkeys);
  });
}

}  // namespace

Var latent_attention(Context& context, const Var& queries, const Var& low_keys, const LatentShape& shape,
                     const LatentWeights& weights, const Tensor& rotation, const Batch& batch, size_t state,
                     const Tensor& chosen_keys) {
  const int64_t tokens = batch.positions.cols;
  const DType dtype = queries.value.dtype;
  check_shape("the queries of latent attention", queries.value, dtype, tokens,
              shape.heads * (shape.plain + shape.rotated));
  check_shape("the keys of latent attention", low_keys.value, dtype, tokens, shape.latent + shape.rotated);
  check_shape("the table of rotations", rotation, DType::F32, tokens, shape.rotated);
  const HeadProduct to_keys = key_product(shape, weights);
  const HeadProduct to_values = value_product(shape, weights);
  const WeightMatrix key_matrix = whole_matrix(context, to_keys.weight);
  const WeightMatrix value_matrix = weights.values.rows() > 0 ? whole_matrix(context, to_values.weight) : key_matrix;

  const Var keys = make_keys(context, low_keys, shape, weights, rotation);
  const Var absorbed = absorb(context, queries, shape, to_keys, key_matrix, rotation);
  return expand(context, attend(context, absorbed, keys, shape, batch, state, chosen_keys), to_values, value_matrix);
}

Tensor room_for_chosen_keys(Context& context, const Batch& batch, int64_t count) {
  if (std::ranges::none_of(reaches_of(batch, {}, 0), [&](const Reach& reach) { return reach.chooses(count); }))
    return {};
  return context.lasting(DType::I32, batch.positions.cols, count);
}

Tensor index_keys(Context& context, const Tensor& keys, const Tensor& norm, const Tensor& norm_bias,
                  const IndexerShape& shape, const Tensor& rotation, const Batch& batch, size_t state) {
  constexpr float kEps = 1e-6F;
  check_shape("the indexer's keys", keys, norm.dtype, batch.positions.cols, shape.head_dim);
  const Tensor normed = context.temporary_like(keys);
  context.launch(kernel::LayerNorm{keys, norm, norm_bias, kEps, normed});
  context.launch(kernel::RotateHeads{normed, 1, shape.head_dim, rotation, shape.interleaved});
  return store_keys(context, normed, batch, state);
}

void choose_keys(Context& context, const Tensor& queries, const Tensor& weights, const Tensor& keys,
                 const IndexerShape& shape, const Tensor& rotation, const Batch& batch, size_t state,
                 const Tensor& chosen_keys) {
  check_shape("the indexer's queries", queries, keys.dtype, chosen_keys.rows, shape.heads * shape.head_dim);
  check_shape("the indexer's weights", weights, DType::F32, chosen_keys.rows, shape.heads);
  context.launch(kernel::RotateHeads{queries, shape.heads, shape.head_dim, rotation, shape.interleaved});
  for (const Reach& reach : reaches_of(batch, keys, state)) {
    if (reach.chooses(chosen_keys.cols))
      context.launch(kernel::ChooseKeys{reach.of(queries), reach.of(weights), reach.keys, reach.of(chosen_keys)});
  }
}

}  // namespace ferrule::ops
