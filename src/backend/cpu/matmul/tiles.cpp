#include "backend/cpu/matmul/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/matmul/tiles.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/matmul/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPanelVectors = kHas32Registers ? 4 : 2;
constexpr int64_t kPanelCols = kPanelVectors * kLanes;
static_assert(kPanelStep % kPanelCols == 0 && kVectorStep % kLanes == 0);

bool has_pairs() { return kHasPairs; }

// The panel that starts at a column. The last may be narrower.
struct Panel {
  HWY_INLINE Panel(const Panels& panels, int64_t col)
      : width(std::min(kPanelCols, round_up(panels.cols - col, kLanes))),
        data(panels.data + col * panels.words + panels.first_word * width) {}

  int64_t width;
  float* data;
};

// The words from `word` on of one row, and zeros past its end.
HWY_INLINE Floats load_along(const Tensor& source, int64_t row, int64_t word, bool pairs) {
  if (!pairs) return Row(source, row).load(word);
  const std::byte* first = source.address(row) + word * 4;
  const int64_t bytes = source.cols * 2 - word * 4;
  return HWY_LIKELY(bytes >= kLanes * 4) ? load_vector(first, DType::F32) : load_part(first, DType::F32, bytes);
}

// One word of each column.
class Across {
 public:
  HWY_INLINE Across(const Tensor& source, int64_t word, bool pairs)
      : source_(source), row_(pairs ? 2 * word : word), pairs_(kHasPairs && pairs) {}

  // Whole vectors, from column `col` until `end`.
  HWY_INLINE void store(int64_t col, int64_t end, float* target) const {
    const bool has_odd = pairs_ && row_ + 1 < source_.rows;
    for (; has_odd && col + 2 * kLanes <= end; col += 2 * kLanes, target += 2 * kLanes) {
      const hn::Repartition<uint16_t, FloatTag> halves;
      const uint16_t* first = reinterpret_cast<const uint16_t*>(source_.data) + row_ * source_.stride + col;
      const auto even = hn::LoadU(halves, first);
      const auto odd = hn::LoadU(halves, first + source_.stride);
      hn::Store(hn::BitCast(kFloats, hn::InterleaveWholeLower(halves, even, odd)), kFloats, target);
      hn::Store(hn::BitCast(kFloats, hn::InterleaveWholeUpper(halves, even, odd)), kFloats, target + kLanes);
    }
    for (; col < end; col += kLanes, target += kLanes) {
      Floats words = Row(source_, row_).load(col);
      // A widened bfloat16 is its bits in the upper half.
      if (pairs_)
        words = hn::BitCast(kFloats, hn::ShiftRight<16>(hn::BitCast(hn::RebindToUnsigned<FloatTag>(), words)));
      if (has_odd) words = hn::Or(words, Row(source_, row_ + 1).load(col));
      hn::Store(words, kFloats, target);
    }
  }

 private:
  Tensor source_;
  int64_t row_;
  bool pairs_;
};

void copy_along(const Tensor source, bool pairs, float* target, int64_t step) {
  const int64_t words = words_in(source.cols, pairs);
  for (int64_t row = 0; row < source.rows; ++row) {
    int64_t word = 0;
    // Without pairs, all of a passes through here for each block of columns.
    for (; !pairs && source.dtype == DType::BF16 && word + kLanes <= words; word += kLanes) {
      hn::Store(load_vector(source.address(row, word), DType::BF16), kFloats, target + row * step + word);
    }
    for (; word < words; word += kLanes) {
      hn::Store(load_along(source, row, word, pairs), kFloats, target + row * step + word);
    }
  }
}

void copy_across(const Tensor source, bool pairs, float* target, int64_t step) {
  for (int64_t word = 0; word < words_in(source.rows, pairs); ++word) {
    Across(source, word, pairs).store(0, source.cols, target + word * step);
  }
}

void pack_across(const Tensor source, const Panels panels) {
  for (int64_t word = 0; word < words_in(source.rows, panels.pairs); ++word) {
    const Across across(source, word, panels.pairs);
    for (int64_t first = 0; first < source.cols; first += kPanelCols) {
      const Panel panel(panels, first);
      across.store(first, std::min(source.cols, first + kPanelCols), panel.data + word * panel.width);
    }
  }
}

void pack_along(const Tensor source, const Panels panels) {
  const int64_t words = words_in(source.cols, panels.pairs);
  for (int64_t col = 0; col < source.rows; col += kLanes) {
    const Panel panel(panels, col - col % kPanelCols);
    for (int64_t word = 0; word < words; word += kLanes) {
      Square square;
      for (int64_t i = 0; i < kLanes; ++i) {
        square[i] = col + i < source.rows ? load_along(source, col + i, word, panels.pairs) : zeros();
      }
      transpose(square);
      float* target = panel.data + word * panel.width + col % kPanelCols;
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kLanes; ++i) {
        if (word + i < words) hn::Store(square[i], kFloats, target + i * panel.width);
      }
    }
  }
}

struct Tile {
  Lines left;
  int64_t rows;
  const float* right;
  int64_t right_step;
  int64_t words;
  float* sums;
  int64_t sums_step;
  bool accumulate;
};

constexpr int64_t kWordsPerFetch = 16;

// The sums stay in registers over the whole depth. Rows past tile.rows repeat the last one, and are dropped.
template <bool kPairs, int kRows, int kVectors>
HWY_NOINLINE void multiply_tile(const Tile& tile, Lookahead& ahead) {
  std::array<const std::byte*, kRows> lines{};
  Floats sums[kRows][kVectors];
  HWY_UNROLL(8)
  for (int row = 0; row < kRows; ++row) {
    lines[row] = tile.left.data + std::min<int64_t>(row, tile.rows - 1) * tile.left.row_step;
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) sums[row][i] = zeros();
  }
  const float* right = tile.right;
  const int64_t right_step = tile.right_step;
  const int64_t word_step = tile.left.word_step;
  const int64_t end = tile.words * word_step;
  int64_t offset = 0;
  do {
    ahead.fetch();
    const int64_t pause = std::min(end, offset + kWordsPerFetch * word_step);
    do {
      Floats columns[kVectors];
      HWY_UNROLL(4)
      for (int i = 0; i < kVectors; ++i) columns[i] = hn::Load(kFloats, right + i * kLanes);
      HWY_UNROLL(8)
      for (int row = 0; row < kRows; ++row) {
        float word = 0;
        std::memcpy(&word, lines[row] + offset, sizeof(word));
        const Floats factor = splat(word);
        HWY_UNROLL(4)
        for (int i = 0; i < kVectors; ++i) sums[row][i] = multiply_add<kPairs>(factor, columns[i], sums[row][i]);
      }
      right += right_step;
      offset += word_step;
    } while (offset != pause);
  } while (offset != end);
  const Tile out = tile;
  HWY_UNROLL(8)
  for (int row = 0; row < kRows; ++row) {
    if (row >= out.rows) break;
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) {
      float* target = out.sums + row * out.sums_step + i * kLanes;
      hn::Store(out.accumulate ? hn::Add(sums[row][i], hn::Load(kFloats, target)) : sums[row][i], kFloats, target);
    }
  }
}

// Whole panels leave registers for six rows, and narrower ones for eight.
constexpr int tallest_tile(int64_t vectors) { return vectors >= kPanelVectors ? 6 : 8; }

template <bool kPairs, int kVectors = kPanelVectors>
HWY_INLINE void multiply_any_tile(const Tile& tile, int64_t vectors, Lookahead& ahead) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_any_tile<kPairs, kVectors - 1>(tile, vectors, ahead);
  }
  if (tile.rows <= 2) return multiply_tile<kPairs, 2, kVectors>(tile, ahead);
  if (tile.rows <= 4) return multiply_tile<kPairs, 4, kVectors>(tile, ahead);
  if (tile.rows <= 6) return multiply_tile<kPairs, 6, kVectors>(tile, ahead);
  multiply_tile<kPairs, tallest_tile(kVectors), kVectors>(tile, ahead);
}

void multiply_tiles(const Lines& left, const Panels& right, int64_t words, const Tensor& sums, bool accumulate,
                    Lookahead& ahead) {
  const int64_t height = tallest_tile(ceil_div(sums.cols, kLanes));
  ahead.spread_over(ceil_div(sums.rows, height) * ceil_div(sums.cols, kPanelCols) * ceil_div(words, kWordsPerFetch));
  for (int64_t row = 0; row < sums.rows; row += height) {
    for (int64_t col = 0; col < sums.cols; col += kPanelCols) {
      const Panel panel(right, col);
      const Tile tile = {left.from(row, 0),
                         std::min(height, sums.rows - row),
                         panel.data,
                         panel.width,
                         words,
                         sums.as<float>(row) + col,
                         sums.stride,
                         accumulate};
      const int64_t vectors = ceil_div(sums.cols - col, kLanes);
      if (right.pairs) {
        multiply_any_tile<kHasPairs>(tile, vectors, ahead);
      } else {
        multiply_any_tile<false>(tile, vectors, ahead);
      }
    }
  }
}

template <DType kType>
HWY_INLINE void finish_typed(const Tensor sums, Tensor c, const Finish how) {
  c.dtype = kType;
  const Row bias(how.bias, 0);
  const Floats alpha = splat(how.alpha);
  // Whole vectors without a bias are the rule, and get loops with no tests in them.
  const int64_t plain = bias ? 0 : c.cols - c.cols % kLanes;
  for (int64_t row = 0; row < c.rows; ++row) {
    const float* source = sums.as<float>(row);
    std::byte* first = c.address(row);
    int64_t col = 0;
    for (; how.accumulate && col < plain; col += kLanes) {
      std::byte* target = first + col * size_of(kType);
      store_vector(hn::MulAdd(hn::Load(kFloats, source + col), alpha, load_vector(target, kType)), target, kType);
    }
    for (; col < plain; col += kLanes) {
      store_vector(hn::Mul(hn::Load(kFloats, source + col), alpha), first + col * size_of(kType), kType);
    }
    for (const Row target(c, row); col < c.cols; col += kLanes) {
      const Floats values =
          hn::MulAdd(hn::Load(kFloats, source + col), alpha, how.accumulate ? target.load(col) : zeros());
      target.store(col, bias ? hn::Add(values, bias.load(col)) : values);
    }
  }
}

void finish_rows(const Tensor& sums, const Tensor& c, const Finish& how) {
  if (c.dtype == DType::BF16) return finish_typed<DType::BF16>(sums, c, how);
  if (c.dtype == DType::F16) return finish_typed<DType::F16>(sums, c, how);
  finish_typed<DType::F32>(sums, c, how);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(has_pairs);
HWY_EXPORT(copy_along);
HWY_EXPORT(copy_across);
HWY_EXPORT(pack_across);
HWY_EXPORT(pack_along);
HWY_EXPORT(multiply_tiles);
HWY_EXPORT(finish_rows);

constexpr int64_t kWordBytes = 4;

}  // namespace

bool multiplies_pairs(DType dtype) { return dtype == DType::BF16 && HWY_DYNAMIC_DISPATCH(has_pairs)(); }

void copy_words(const Tensor& source, bool pairs, const Tensor& words) {
  HWY_DYNAMIC_DISPATCH(copy_along)(source, pairs, words.as<float>(), words.stride);
}

Lines lines_of(const Tensor& source, bool pairs, float* room) {
  if (pairs ? source.cols % 2 == 0 : source.dtype == DType::F32) {
    return {source.data, source.address(1) - source.data, kWordBytes};
  }
  const int64_t step = padded(words_in(source.cols, pairs));
  HWY_DYNAMIC_DISPATCH(copy_along)(source, pairs, room, step);
  return {reinterpret_cast<std::byte*>(room), step * kWordBytes, kWordBytes};
}

Lines lines_of_transposed(const Tensor& source, bool pairs, float* room) {
  const int64_t step = padded(source.cols);
  HWY_DYNAMIC_DISPATCH(copy_across)(source, pairs, room, step);
  return {reinterpret_cast<std::byte*>(room), kWordBytes, step * kWordBytes};
}

void pack(const Tensor& source, const Panels& panels) { HWY_DYNAMIC_DISPATCH(pack_across)(source, panels); }

void pack_transposed(const Tensor& source, const Panels& panels) { HWY_DYNAMIC_DISPATCH(pack_along)(source, panels); }

void multiply(const Lines& left, const Panels& right, int64_t words, const Tensor& sums, bool accumulate,
              Lookahead ahead) {
  HWY_DYNAMIC_DISPATCH(multiply_tiles)(left, right, words, sums, accumulate, ahead);
}

void finish(const Tensor& sums, const Tensor& c, const Finish& how) { HWY_DYNAMIC_DISPATCH(finish_rows)(sums, c, how); }

}  // namespace ferrule::cpu
#endif
