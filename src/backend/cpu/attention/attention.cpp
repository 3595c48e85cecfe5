#include <cmath>
#include <cstring>
#include <memory>

#include "backend/cpu/attention/cache_rows.h"
#include "backend/cpu/attention/decode_attention.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/matmul/tiles.h"
#include "backend/cpu/sequences.h"
#include "backend/cpu/softmax.h"

// A task takes a run of one sequence's queries, in all the heads that share a key head. It packs a block of keys and
// values, passes its queries over them strip by strip with a running softmax, and goes on to the next block.
namespace ferrule::cpu {
namespace {

using kernel::kCacheBlockTokens;

constexpr int64_t kBlockKeys = 256;
static_assert(kBlockKeys % kCacheBlockTokens == 0 && kCacheBlockTokens % kPanelStep == 0);
// Short strips waste little above the causal diagonal.
constexpr int64_t kStripQueries = 12;

// Enough rows to pay for the packing, and few enough that their sums stay cached.
int64_t longest_run(const Heads& heads) { return round_up(ceil_div<int64_t>(576, heads.group), kStripQueries); }

struct Run {
  int64_t first_row;
  Range positions;
  const int32_t* blocks;  // of the cache; null where keys lie in the queries' own rows
};

class Runs {
 public:
  Runs(Carver& carver, const kernel::AttentionInputs& in) : runs_(carver.take<Run>(in.q.rows)) {}

  // Adds a sequence's queries, the last and most costly first.
  void add(const Run& all, const kernel::AttentionInputs& in, int threads) {
    const Heads heads(in);
    const int64_t fair_share = round_up(ceil_div<int64_t>(in.q.rows * heads.keys, threads), kStripQueries);
    const int64_t parts = ceil_div(all.positions.size(), std::min(fair_share, longest_run(heads)));
    for (int64_t part = parts - 1; part >= 0; --part) {
      const Range rows = share(all.positions.size(), parts, part, kStripQueries);
      runs_[size_++] = {
          all.first_row + rows.first, {all.positions.first + rows.first, all.positions.first + rows.end}, all.blocks};
    }
  }

  int64_t size() const { return size_; }
  const Run& operator[](int64_t index) const { return runs_[index]; }

 private:
  Run* runs_;
  int64_t size_ = 0;
};

struct Buffers {
  Buffers(Carver& carver, const kernel::AttentionInputs& in) {
    const Heads heads(in);
    const int64_t rows = std::min(in.q.rows, longest_run(heads)) * heads.group;
    keys = carver.take<float>(kBlockKeys * heads.size);
    values = carver.take<float>(kBlockKeys * padded(heads.size));
    decoded = carver.take(DType::F32, kCacheBlockTokens, heads.size);
    queries = carver.take<float>(kStripQueries * padded(heads.size));
    scores = carver.take(DType::F32, kStripQueries, kBlockKeys);
    weights = carver.take(DType::F32, kStripQueries, kBlockKeys);
    sums = carver.take(DType::F32, rows, padded(heads.size));
    softmax = carver.take<RunningSoftmax>(rows);
  }

  float* keys;
  float* values;
  Tensor decoded;
  float* queries;
  Tensor scores;
  Tensor weights;
  Tensor sums;
  RunningSoftmax* softmax;
};

// The cache and log_sum_exp are optional.
struct Forward {
  kernel::AttentionInputs in;
  Tensor cache;
  Tensor out;
  Tensor log_sum_exp;
};

// Some positions, within one block of the cache, of a head of [k | v].
Tensor head_rows(const Forward& call, const Run& run, Range positions, int64_t head, const Tensor& room) {
  const Heads heads(call.in);
  if (call.cache) {
    return cached_head(call.cache.row_range(cache_row(run.blocks, positions.first), positions.size()), heads, head,
                       room);
  }
  return heads.of(head < heads.keys ? call.in.k : call.in.v, head % heads.keys)
      .row_range(run.first_row - run.positions.first + positions.first, positions.size());
}

void attend(const Forward& call, const Run& run, int64_t key_head, const Buffers& buffers) {
  const Heads heads(call.in);
  const int64_t length = run.positions.size();
  const bool pairs = multiplies_pairs(call.in.k.dtype);
  const Panels keys = {buffers.keys, kBlockKeys, words_in(heads.size, pairs), pairs};
  const Panels values = {buffers.values, heads.size, words_in(kBlockKeys, pairs), pairs};
  Tensor weights = buffers.weights;
  Tensor decoded = buffers.decoded;
  if (pairs) weights.dtype = decoded.dtype = DType::BF16;
  const Tensor sums = buffers.sums.col_range(0, heads.size);
  std::memset(sums.data, 0, buffers.sums.row_range(0, length * heads.group).bytes());
  for (int64_t member = 0; member < heads.group; ++member) {
    std::uninitialized_fill_n(buffers.softmax + member * length, length,
                              initial_softmax(call.in.sinks, key_head * heads.group + member));
  }

  const Range seen = visible_keys(run.positions, call.in.window);
  for (int64_t first = seen.first - seen.first % kCacheBlockTokens; first < seen.end; first += kBlockKeys) {
    const int64_t end = std::min(seen.end, first + kBlockKeys);
    for (int64_t position = first; position < end; position += kCacheBlockTokens) {
      const Range block = {position, std::min(position + kCacheBlockTokens, end)};
      pack_transposed(head_rows(call, run, block, key_head, decoded), keys.from_col(position - first));
      pack(head_rows(call, run, block, heads.keys + key_head, decoded),
           values.from_word(words_in(position - first, pairs)));
    }
    for (int64_t done = 0; done < length; done += kStripQueries) {
      const int64_t height = std::min(kStripQueries, length - done);
      const int64_t position = run.positions.first + done;
      const Range wanted = visible_keys({position, position + height}, call.in.window);
      if (wanted.end <= first || wanted.first >= end) continue;
      const Tensor scores = buffers.scores.row_range(0, height).col_range(0, std::min(wanted.end, end) - first);
      for (int64_t member = 0; member < heads.group; ++member) {
        const int64_t head = key_head * heads.group + member;
        const int64_t row = run.first_row + done;
        const Tensor q = heads.of(call.in.q, head);
        const Tensor out = heads.of(call.out, head).row_range(row, height);
        const bool is_last = wanted.end <= end;
        Lookahead ahead;
        ahead.add(q.row_range(row + height, std::min(kStripQueries, length - done - height)));
        if (is_last) ahead.add(out);
        const int64_t slot = member * length + done;
        multiply(lines_of(q.row_range(row, height), pairs, buffers.queries), keys, keys.words, scores, false, ahead);
        advance_softmax({scores, position, first, call.in.window, call.in.scale}, buffers.softmax + slot, weights,
                        sums.row_range(slot, height));
        multiply(lines_of(weights, pairs, nullptr), values, words_in(scores.cols, pairs), sums.row_range(slot, height),
                 true);
        for (int64_t i = 0; is_last && i < height; ++i) {
          const RunningSoftmax& softmax = buffers.softmax[slot + i];
          finish(sums.row_range(slot + i, 1), out.row_range(i, 1), {.alpha = 1 / softmax.divisor});
          if (call.log_sum_exp) call.log_sum_exp.as<float>(head)[row + i] = softmax.largest + std::log(softmax.divisor);
        }
      }
    }
  }
}

size_t forward_scratch_bytes(const kernel::AttentionInputs& in, int threads) {
  return bytes_of<Runs>(in) + threads * bytes_of<Buffers>(in);
}

void attend_all(const Forward& call, const Runs& runs, const Team& team) {
  const Team workers = team.after(bytes_of<Runs>(call.in));
  const int64_t key_heads = Heads(call.in).keys;
  workers.for_each(runs.size() * key_heads, [&](int64_t task, int thread) {
    attend(call, runs[task / key_heads], task % key_heads, workers.buffers<Buffers>(thread, call.in));
  });
}

}  // namespace

size_t scratch_bytes(const kernel::Attention& call, int threads) { return forward_scratch_bytes(call.in, threads); }

void run(const kernel::Attention& call, const Team& team) {
  auto runs = team.buffers<Runs>(0, call.in);
  for_each_sequence(call.in.positions, [&](int64_t first_row, int64_t length) {
    runs.add({first_row, {0, length}, nullptr}, call.in, team.threads);
  });
  attend_all({call.in, {}, call.out, call.log_sum_exp}, runs, team);
}

size_t scratch_bytes(const kernel::PagedAttention& call, int threads) {
  return std::max(forward_scratch_bytes(call.in, threads), decode_attention_scratch_bytes(call, threads));
}

void run(const kernel::PagedAttention& call, const Team& team) {
  store_in_cache(call, team);
  decode_attention(call, team);
  const kernel::AttentionInputs& in = call.in;
  const auto* offsets = call.offsets.as<int32_t>();
  auto runs = team.buffers<Runs>(0, in);
  for (int64_t sequence = 0; sequence < call.block_table.rows; ++sequence) {
    const int64_t length = offsets[sequence + 1] - offsets[sequence];
    if (length <= 1) continue;
    const int64_t position = in.positions.as<int32_t>()[offsets[sequence]];
    runs.add({offsets[sequence], {position, position + length}, call.block_table.as<int32_t>(sequence)}, in,
             team.threads);
  }
  attend_all({in, call.cache, call.out}, runs, team);
}

}  // namespace ferrule::cpu
