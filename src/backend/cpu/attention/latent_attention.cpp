#include <cmath>
#include <memory>

#include "backend/cpu/attention/key_rows.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/matmul/tiles.h"
#include "backend/cpu/softmax.h"

// All heads of a token share its keys, so they are the rows of its matrix products. The keys come a block at a time.
namespace ferrule::cpu {
namespace {

constexpr int64_t kBlockKeys = 128;

struct Shape {
  explicit Shape(const kernel::LatentAttention& call)
      : width(call.keys.rows.cols),
        values(call.value_dim),
        heads(call.q.cols / width),
        dtype(call.q.dtype),
        pairs(multiplies_pairs(dtype)) {}

  Panels panels(float* data, int64_t depth, int64_t cols) const { return {data, cols, words_in(depth, pairs), pairs}; }
  // Room for float32, as a left operand in the type that the products take.
  Tensor factors(Tensor room, int64_t cols) const {
    if (pairs) room.dtype = DType::BF16;
    return room.col_range(0, cols);
  }

  int64_t width;
  int64_t values;
  int64_t heads;
  DType dtype;
  bool pairs;
};

// As a query past the tile, every head sees all of it.
ScoreTile seen_whole(const Tensor& scores, float scale) { return {scores, scores.cols, 0, 0, scale}; }

struct Buffers {
  Buffers(Carver& carver, const Shape& shape)
      : gathered(carver.take(shape.dtype, kBlockKeys, shape.width)),
        queries(carver.take<float>(shape.heads * padded(shape.width))),
        right(carver.take<float>(std::max(kBlockKeys, shape.heads) * padded(shape.width))),
        scores(carver.take(DType::F32, shape.heads, kBlockKeys)),
        weights(carver.take(DType::F32, shape.heads, kBlockKeys)) {}

  Tensor gathered;
  float* queries;
  float* right;
  Tensor scores;
  Tensor weights;
};

// sums = left rows'
void multiply_by_keys(const Shape& shape, const Lines& left, const Tensor& rows, float* room, const Tensor& sums) {
  const Panels right = shape.panels(room, rows.cols, rows.rows);
  pack_transposed(rows, right);
  multiply(left, right, right.words, sums.col_range(0, rows.rows), false);
}

// sums = left rows, or += that.
void mix_rows(const Shape& shape, const Lines& left, const Tensor& rows, float* room, const Tensor& sums,
              bool accumulate) {
  const Panels right = shape.panels(room, rows.rows, rows.cols);
  pack(rows, right);
  multiply(left, right, right.words, sums.col_range(0, rows.cols), accumulate);
}

// A token's attention over some of its keys, before the division.
struct Partial {
  Partial(Carver& carver, const Shape& shape)
      : sums(carver.take(DType::F32, shape.heads, padded(shape.values))),
        softmax(carver.take<RunningSoftmax>(shape.heads)) {}

  Tensor sums;
  RunningSoftmax* softmax;
};

// One for each thread, or where tokens are fewer, for each part of their keys.
size_t partials_bytes(const Shape& shape, int threads) { return 2 * threads * bytes_of<Partial>(shape); }

void attend(const kernel::LatentAttention& call, int64_t token, int64_t part, int64_t parts, const Buffers& buffers,
            const Partial& partial) {
  const Shape shape(call);
  const TokenKeys keys(call.keys, token, call.chosen);
  const Range mine = share(keys.size(), parts, part, kPanelStep);
  const Lines queries = lines_of(heads_of(call.q, token, shape.width), shape.pairs, buffers.queries);
  const Tensor weights = shape.factors(buffers.weights, kBlockKeys);
  std::memset(partial.sums.data, 0, partial.sums.bytes());
  std::uninitialized_fill_n(partial.softmax, shape.heads, RunningSoftmax());
  for (int64_t first = mine.first; first < mine.end; first += kBlockKeys) {
    const Tensor rows = keys.gather({first, std::min(mine.end, first + kBlockKeys)}, buffers.gathered);
    multiply_by_keys(shape, queries, rows, buffers.right, buffers.scores);
    advance_softmax(seen_whole(buffers.scores.col_range(0, rows.rows), call.scale), partial.softmax, weights,
                    partial.sums.col_range(0, shape.values));
    mix_rows(shape, lines_of(weights, shape.pairs, nullptr), rows.col_range(0, shape.values), buffers.right,
             partial.sums, true);
  }
}

void merge_head(const Partial& whole, const Partial& part, int64_t head) {
  RunningSoftmax& ours = whole.softmax[head];
  const RunningSoftmax& theirs = part.softmax[head];
  const float largest = std::max(ours.largest, theirs.largest);
  const float our_share = std::exp(ours.largest - largest);
  const float their_share = std::exp(theirs.largest - largest);
  const Tensor sums = whole.sums.row_range(head, 1);
  if (our_share != 1) finish(sums, sums, {.alpha = our_share});
  finish(part.sums.row_range(head, 1), sums, {.alpha = their_share, .accumulate = true});
  ours = {largest, ours.divisor * our_share + theirs.divisor * their_share};
}

void write_head(const kernel::LatentAttention& call, int64_t token, int64_t head, const Partial& whole) {
  const RunningSoftmax& softmax = whole.softmax[head];
  finish(whole.sums.row_range(head, 1), heads_of(call.out, token, call.value_dim).row_range(head, 1),
         {.alpha = 1 / softmax.divisor});
  if (call.log_sum_exp) call.log_sum_exp.as<float>(token)[head] = softmax.largest + std::log(softmax.divisor);
}

struct BackwardBuffers : Buffers {
  BackwardBuffers(Carver& carver, const Shape& shape)
      : Buffers(carver, shape),
        left(carver.take<float>(shape.heads * std::max(kBlockKeys, padded(shape.values)))),
        dweights(carver.take(DType::F32, shape.heads, kBlockKeys)),
        dscores(carver.take(DType::F32, shape.heads, kBlockKeys)),
        sums(carver.take(DType::F32, std::max(kBlockKeys, shape.heads), padded(shape.width))) {}

  float* left;
  Tensor dweights;
  Tensor dscores;
  Tensor sums;
};

SoftmaxGradient score_gradients(const kernel::LatentAttentionBackward& call, int64_t token, const Tensor& rows,
                                const BackwardBuffers& buffers) {
  const kernel::LatentAttention& forward = call.forward;
  const Shape shape(forward);
  const SoftmaxGradient gradient = {.dweights = buffers.dweights,
                                    .out = heads_of(forward.out, token, shape.values),
                                    .dout = heads_of(call.dout, token, shape.values),
                                    .log_sum_exp = forward.log_sum_exp.as<float>(token),
                                    .weights = shape.factors(buffers.weights, padded(rows.rows)),
                                    .dscores = shape.factors(buffers.dscores, padded(rows.rows))};
  multiply_by_keys(shape, lines_of(heads_of(forward.q, token, shape.width), shape.pairs, buffers.queries), rows,
                   buffers.right, buffers.scores);
  multiply_by_keys(shape, lines_of(gradient.dout, shape.pairs, buffers.left), rows.col_range(0, shape.values),
                   buffers.right, buffers.dweights);
  softmax_backward(seen_whole(buffers.scores.col_range(0, rows.rows), forward.scale), gradient);
  return gradient;
}

void write_dq(const kernel::LatentAttentionBackward& call, int64_t token, const BackwardBuffers& buffers) {
  const Shape shape(call.forward);
  const TokenKeys keys(call.forward.keys, token, call.forward.chosen);
  const Tensor sums = buffers.sums.row_range(0, shape.heads);
  for (int64_t first = 0; first < keys.size(); first += kBlockKeys) {
    const Tensor rows = keys.gather({first, std::min(keys.size(), first + kBlockKeys)}, buffers.gathered);
    const Tensor dscores = score_gradients(call, token, rows, buffers).dscores;
    mix_rows(shape, lines_of(dscores, shape.pairs, nullptr), rows, buffers.right, sums, first > 0);
  }
  finish(sums, heads_of(call.dq, token, shape.width));
}

void add_to_dkeys(const kernel::LatentAttentionBackward& call, Range owned, const BackwardBuffers& buffers) {
  const kernel::LatentAttention& forward = call.forward;
  const Shape shape(forward);
  const auto* positions = forward.keys.positions.as<int32_t>();
  for (int64_t token = owned.first; token < forward.q.rows && token - positions[token] < owned.end; ++token) {
    const TokenKeys keys(forward.keys, token, forward.chosen);
    const Range mine = {keys.before(owned.first), keys.before(owned.end)};
    if (mine.size() == 0) continue;
    const SoftmaxGradient gradient = score_gradients(call, token, keys.gather(mine, buffers.gathered), buffers);
    const Tensor sums = buffers.sums.row_range(0, mine.size());
    mix_rows(shape, lines_of_transposed(gradient.dscores, shape.pairs, buffers.left),
             heads_of(forward.q, token, shape.width), buffers.right, sums, false);
    mix_rows(shape, lines_of_transposed(gradient.weights, shape.pairs, buffers.left), gradient.dout, buffers.right,
             sums, true);
    for (int64_t i = 0; i < mine.size(); ++i) {
      finish(sums.row_range(i, 1), call.dkeys.row_range(keys.row(mine.first + i), 1), {.accumulate = true});
    }
  }
}

}  // namespace

void run(const kernel::StoreKeyRows& call, const Team& team) {
  team.for_each_row(call.x.rows, call.x.cols, [&](int64_t token) {
    const TokenKeys keys(call.cache, token);
    std::memcpy(call.cache.rows.address(keys.row(keys.size() - 1)), call.x.address(token),
                call.x.cols * size_of(call.x.dtype));
  });
}

size_t scratch_bytes(const kernel::LatentAttention& call, int threads) {
  const Shape shape(call);
  return partials_bytes(shape, threads) + threads * bytes_of<Buffers>(shape);
}

void run(const kernel::LatentAttention& call, const Team& team) {
  const Shape shape(call);
  const Team workers = team.after(partials_bytes(shape, team.threads));
  const int64_t tokens = call.q.rows;
  const int64_t parts = ceil_div<int64_t>(team.threads, tokens);
  workers.for_each(tokens * parts, [&](int64_t task, int thread) {
    // Late tokens cost most, and go first.
    const int64_t token = tokens - 1 - task / parts;
    const auto partial = team.buffers<Partial>(parts == 1 ? thread : token * parts + task % parts, shape);
    attend(call, token, task % parts, parts, workers.buffers<Buffers>(thread, shape), partial);
    for (int64_t head = 0; parts == 1 && head < shape.heads; ++head) write_head(call, token, head, partial);
  });
  if (parts == 1) return;
  team.for_each_row(tokens * shape.heads, parts * shape.values, [&](int64_t index) {
    const int64_t token = index / shape.heads;
    const int64_t head = index % shape.heads;
    const auto whole = team.buffers<Partial>(token * parts, shape);
    for (int64_t part = 1; part < parts; ++part) {
      merge_head(whole, team.buffers<Partial>(token * parts + part, shape), head);
    }
    write_head(call, token, head, whole);
  });
}

size_t scratch_bytes(const kernel::LatentAttentionBackward& call, int threads) {
  return threads * bytes_of<BackwardBuffers>(Shape(call.forward));
}

// One task sums each gradient, in a fixed order: a block of dkeys' rows, or a token's dq. Both work out the scores.
void run(const kernel::LatentAttentionBackward& call, const Team& team) {
  const int64_t tokens = call.forward.q.rows;
  const int64_t blocks = ceil_div(tokens, kBlockKeys);
  team.for_each(blocks + tokens, [&](int64_t task, int thread) {
    const auto buffers = team.buffers<BackwardBuffers>(thread, Shape(call.forward));
    if (task >= blocks) return write_dq(call, blocks + tokens - 1 - task, buffers);
    add_to_dkeys(call, {task * kBlockKeys, std::min(tokens, (task + 1) * kBlockKeys)}, buffers);
  });
}

}  // namespace ferrule::cpu
