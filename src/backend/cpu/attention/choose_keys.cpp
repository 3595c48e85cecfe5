#include <array>
#include <numeric>
#include <span>

#include "backend/cpu/attention/key_rows.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/matmul/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/attention/choose_keys.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// Writes whole vectors of ranks: numbers that are ordered as the scores are.
void rank_keys(const Tensor products, const float* weights, uint32_t* ranks) {
  const hn::RebindToUnsigned<FloatTag> words;
  const hn::RebindToSigned<FloatTag> integers;
  for (int64_t col = 0; col < products.cols; col += kLanes) {
    Floats score = zeros();
    for (int64_t head = 0; head < products.rows; ++head) {
      const Floats product = hn::Load(kFloats, products.as<float>() + head * products.stride + col);
      score = hn::MulAdd(hn::ZeroIfNegative(product), splat(weights[head]), score);
    }
    const auto negative = hn::BitCast(words, hn::BroadcastSignBit(hn::BitCast(integers, score)));
    hn::Store(hn::Xor(hn::BitCast(words, score), hn::Or(negative, hn::Set(words, 1U << 31))), words, ranks + col);
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(rank_keys);

constexpr int64_t kBlockKeys = kernel::kCacheBlockTokens;
// A task's tokens share the packing of its keys.
constexpr int64_t kTaskTokens = 16;
constexpr int64_t kTaskKeys = 8 * kBlockKeys;
constexpr int64_t kChunkRanks = int64_t{4} << 20;

struct Chunk {
  Chunk(Carver& carver, const kernel::ChooseKeys& call) {
    const int64_t cols = padded(call.keys.max_context);
    const int64_t room = std::min(call.q.rows * cols, std::max(kChunkRanks, cols));
    ranks = {reinterpret_cast<std::byte*>(carver.take<uint32_t>(room)), DType::U32, room / cols, cols, cols};
  }

  Tensor ranks;
};

struct Buffers {
  Buffers(Carver& carver, const kernel::ChooseKeys& call)
      : keys(carver.take<float>(kBlockKeys * call.keys.rows.cols)),
        queries(carver.take<float>(call.weights.cols * padded(call.keys.rows.cols))),
        products(carver.take(DType::F32, call.weights.cols, kBlockKeys)) {}

  float* keys;
  float* queries;
  Tensor products;
};

// Scores the block of keys from `first` on, for the tokens that must choose. Each has a row of `ranks`.
void score_block(const kernel::ChooseKeys& call, Range tokens, int64_t first, const Tensor& ranks,
                 const Buffers& buffers) {
  const int64_t size = call.keys.rows.cols;
  const bool pairs = multiplies_pairs(call.q.dtype);
  Range packed = {0, 0};
  Panels panels = {buffers.keys, 0, words_in(size, pairs), pairs};
  // A sequence's later tokens see all that its earlier ones do.
  for (int64_t token = tokens.end - 1; token >= tokens.first; --token) {
    const TokenKeys keys(call.keys, token);
    if (keys.size() <= std::max(first, call.chosen.cols)) continue;
    const Range rows = {keys.row(first), keys.row(first) + std::min(kBlockKeys, keys.size() - first)};
    if (rows.first != packed.first || rows.end > packed.end) {
      packed = rows;
      panels.cols = rows.size();
      pack_transposed(call.keys.rows.row_range(rows.first, rows.size()), panels);
    }
    const Tensor products = buffers.products.col_range(0, rows.size());
    multiply(lines_of(heads_of(call.q, token, size), pairs, buffers.queries), panels, panels.words, products, false);
    HWY_DYNAMIC_DISPATCH(rank_keys)
    (products, call.weights.as<float>(token), ranks.as<uint32_t>(token - tokens.first) + first);
  }
}

// Finds the lowest rank that is chosen a byte at a time, from the top, and then takes all above it and its first ties.
void choose_best(std::span<const uint32_t> ranks, std::span<int32_t> chosen) {
  uint32_t lowest = 0;
  auto ties = std::ssize(chosen);
  for (int shift = 24; shift >= 0; shift -= 8) {
    std::array<int64_t, 256> counts{};
    for (const uint32_t rank : ranks) {
      if (const uint32_t digit = (rank ^ lowest) >> shift; digit < counts.size()) ++counts[digit];
    }
    uint32_t digit = counts.size() - 1;
    for (; counts[digit] < ties; --digit) ties -= counts[digit];
    lowest |= digit << shift;
  }
  auto next = chosen.begin();
  for (int32_t position = 0; next != chosen.end(); ++position) {
    if (ranks[position] > lowest || (ranks[position] == lowest && ties-- > 0)) *next++ = position;
  }
}

}  // namespace

size_t scratch_bytes(const kernel::ChooseKeys& call, int threads) {
  return bytes_of<Chunk>(call) + threads * bytes_of<Buffers>(call);
}

void run(const kernel::ChooseKeys& call, const Team& team) {
  const Tensor ranks = team.buffers<Chunk>(0, call).ranks;
  const Team workers = team.after(bytes_of<Chunk>(call));
  const auto* positions = call.keys.positions.as<int32_t>();
  for (int64_t done = 0; done < call.q.rows; done += ranks.rows) {
    const int64_t count = std::min(ranks.rows, call.q.rows - done);
    const int64_t context = *std::max_element(positions + done, positions + done + count) + int64_t{1};
    const int64_t spans = ceil_div(context, kTaskKeys);
    workers.for_each(ceil_div(count, kTaskTokens) * spans, [&](int64_t task, int thread) {
      const int64_t first = task / spans * kTaskTokens;
      const Range tokens = {done + first, done + std::min(count, first + kTaskTokens)};
      for (int64_t key = 0; key < kTaskKeys; key += kBlockKeys) {
        score_block(call, tokens, task % spans * kTaskKeys + key, ranks.row_range(first, tokens.size()),
                    workers.buffers<Buffers>(thread, call));
      }
    });
    team.for_each_row(count, std::max(context, call.chosen.cols), [&](int64_t row) {
      const std::span chosen(call.chosen.as<int32_t>(done + row), call.chosen.cols);
      const int64_t seen = positions[done + row] + int64_t{1};
      if (seen > call.chosen.cols) return choose_best({ranks.as<uint32_t>(row), static_cast<size_t>(seen)}, chosen);
      std::iota(chosen.begin(), chosen.begin() + seen, 0);
      std::ranges::fill(chosen.subspan(seen), -1);
    });
  }
}

}  // namespace ferrule::cpu
#endif
