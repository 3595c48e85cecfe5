#include <numeric>

#include "backend/cpu/matmul/arm_products.h"
#include "backend/cpu/matmul/integer_tile.h"
#include "backend/cpu/matmul/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/matmul/integer_tiles.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/matmul/integers-inl.h"

// Lanes run along the outputs, so a run's sums need no shuffling, and share its scale of a. A word is four bytes
// along the depth. A strip of a has its rows interleaved piece by piece, and a panel of b its rows word by word, so a
// tile reads each in one stream. A panel is packed a slice of the depth at a time, which stays in the first-level
// cache.
HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// A tile's integer sums of a run and its float sums of a group should both stay in registers.
constexpr int kStripRows = kHas32Registers ? 6 : 4;
constexpr int kPanelVectors = 2;
constexpr int64_t kPanelCols = kPanelVectors * kLanes;
static_assert(!HWY_ARCH_ARM_A64 || (kStripRows == arm::kStripRows && kPanelCols == arm::kPanelCols));

// The bytes from one piece of a strip to its next, and from one word of a panel to its next.
constexpr int64_t kPieceStep = kStripRows * kPieceBytes;
constexpr int64_t kWordStep = kPanelVectors * kVectorBytes;

constexpr int kPieceWords = kPieceBytes / 4;
constexpr int kRunWords = kRunCols / 4;

// `rows` start at a strip. A strip's part of `groups` has its scales, and then its sums.
void round_strips(const Tensor& a, Range rows, const WeightFormat& format, const Tensor& values, const Tensor& groups,
                  IntegerUnit unit) {
  const bool for_amx = unit == IntegerUnit::Amx;
  const int64_t strip = for_amx ? amx::kStripRows : kStripRows;
  for (int64_t first = rows.first; first < rows.end; first += strip) {
    // Other cores read these lines last. Filling them whole takes them over far faster than scattered stores do.
    for (const Tensor& target : {values, groups})
      std::memset(target.address(first), 0, target.row_range(first, strip).bytes());
    for (int64_t row = 0; row < strip; ++row) {
      round_row(a, std::min(first + row, a.rows - 1), format,
                {.pieces = values.address(first) + row * (for_amx ? kRunCols : kPieceBytes),
                 .piece_step = for_amx ? kPieceBytes : kPieceStep,
                 .pair_step = strip * kRunCols,
                 .even_pieces = format.bits == 4 ? 1 : 0,
                 .scales = groups.as<float>(first) + row,
                 .sums = groups.as<float>(first) + a.cols / kRunCols * strip + row,
                 .float_step = strip});
    }
    if constexpr (HWY_ARCH_ARM_A64) {
      if (unit == IntegerUnit::I8mm) arm::pair_rows(values.row_range(first, strip));
    }
  }
}

// One vector's worth of b's rows, from `first` on. Rows past b's end repeat its last.
template <Codes kCodes>
HWY_NOINLINE void pack_factors(const Tensor codes, int64_t first, uint8_t* target, IntegerUnit unit) {
  using Math = Arithmetic<kCodes>;
  for (int64_t offset = 0; offset < codes.cols; offset += kVectorBytes) {
    Square square;
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kLanes; ++i) {
      const std::byte* row = codes.data + std::min(first + i, codes.rows - 1) * codes.stride;
      square[i] = hn::BitCast(kFloats, load_codes(row + offset, codes.cols - offset));
    }
    transpose(square);
    if (HWY_ARCH_ARM_A64 && unit == IntegerUnit::I8mm) {
      // smmla takes two words of two columns in a vector.
      HWY_UNROLL(2)
      for (int64_t i = 0; i < kLanes; i += 2) {
        const Floats even = square[i];
        square[i] = hn::InterleaveWholeLower(kFloats, even, square[i + 1]);
        square[i + 1] = hn::InterleaveWholeUpper(kFloats, even, square[i + 1]);
      }
    }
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
HWY_NOINLINE void multiply_tile(const IntegerTile& whole, Lookahead& ahead) {
  IntegerTile tile = whole;
  using Math = Arithmetic<kCodes>;
  const auto sum_at = [&](int row, int i) { return tile.sums + row * kPanelCols + i * kLanes; };
  if (!tile.resume)
    for_each_register<kRows>([&](int row, int i) HWY_ATTR { hn::Store(zeros(), kFloats, sum_at(row, i)); });
  for (int64_t group = 0; group < tile.groups; ++group) {
    ahead.fetch();
    // b's scale is applied once to the sum of a group's runs, which saves a multiplication for each.
    Registers<Floats, kRows> of_group;
    for_each_register<kRows>([&](int row, int i) HWY_ATTR { of_group[row][i] = zeros(); });
    int64_t runs = tile.group_runs;
    do {
      Registers<Ints, kRows> dots;
      dot_run<kCodes, kRows>(tile.values, tile.factors, dots);
      for_each_register<kRows>([&](int row, int i) HWY_ATTR {
        Floats dot = hn::ConvertTo(kFloats, dots[row][i]);
        if constexpr (Math::kHasExcess) dot = hn::Sub(dot, splat(tile.a_sums[row]));  // its groups are single runs
        of_group[row][i] = hn::MulAdd(dot, splat(tile.a_scales[row]), of_group[row][i]);
      });
      tile.values += 2 * kPieceStep;
      tile.factors += kRunWords * kWordStep;
      tile.a_scales += kStripRows;
    } while (--runs != 0);
    Floats scales[kPanelVectors];
    Floats biases[kPanelVectors];
    HWY_UNROLL(2)
    for (int i = 0; i < kPanelVectors; ++i) {
      scales[i] = hn::Load(kFloats, tile.b_groups + i * kLanes);
      biases[i] = Math::kHasBiases ? hn::Load(kFloats, tile.b_groups + kPanelCols + i * kLanes) : zeros();
    }
    for_each_register<kRows>([&](int row, int i) HWY_ATTR {
      of_group[row][i] = hn::MulAdd(of_group[row][i], scales[i], hn::Load(kFloats, sum_at(row, i)));
      if constexpr (Math::kHasBiases)
        of_group[row][i] = hn::MulAdd(biases[i], splat(tile.a_sums[row]), of_group[row][i]);
    });
    for_each_register<kRows>([&](int row, int i) HWY_ATTR { hn::Store(of_group[row][i], kFloats, sum_at(row, i)); });
    tile.a_sums += kStripRows;
    tile.b_groups += 2 * kPanelCols;
  }
}

template <Codes kCodes>
HWY_INLINE void multiply_strip(const IntegerTile& tile, int64_t rows, IntegerUnit unit, Lookahead& ahead) {
  constexpr bool kHasBiases = Arithmetic<kCodes>::kHasBiases;
  if constexpr (HWY_ARCH_ARM_A64) {
    if (unit == IntegerUnit::I8mm) return arm::multiply_with_smmla(tile, rows, kHasBiases, ahead);
    if (unit == IntegerUnit::DotProd) return arm::multiply_with_sdot(tile, rows, kHasBiases, ahead);
  }
  if (unit == IntegerUnit::Amx) return (kHasBiases ? amx::multiply_affine : amx::multiply_with_excess)(tile, ahead);
  if (rows <= 2) return multiply_tile<kCodes, 2>(tile, ahead);
  if (rows <= 4) return multiply_tile<kCodes, 4>(tile, ahead);
  multiply_tile<kCodes, kStripRows>(tile, ahead);
}

template <Codes kCodes>
void multiply_panels(const IntegerBlock& block) {
  const kernel::Matmul& call = block.call;
  const WeightMatrix& b = call.quantized_b;
  const int64_t strip = block.unit == IntegerUnit::Amx ? amx::kStripRows : kStripRows;
  const Tensor sums = {reinterpret_cast<std::byte*>(block.sums), DType::F32, call.c.rows, kPanelCols, kPanelCols};
  const auto panel_at = [&](int64_t col) { return b.row_range(col, std::min(kPanelCols, b.rows() - col)); };
  for (int64_t col = 0; col < b.rows(); col += kPanelCols) {
    for (int64_t i = 0; i < kPanelCols; i += kLanes) pack_groups<kCodes>(b, col + i, block.b_groups + i);
    const int64_t width = panel_at(col).rows();
    const WeightMatrix next = panel_at(col + width);
    Lookahead ahead;
    for (const Tensor& plane : {next.scales, next.biases, next.codes}) ahead.add(plane.reshaped(1, plane.count()));
    ahead.spread_over(ceil_div(call.c.rows, strip) * b.scales.cols);
    const Finish how = finish_of(call, col, width);
    for (int64_t first = 0; first < b.cols; first += block.slice) {
      const int64_t depth = std::min(block.slice, b.cols - first);
      const Tensor codes = b.codes.col_range(first * b.format.bits / 8, depth * b.format.bits / 8);
      for (int64_t i = 0; i < kPanelCols; i += kLanes)
        pack_factors<kCodes>(codes, col + i, block.factors + 4 * i, block.unit);
      const int64_t group = first / b.format.group;
      const int64_t groups = depth / b.format.group;
      const bool is_last = first + depth == b.cols;
      for (int64_t row = 0; row < call.c.rows; row += strip) {
        const Tensor c = call.c.row_range(row, std::min(strip, call.c.rows - row)).col_range(col, width);
        for (int64_t i = 0; is_last && i < c.rows; ++i) prefetch(c.address(i));
        const float* a_groups = block.groups.as<float>(row);
        multiply_strip<kCodes>({.values = block.values.address(row) + first * strip,
                                .a_scales = a_groups + first / kRunCols * strip,
                                .a_sums = a_groups + (b.cols / kRunCols + group) * strip,
                                .factors = block.factors,
                                .b_groups = block.b_groups + 2 * group * kPanelCols,
                                .groups = groups,
                                .group_runs = b.format.group / kRunCols,
                                .sums = sums.as<float>(row),
                                .resume = first > 0},
                               c.rows, block.unit, ahead);
        if (is_last) finish(sums.row_range(row, c.rows), c, how);
      }
    }
  }
}

void multiply_block(const IntegerBlock& block) {
  const WeightFormat& format = block.call.quantized_b.format;
  if (!format.has_biases()) return multiply_panels<Codes::E2m1>(block);
  if (format.bits == 4) return multiply_panels<Codes::Affine4>(block);
  multiply_panels<Codes::Affine8>(block);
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
constexpr int64_t kVectorRowStep = 12;
constexpr int64_t kRowStep = std::lcm(kVectorRowStep, amx::kStripRows);
constexpr int64_t kColStep = 2 * kVectorStep;

// Every panel reads all of its block's rows of a, so they should stay in some cache.
constexpr int64_t kBlockRows = 528;
static_assert(kBlockRows % kRowStep == 0);

constexpr int64_t kSliceCols = 512;
// With fewer rows AMX gains on one thread, but not when all of a processor's threads run.
constexpr int64_t kLeastAmxRows = 256;

struct Strips {
  Strips(Carver& carver, const kernel::Matmul& call)
      : values(carver.take(DType::U8, round_up(call.a.rows, kRowStep), call.a.cols)),
        groups(carver.take(DType::F32, values.rows, call.a.cols / kRunCols + call.quantized_b.scales.cols)) {}

  Tensor values;
  Tensor groups;
};

struct Panel {
  Panel(Carver& carver, const kernel::Matmul& call)
      : factors(carver.take<uint8_t>(kColStep * std::min(kSliceCols, call.a.cols))),
        groups(carver.take<float>(kColStep * 2 * call.quantized_b.scales.cols)),
        sums(carver.take<float>(kColStep * std::min(kBlockRows, round_up(call.a.rows, kRowStep)))) {}

  uint8_t* factors;
  float* groups;
  float* sums;
};

}  // namespace

size_t integer_tiles_scratch_bytes(const kernel::Matmul& call, int threads) {
  return bytes_of<Strips>(call) + threads * bytes_of<Panel>(call);
}

void multiply_integer_tiles(const kernel::Matmul& call, const Team& team) {
  const auto a = team.buffers<Strips>(0, call);
  const bool short_for_amx = team.integer_unit == IntegerUnit::Amx && call.a.rows < kLeastAmxRows;
  const IntegerUnit unit = short_for_amx ? IntegerUnit::None : team.integer_unit;
  const bool on_amx = unit == IntegerUnit::Amx;
  const int64_t row_step = on_amx ? amx::kStripRows : kVectorRowStep;
  const int64_t steps = ceil_div(call.a.rows, row_step);
  team.for_each(steps, [&](int64_t step, int) {
    const Range rows = {step * row_step, std::min(call.a.rows, (step + 1) * row_step)};
    HWY_DYNAMIC_DISPATCH(round_strips)(call.a, rows, call.quantized_b.format, a.values, a.groups, unit);
  });

  // A task's first panel comes unannounced, so tasks are long.
  constexpr int64_t kTaskProducts = int64_t{1} << 25;
  const int64_t tasks = balanced_tasks(call.c.count() * call.a.cols, kTaskProducts, team.threads);
  const int64_t across = std::min(tasks, ceil_div(call.c.cols, kColStep));
  const int64_t down = std::max(ceil_div(call.c.rows, kBlockRows), std::min(team.threads / across, steps));
  const Team workers = team.after(bytes_of<Strips>(call));
  workers.for_each(down * across, [&](int64_t task, int thread) {
    const Range rows = share(call.c.rows, down, task / across, row_step);
    const Range cols = share(call.c.cols, across, task % across, kColStep);
    kernel::Matmul part = call;
    part.quantized_b = call.quantized_b.row_range(cols.first, cols.size());
    part.c = call.c.row_range(rows.first, rows.size()).col_range(cols.first, cols.size());
    if (call.bias) part.bias = call.bias.col_range(cols.first, cols.size());
    const auto panel = workers.buffers<Panel>(thread, call);
    const IntegerBlock block = {part,
                                a.values.row_range(rows.first, rows.size()),
                                a.groups.row_range(rows.first, rows.size()),
                                panel.factors,
                                panel.groups,
                                panel.sums,
                                kSliceCols,
                                unit};
    if (on_amx) amx::begin();
    HWY_DYNAMIC_DISPATCH(multiply_block)(block);
    if (on_amx) amx::end();
  });
}

}  // namespace ferrule::cpu
#endif
