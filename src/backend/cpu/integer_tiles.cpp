#include "backend/cpu/integer_products.h"
#include "backend/cpu/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/integer_tiles.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/integers-inl.h"

// Lanes run along the outputs, so a run's sums need no shuffling, and share its scale of a. A word is four bytes
// along the depth. A strip of a has its rows interleaved piece by piece, and a panel of b its rows word by word, so a
// tile reads each in one stream over the whole depth.
HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// A tile's integer and float sums should both stay in registers.
constexpr int kStripRows = kHas32Registers ? 6 : 4;
constexpr int kPanelVectors = 2;
constexpr int64_t kPanelCols = kPanelVectors * kLanes;

// The bytes from one piece of a strip to its next, and from one word of a panel to its next.
constexpr int64_t kPieceStep = kStripRows * kPieceBytes;
constexpr int64_t kWordStep = kPanelVectors * kVectorBytes;

constexpr int kPieceWords = kPieceBytes / 4;
constexpr int kRunWords = kRunCols / 4;

// `rows` start at a strip. A strip's part of `groups` has its scales, and then its sums.
void round_strips(const Tensor& a, Range rows, const WeightFormat& format, const Tensor& values, const Tensor& groups) {
  for (int64_t first = rows.first; first < rows.end; first += kStripRows) {
    for (int64_t row = 0; row < kStripRows; ++row) {
      round_row(a, std::min(first + row, a.rows - 1), format,
                {.pieces = values.address(first) + row * kPieceBytes,
                 .piece_step = kPieceStep,
                 .even_pieces = format.bits == 4 ? 1 : 0,
                 .scales = groups.as<float>(first) + row,
                 .sums = groups.as<float>(first) + a.cols / kRunCols * kStripRows + row,
                 .float_step = kStripRows});
    }
  }
}

// One vector's worth of b's rows, from `first` on. Rows past b's end repeat its last.
template <Codes kCodes>
HWY_NOINLINE void pack_factors(const Tensor codes, int64_t first, uint8_t* target) {
  using Math = Arithmetic<kCodes>;
  for (int64_t offset = 0; offset < codes.cols; offset += kVectorBytes) {
    Square square;
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kLanes; ++i) {
      const std::byte* row = codes.data + std::min(first + i, codes.rows - 1) * codes.stride;
      square[i] = hn::BitCast(kFloats, load_codes(row + offset, codes.cols - offset));
    }
    transpose(square);
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kLanes; ++i) {
      if (offset + i / kPieceWords * kPieceBytes >= codes.cols) break;
      HWY_UNROLL(2)
      for (int plane = 0; plane < Math::kPlanes; ++plane) {
        const int64_t word = (i / kPieceWords * Math::kPlanes + plane) * kPieceWords + i % kPieceWords;
        hn::Store(Math::factors(hn::BitCast(kBytes, square[i]), plane), kBytes, target + word * kWordStep);
      }
    }
    target += kLanes * Math::kPlanes * kWordStep;
  }
}

// Each group of a panel has its columns' scales, and then their biases.
template <Codes kCodes>
HWY_NOINLINE void pack_groups(const WeightMatrix& b, int64_t first, float* target) {
  const GroupValues scales(b.scales, b.format.mode);
  const GroupValues biases(b.biases, b.format.mode);
  for (int64_t group = 0; group < b.scales.cols; group += kLanes) {
    Square squares[2];
    for (int64_t i = 0; i < kLanes; ++i) {
      const auto of_row = Arithmetic<kCodes>::groups(scales, biases, std::min(first + i, b.rows() - 1), group);
      squares[0][i] = of_row.scales;
      squares[1][i] = of_row.biases;
    }
    for (int64_t half = 0; half < (Arithmetic<kCodes>::kHasBiases ? 2 : 1); ++half) {
      transpose(squares[half]);
      for (int64_t i = 0; i < std::min(kLanes, b.scales.cols - group); ++i) {
        hn::Store(squares[half][i], kFloats, target + (2 * (group + i) + half) * kPanelCols);
      }
    }
  }
}

struct Tile {
  const std::byte* values;
  const float* a_scales;
  const float* a_sums;
  const uint8_t* factors;
  const float* b_groups;
  int64_t groups;
  int64_t group_runs;
  float* sums;
};

template <class Vector, int kRows>
using Registers = Vector[kRows][kPanelVectors];

template <int kRows, class Work>
HWY_INLINE void for_each_register(const Work& work) {
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(2)
    for (int i = 0; i < kPanelVectors; ++i) work(row, i);
  }
}

// Where products are added by an instruction of their own, compilers reorder an unrolled loop until it spills.
constexpr int kUnrolledWords = kSumsPairs ? 1 : kRunWords;

// The dot products of kWords words.
template <Codes kCodes, int kRows, int kWords>
HWY_INLINE void dot_words(const std::byte* values, const uint8_t* factors, Registers<Ints, kRows>& dots) {
  for_each_register<kRows>([&](int row, int i) HWY_ATTR { dots[row][i] = hn::Zero(kInts); });
  HWY_UNROLL(kUnrolledWords)
  for (size_t word = 0; word < kWords; ++word) {
    const std::byte* fours = values + word / kPieceWords * kPieceStep + word % kPieceWords * 4;
    Bytes columns[kPanelVectors];
    HWY_UNROLL(2)
    for (int i = 0; i < kPanelVectors; ++i)
      columns[i] = hn::Load(kBytes, factors + word * kWordStep + i * kVectorBytes);
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      int32_t four = 0;
      std::memcpy(&four, fours + row * kPieceBytes, sizeof(four));
      const Bytes a = hn::BitCast(kBytes, splat_int(four));
      HWY_UNROLL(2)
      for (int i = 0; i < kPanelVectors; ++i) {
        dots[row][i] = Arithmetic<kCodes>::add_products(columns[i], a, dots[row][i]);
      }
    }
  }
  for_each_register<kRows>([&](int row, int i) HWY_ATTR { dots[row][i] = Arithmetic<kCodes>::widened(dots[row][i]); });
}

template <Codes kCodes, int kRows>
HWY_INLINE void dot_run(const std::byte* values, const uint8_t* factors, Registers<Ints, kRows>& dots) {
  if constexpr (Arithmetic<kCodes>::kNarrow && Arithmetic<kCodes>::kNarrowSums < kRunWords) {
    Registers<Ints, kRows> first;
    dot_words<kCodes, kRows, kPieceWords>(values, factors, first);
    dot_words<kCodes, kRows, kPieceWords>(values + kPieceStep, factors + kPieceWords * kWordStep, dots);
    for_each_register<kRows>([&](int row, int i) HWY_ATTR { dots[row][i] = hn::Add(first[row][i], dots[row][i]); });
  } else {
    dot_words<kCodes, kRows, kRunWords>(values, factors, dots);
  }
}

template <Codes kCodes, int kRows>
HWY_NOINLINE void multiply_tile(Tile tile, Lookahead& ahead) {
  using Math = Arithmetic<kCodes>;
  Registers<Floats, kRows> sums;
  for_each_register<kRows>([&](int row, int i) HWY_ATTR { sums[row][i] = zeros(); });
  for (int64_t group = 0; group < tile.groups; ++group) {
    ahead.fetch();
    int64_t runs = tile.group_runs;
    do {
      Registers<Ints, kRows> dots;
      dot_run<kCodes, kRows>(tile.values, tile.factors, dots);
      for_each_register<kRows>([&](int row, int i) HWY_ATTR {
        Floats dot = hn::ConvertTo(kFloats, dots[row][i]);
        if constexpr (Math::kHasExcess) dot = hn::Sub(dot, splat(tile.a_sums[row]));  // its groups are single runs
        sums[row][i] = hn::MulAdd(hn::Mul(dot, splat(tile.a_scales[row])),
                                  hn::Load(kFloats, tile.b_groups + i * kLanes), sums[row][i]);
      });
      tile.values += 2 * kPieceStep;
      tile.factors += kRunWords * kWordStep;
      tile.a_scales += kStripRows;
    } while (--runs != 0);
    if constexpr (Math::kHasBiases) {
      for_each_register<kRows>([&](int row, int i) HWY_ATTR {
        sums[row][i] = hn::MulAdd(hn::Load(kFloats, tile.b_groups + kPanelCols + i * kLanes), splat(tile.a_sums[row]),
                                  sums[row][i]);
      });
    }
    tile.a_sums += kStripRows;
    tile.b_groups += 2 * kPanelCols;
  }
  for_each_register<kRows>(
      [&](int row, int i) HWY_ATTR { hn::Store(sums[row][i], kFloats, tile.sums + row * kPanelCols + i * kLanes); });
}

// `call` is one task's block, and `values` and `groups` are its rows of a.
template <Codes kCodes>
void multiply_panels(const kernel::Matmul& call, const Tensor& values, const Tensor& groups, uint8_t* factors,
                     float* b_groups) {
  const WeightMatrix& b = call.quantized_b;
  const auto panel_at = [&](int64_t col) { return b.row_range(col, std::min(kPanelCols, b.rows() - col)); };
  HWY_ALIGN std::array<float, kStripRows * kPanelCols> sums{};
  const Tensor sums_view = {reinterpret_cast<std::byte*>(sums.data()), DType::F32, kStripRows, kPanelCols, kPanelCols};
  for (int64_t col = 0; col < b.rows(); col += kPanelCols) {
    for (int64_t i = 0; i < kPanelVectors; ++i) {
      pack_factors<kCodes>(b.codes, col + i * kLanes, factors + i * kVectorBytes);
      pack_groups<kCodes>(b, col + i * kLanes, b_groups + i * kLanes);
    }
    const int64_t width = panel_at(col).rows();
    const WeightMatrix next = panel_at(col + width);
    Lookahead ahead;
    for (const Tensor& plane : {next.scales, next.biases, next.codes}) ahead.add(plane.reshaped(1, plane.count()));
    ahead.spread_over(ceil_div<int64_t>(call.c.rows, kStripRows) * b.scales.cols);
    const Finish how = {call.alpha, call.accumulate, call.bias ? call.bias.col_range(col, width) : Tensor()};
    for (int64_t row = 0; row < call.c.rows; row += kStripRows) {
      const Tensor c = call.c.row_range(row, std::min<int64_t>(kStripRows, call.c.rows - row)).col_range(col, width);
      for (int64_t i = 0; i < c.rows; ++i) prefetch(c.address(i));
      const auto multiply = c.rows <= 2   ? multiply_tile<kCodes, 2>
                            : c.rows <= 4 ? multiply_tile<kCodes, 4>
                                          : multiply_tile<kCodes, kStripRows>;
      multiply({values.address(row), groups.as<float>(row), groups.as<float>(row) + b.cols / kRunCols * kStripRows,
                factors, b_groups, b.scales.cols, b.format.group / kRunCols, sums.data()},
               ahead);
      finish(sums_view, c, how);
    }
  }
}

void multiply_block(const kernel::Matmul& call, const Tensor& values, const Tensor& groups, uint8_t* factors,
                    float* b_groups) {
  const WeightFormat& format = call.quantized_b.format;
  if (!format.has_biases()) return multiply_panels<Codes::E2m1>(call, values, groups, factors, b_groups);
  if (format.bits == 4) return multiply_panels<Codes::Affine4>(call, values, groups, factors, b_groups);
  multiply_panels<Codes::Affine8>(call, values, groups, factors, b_groups);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(round_strips);
HWY_EXPORT(multiply_block);

// Multiples of every instruction set's strip and panel.
constexpr int64_t kRowStep = 12;
constexpr int64_t kColStep = 2 * kVectorStep;

// Every panel reads all of its block's rows of a, so they should stay in some cache.
constexpr int64_t kBlockRows = 528;

struct Strips {
  Strips(Carver& carver, const kernel::Matmul& call)
      : values(carver.take(DType::U8, round_up(call.a.rows, kRowStep), call.a.cols)),
        groups(carver.take(DType::F32, values.rows, call.a.cols / kRunCols + call.quantized_b.scales.cols)) {}

  Tensor values;
  Tensor groups;
};

struct Panel {
  Panel(Carver& carver, const kernel::Matmul& call)
      : factors(carver.take<uint8_t>(kColStep * call.a.cols)),
        groups(carver.take<float>(kColStep * 2 * call.quantized_b.scales.cols)) {}

  uint8_t* factors;
  float* groups;
};

}  // namespace

size_t integer_tiles_scratch_bytes(const kernel::Matmul& call, int threads) {
  return bytes_of<Strips>(call) + threads * bytes_of<Panel>(call);
}

void multiply_integer_tiles(const kernel::Matmul& call, const Team& team) {
  const auto a = team.buffers<Strips>(0, call);
  team.for_each_row(a.values.rows / kRowStep, kRowStep * call.a.cols, [&](int64_t step) {
    const Range rows = {step * kRowStep, std::min(call.a.rows, (step + 1) * kRowStep)};
    HWY_DYNAMIC_DISPATCH(round_strips)(call.a, rows, call.quantized_b.format, a.values, a.groups);
  });

  // A task's first panel comes unannounced, so tasks are long; but there are enough to even out a slow thread.
  constexpr int64_t kTaskProducts = int64_t{1} << 25;
  const int64_t rounds = std::clamp<int64_t>(call.c.count() * call.a.cols / kTaskProducts / team.threads, 1, 16);
  const int64_t tasks = rounds * team.threads;
  const int64_t across = std::min(tasks, ceil_div(call.c.cols, kColStep));
  const int64_t down =
      std::max(ceil_div(call.c.rows, kBlockRows), std::min(team.threads / across, a.values.rows / kRowStep));
  const Team workers = team.after(bytes_of<Strips>(call));
  workers.for_each(down * across, [&](int64_t task, int thread) {
    const Range rows = share(call.c.rows, down, task / across, kRowStep);
    const Range cols = share(call.c.cols, across, task % across, kColStep);
    kernel::Matmul block = call;
    block.quantized_b = call.quantized_b.row_range(cols.first, cols.size());
    block.c = call.c.row_range(rows.first, rows.size()).col_range(cols.first, cols.size());
    if (call.bias) block.bias = call.bias.col_range(cols.first, cols.size());
    const auto panel = workers.buffers<Panel>(thread, call);
    HWY_DYNAMIC_DISPATCH(multiply_block)
    (block, a.values.row_range(rows.first, rows.size()), a.groups.row_range(rows.first, rows.size()), panel.factors,
     panel.groups);
  });
}

}  // namespace ferrule::cpu
#endif
