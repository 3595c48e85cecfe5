// Reading the cache is most of the work. So a task takes all heads over a range of positions, which is whole rows of
// the cache, and the ranges' softmaxes are merged afterwards.
#include "backend/cpu/decode_attention.h"

#include <cmath>
#include <memory>

#include "backend/cpu/sequences.h"
#include "backend/cpu/softmax.h"
#include "backend/cpu/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/decode_attention.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

template <DType kType>
HWY_INLINE Row head_of(const Tensor& rows, int64_t row, int64_t first, int64_t size) {
  return {Tensor{rows.data, kType, rows.rows, rows.cols, rows.stride}, row, first, size};
}

// Two query heads of a group go together, so that each key and value is widened half as often.
template <DType kType>
void score_typed(const Heads heads, const Tensor q, const Tensor cached, const Tensor scores, Lookahead ahead) {
  ahead.spread_over(cached.rows * heads.keys);
  for (int64_t key = 0; key < cached.rows; ++key) {
    for (int64_t key_head = 0; key_head < heads.keys; ++key_head) {
      ahead.fetch();
      const Row k = head_of<kType>(cached, key, key_head * heads.size, heads.size);
      const int64_t end = (key_head + 1) * heads.group;
      for (int64_t head = end - heads.group; head < end; head += 2) {
        const int64_t partner = std::min(head + 1, end - 1);
        Floats first = zeros();
        Floats second = zeros();
        for (int64_t i = 0; i < heads.size; i += kLanes) {
          const Floats values = k.load(i);
          first = hn::MulAdd(values, hn::Load(kFloats, q.as<float>(head) + i), first);
          second = hn::MulAdd(values, hn::Load(kFloats, q.as<float>(partner) + i), second);
        }
        scores.as<float>(head)[key] = sum_of(first);
        scores.as<float>(partner)[key] = sum_of(second);
      }
    }
  }
}

template <DType kType>
void weigh_typed(const Heads heads, const Tensor weights, const Tensor cached, const Tensor sums, Lookahead ahead) {
  constexpr int64_t kKeysPerFetch = 8;
  ahead.spread_over(heads.keys * ceil_div<int64_t>(heads.group, 2) * ceil_div(heads.size, 2 * kLanes) *
                    ceil_div(cached.rows, kKeysPerFetch));
  for (int64_t key_head = 0; key_head < heads.keys; ++key_head) {
    const int64_t end = (key_head + 1) * heads.group;
    for (int64_t head = end - heads.group; head < end; head += 2) {
      const std::array<int64_t, 2> pair = {head, std::min(head + 1, end - 1)};
      for (int64_t i = 0; i < heads.size; i += 2 * kLanes) {
        const std::array<int64_t, 2> cols = {i, i + kLanes < heads.size ? i + kLanes : i};
        Floats totals[4];
        HWY_UNROLL(4)
        for (size_t j = 0; j < 4; ++j) totals[j] = hn::Load(kFloats, sums.as<float>(pair[j / 2]) + cols[j % 2]);
        for (int64_t key = 0; key < cached.rows; ++key) {
          if (key % kKeysPerFetch == 0) ahead.fetch();
          const Row v = head_of<kType>(cached, key, (heads.keys + key_head) * heads.size, heads.size);
          const Floats values[2] = {v.load(cols[0]), v.load(cols[1])};
          HWY_UNROLL(4)
          for (size_t j = 0; j < 4; ++j) {
            totals[j] = hn::MulAdd(splat(weights.as<float>(pair[j / 2])[key]), values[j % 2], totals[j]);
          }
        }
        HWY_UNROLL(4)
        for (size_t j = 0; j < 4; ++j) hn::Store(totals[j], kFloats, sums.as<float>(pair[j / 2]) + cols[j % 2]);
      }
    }
  }
}

// scores [heads, keys] = q [heads, padded size] k', for some rows of the cache.
void score_keys(const Heads& heads, const Tensor& q, const Tensor& cached, const Tensor& scores,
                const Lookahead& ahead) {
  if (cached.dtype == DType::BF16) return score_typed<DType::BF16>(heads, q, cached, scores, ahead);
  if (cached.dtype == DType::F16) return score_typed<DType::F16>(heads, q, cached, scores, ahead);
  score_typed<DType::F32>(heads, q, cached, scores, ahead);
}

// sums [heads, padded size] += weights v.
void weigh_values(const Heads& heads, const Tensor& weights, const Tensor& cached, const Tensor& sums,
                  const Lookahead& ahead) {
  if (cached.dtype == DType::BF16) return weigh_typed<DType::BF16>(heads, weights, cached, sums, ahead);
  if (cached.dtype == DType::F16) return weigh_typed<DType::F16>(heads, weights, cached, sums, ahead);
  weigh_typed<DType::F32>(heads, weights, cached, sums, ahead);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(score_keys);
HWY_EXPORT(weigh_values);

// Few enough rows that their values are still cached when the weights are ready.
constexpr int64_t kStepKeys = 16;
static_assert(kernel::kCacheBlockTokens % kStepKeys == 0);

// The result of each range of each sequence, one row a head.
struct Partials {
  Partials(Carver& carver, const kernel::PagedAttention& call, int threads) {
    const int64_t rows = (call.block_table.rows + threads) * (call.in.q.cols / call.in.head_dim);
    sums = carver.take(DType::F32, rows, padded(call.in.head_dim));
    softmax = carver.take<RunningSoftmax>(rows);
  }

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

void attend_range(const kernel::PagedAttention& call, int64_t token, const int32_t* blocks, Range keys,
                  const Buffers& buffers, const Tensor& sums, RunningSoftmax* softmax) {
  const Heads heads(call.in);
  copy_words(call.in.q.row_range(token, 1).reshaped(sums.rows, heads.size), false, buffers.q);
  std::memset(sums.data, 0, sums.bytes());
  std::uninitialized_fill_n(softmax, sums.rows, RunningSoftmax());
  const auto rows_from = [&](int64_t first) {
    if (first == keys.end) return call.cache.row_range(0, 0);
    return call.cache.row_range(cache_row(blocks, first), std::min(keys.end - first, kStepKeys - first % kStepKeys));
  };
  for (int64_t first = keys.first; first < keys.end;) {
    const Tensor cached = rows_from(first);
    const Tensor next = rows_from(first + cached.rows);
    const Tensor scores = buffers.scores.col_range(0, cached.rows);
    const int64_t half = next.rows / 2;
    HWY_DYNAMIC_DISPATCH(score_keys)(heads, buffers.q, cached, scores, Lookahead(next.row_range(0, half)));
    // Every row sees all of these keys, as queries past the last would.
    advance_softmax({scores, keys.end, first, 0, call.in.scale}, softmax, scores, sums);
    HWY_DYNAMIC_DISPATCH(weigh_values)(heads, scores, cached, sums, Lookahead(next.row_range(half, next.rows - half)));
    first += cached.rows;
  }
}

// Merges one head's ranges, which are `step` rows apart, into the first, and stores it.
void merge_ranges(const Partials& partials, int64_t first, int64_t step, int64_t ranges, const Tensor& out) {
  float largest = RunningSoftmax().largest;
  for (int64_t i = 0; i < ranges; ++i) largest = std::max(largest, partials.softmax[first + i * step].largest);
  const Tensor total = partials.sums.row_range(first, 1);
  float divisor = 0;
  for (int64_t i = 0; i < ranges; ++i) {
    const RunningSoftmax& softmax = partials.softmax[first + i * step];
    const float weight = std::exp(softmax.largest - largest);
    divisor += weight * softmax.divisor;
    finish(partials.sums.row_range(first + i * step, 1), total, {.alpha = weight, .accumulate = i > 0});
  }
  finish(total, out, {.alpha = 1 / divisor});
}

}  // namespace

size_t decode_attention_scratch_bytes(const kernel::PagedAttention& call, int threads) {
  return bytes_of<Partials>(call, threads) + threads * bytes_of<Buffers>(call.in);
}

void decode_attention(const kernel::PagedAttention& call, const Team& team) {
  const auto partials = team.buffers<Partials>(0, call, team.threads);
  const Team workers = team.after(bytes_of<Partials>(call, team.threads));
  const int64_t sequences = call.block_table.rows;
  const int64_t ranges = std::min(ceil_div<int64_t>(team.threads, sequences), ceil_div(call.max_context, kStepKeys));
  const int64_t heads = call.in.q.cols / call.in.head_dim;
  const auto* offsets = call.offsets.as<int32_t>();
  workers.for_each(sequences * ranges, [&](int64_t task, int thread) {
    const int64_t sequence = task / ranges;
    const int64_t token = offsets[sequence];
    if (token == offsets[sequence + 1]) return;
    const int64_t position = call.in.positions.as<int32_t>()[token];
    const Range seen = visible_keys({position, position + 1}, call.in.window);
    const Range part = share(seen.size(), ranges, task % ranges);
    attend_range(call, token, call.block_table.as<int32_t>(sequence), {seen.first + part.first, seen.first + part.end},
                 workers.buffers<Buffers>(thread, call.in), partials.sums.row_range(task * heads, heads),
                 partials.softmax + task * heads);
  });
  team.for_each_row(sequences * heads, ranges * call.in.head_dim, [&](int64_t index) {
    const int64_t sequence = index / heads;
    const int64_t head = index % heads;
    if (offsets[sequence] == offsets[sequence + 1]) return;
    merge_ranges(partials, sequence * ranges * heads + head, heads, ranges,
                 Heads(call.in).of(call.out, head).row_range(offsets[sequence], 1));
  });
}

}  // namespace ferrule::cpu
#endif
