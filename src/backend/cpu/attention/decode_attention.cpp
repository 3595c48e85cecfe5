// Reading the cache is most of the work. So a task takes all heads over a piece of one sequence, which is whole rows of
// the cache. Long sequences are cut into several pieces, whose softmaxes are merged afterwards.
#include "backend/cpu/attention/decode_attention.h"

#include <cmath>
#include <cstring>
#include <memory>

#include "backend/cpu/attention/decode_step.h"
#include "backend/cpu/matmul/tiles.h"
#include "backend/cpu/softmax.h"

namespace ferrule::cpu {
namespace {

constexpr int64_t kMostPiecesPerThread = 4;

struct Piece {
  int64_t token;
  const int32_t* blocks;
  Range keys;
  Range family;  // the pieces of its sequence
};

// The pieces, and the result of each with one row a head.
struct Partials {
  Partials(Carver& carver, const kernel::PagedAttention& call, int threads) : heads(call.in.q.cols / call.in.head_dim) {
    const int64_t most = call.block_table.rows + kMostPiecesPerThread * threads;
    pieces = carver.take<Piece>(most);
    sums = carver.take(DType::F32, most * heads, padded(call.in.head_dim));
    softmax = carver.take<RunningSoftmax>(most * heads);
  }

  int64_t heads;
  Piece* pieces;
  Tensor sums;
  RunningSoftmax* softmax;
};

struct Buffers {
  Buffers(Carver& carver, const kernel::AttentionInputs& in)
      : q(carver.take(DType::F32, in.q.cols / in.head_dim, padded(in.head_dim))),
        scores(carver.take(DType::F32, q.rows, kStepKeys)) {}

  Tensor q;
  Tensor scores;
};

// Calls visit(sequence, token, the keys that it sees) for the sequences with one new token.
template <class Visit>
void for_each_decoding(const kernel::PagedAttention& call, const Visit& visit) {
  const auto* offsets = call.offsets.as<int32_t>();
  for (int64_t sequence = 0; sequence < call.block_table.rows; ++sequence) {
    const int64_t token = offsets[sequence];
    if (offsets[sequence + 1] != token + 1) continue;
    const int64_t position = call.in.positions.as<int32_t>()[token];
    visit(sequence, token, visible_keys({position, position + 1}, call.in.window));
  }
}

// Returns their number.
int64_t cut_into_pieces(const kernel::PagedAttention& call, int threads, Piece* pieces) {
  constexpr int64_t kLongPieceKeys = 256;
  int64_t total = 0;
  for_each_decoding(call, [&](int64_t, int64_t, Range seen) { total += seen.size(); });
  const int64_t tasks = balanced_tasks(total, kLongPieceKeys, threads, kMostPiecesPerThread);
  const int64_t longest = std::max(kStepKeys, ceil_div(total, tasks));
  int64_t count = 0;
  for_each_decoding(call, [&](int64_t sequence, int64_t token, Range seen) {
    const Range family = {count, count + ceil_div(seen.size(), longest)};
    for (; count < family.end; ++count) {
      const Range part = share(seen.size(), family.size(), count - family.first, kStepKeys);
      pieces[count] = {
          token, call.block_table.as<int32_t>(sequence), {seen.first + part.first, seen.first + part.end}, family};
    }
  });
  return count;
}

void attend(const kernel::PagedAttention& call, const Piece& piece, const Buffers& buffers, const Tensor& sums,
            RunningSoftmax* softmax) {
  const Heads heads(call.in);
  const Range keys = piece.keys;
  const auto rows_from = [&](int64_t first) {
    if (first == keys.end) return call.cache.row_range(0, 0);
    return call.cache.row_range(cache_row(piece.blocks, first),
                                std::min(keys.end - first, kStepKeys - first % kStepKeys));
  };
  copy_words(call.in.q.row_range(piece.token, 1).reshaped(sums.rows, heads.size), multiplies_pairs(call.cache.dtype),
             buffers.q);
  std::memset(sums.data, 0, sums.bytes());
  std::uninitialized_fill_n(softmax, sums.rows, RunningSoftmax());
  for (int64_t first = keys.first; first < keys.end;) {
    const Tensor cached = rows_from(first);
    const Tensor next = rows_from(first + cached.rows);
    const Tensor scores = buffers.scores.col_range(0, cached.rows);
    const int64_t half = next.rows / 2;
    score_keys(heads, buffers.q, cached, scores, Lookahead(next.row_range(0, half)));
    // Every row sees all of these keys, as queries past the last would.
    advance_softmax({scores, keys.end, first, 0, call.in.scale}, softmax, scores, sums);
    weigh_values(heads, scores, cached, sums, Lookahead(next.row_range(half, next.rows - half)));
    first += cached.rows;
  }
}

// Merges one head of a sequence's pieces and its sink into the first piece, and stores it.
void merge(const kernel::PagedAttention& call, const Partials& partials, const Piece& piece, int64_t head) {
  const int64_t first = piece.family.first * partials.heads + head;
  const int64_t end = piece.family.end * partials.heads;
  const RunningSoftmax sink = initial_softmax(call.in.sinks, head);
  float largest = sink.largest;
  for (int64_t row = first; row < end; row += partials.heads)
    largest = std::max(largest, partials.softmax[row].largest);
  const Tensor total = partials.sums.row_range(first, 1);
  float divisor = call.in.sinks ? std::exp(sink.largest - largest) : 0;
  for (int64_t row = first; row < end; row += partials.heads) {
    const float weight = std::exp(partials.softmax[row].largest - largest);
    divisor += weight * partials.softmax[row].divisor;
    finish(partials.sums.row_range(row, 1), total, {.alpha = weight, .accumulate = row > first});
  }
  finish(total, Heads(call.in).of(call.out, head).row_range(piece.token, 1), {.alpha = 1 / divisor});
}

}  // namespace

size_t decode_attention_scratch_bytes(const kernel::PagedAttention& call, int threads) {
  return bytes_of<Partials>(call, threads) + threads * bytes_of<Buffers>(call.in);
}

void decode_attention(const kernel::PagedAttention& call, const Team& team) {
  const auto partials = team.buffers<Partials>(0, call, team.threads);
  const Team workers = team.after(bytes_of<Partials>(call, team.threads));
  const int64_t count = cut_into_pieces(call, team.threads, partials.pieces);
  const int64_t heads = partials.heads;
  workers.for_each(count, [&](int64_t index, int thread) {
    const Piece& piece = partials.pieces[index];
    attend(call, piece, workers.buffers<Buffers>(thread, call.in), partials.sums.row_range(index * heads, heads),
           partials.softmax + index * heads);
    for (int64_t head = 0; piece.family.size() == 1 && head < heads; ++head) merge(call, partials, piece, head);
  });
  // The pieces of a sequence share out its heads.
  team.for_each_row(count, call.in.q.cols, [&](int64_t index) {
    const Piece& piece = partials.pieces[index];
    if (piece.family.size() == 1) return;
    const Range own = share(heads, piece.family.size(), index - piece.family.first);
    for (int64_t head = own.first; head < own.end; ++head) merge(call, partials, piece, head);
  });
}

}  // namespace ferrule::cpu
