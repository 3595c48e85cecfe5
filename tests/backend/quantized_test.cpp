#include "backend/formats.h"
#include "backend/rig.h"
#include "core/error.h"
#include "core/random.h"

namespace ferrule::testing {
namespace {

using enum Quantization;

enum class Pass : uint8_t {
  Forward,   // x W'
  Rounded,   // the same, with may_quantize_a
  Backward,  // dy W
};

class QuantizedTest : public KernelTest {
 protected:
  static std::vector<Pass> passes() {
    if (dtype() == DType::F32) return {Pass::Forward, Pass::Backward};
    return {Pass::Forward, Pass::Rounded, Pass::Backward};
  }

  // Its magnitude changes along a row, and from row to row.
  Tensor activations(int64_t rows, int64_t cols) {
    const Tensor a = output(rows, cols);
    write(a, [&](int64_t row, int64_t col) {
      return (random_uniform(2, draws_++) - 0.5) * static_cast<double>(1 + (row + col / 32) % 5);
    });
    return a;
  }

  kernel::Matmul product(Pass pass, int64_t tokens, const WeightMatrix& weights, DType result = dtype()) {
    const bool forward = pass != Pass::Backward;
    return {.a = activations(tokens, forward ? weights.cols : weights.rows()),
            .c = output(tokens, forward ? weights.rows() : weights.cols, result),
            .transpose_b = forward,
            .quantized_b = weights,
            .may_quantize_a = pass == Pass::Rounded};
  }

  void check_product(Pass pass, int64_t tokens, const WeightFormat& format, int64_t rows, int64_t cols, Layout layout,
                     uint64_t options = 0) {
    SCOPED_TRACE(format_text("{}, {} x {}, {} tokens, {}, options {}", describe(format), rows, cols, tokens,
                             std::array{"forward", "rounded", "backward"}.at(static_cast<size_t>(pass)), options));
    start_case(layout);
    kernel::Matmul call =
        product(pass, tokens, random_weights(format, rows, cols), (options & 1) != 0 ? DType::F32 : dtype());
    call.accumulate = (options & 2) != 0;
    if (call.accumulate) call.c = random(call.c.rows, call.c.cols, 1, call.c.dtype);
    if ((options & 4) != 0) call.bias = random(1, call.c.cols);
    if ((options & 8) != 0) call.alpha = -0.3F;
    check(call);
  }

 private:
  uint64_t draws_ = 0;
};

INSTANTIATE_TEST_SUITE_P(On, QuantizedTest, ::testing::ValuesIn(platforms()), ::testing::PrintToStringParamName());

TEST_P(QuantizedTest, GatherRowsInEveryFormat) {
  size_t turn = 0;
  for (const WeightFormat& format : every_format()) {
    SCOPED_TRACE(describe(format));
    start_case(kLayouts.at(turn++ % kLayouts.size()));
    const int64_t cols = format.group * (turn % 2 == 0 ? 3 : 19) + (format == kBlockFp8 ? 37 : 0);
    check(kernel::GatherRows{.indices = integers({6, 0, -1, 3, 6}),
                             .out = output(5, cols),
                             .quantized_table = random_weights(format, 7, cols)});
  }
}

TEST_P(QuantizedTest, MatmulInEveryFormat) {
  uint64_t turn = 0;
  for (const WeightFormat& format : every_format()) {
    for (const Pass pass : passes()) {
      for (const int64_t least_tokens : {1, 33}) {
        const auto draw = [&](uint64_t count) { return static_cast<int64_t>(random_bits(3, turn++) % count); };
        const int64_t tokens = least_tokens + draw(8);
        const int64_t rows = 1 + draw(70);
        const int64_t cols = format.group * (1 + draw(5));
        const Layout layout = kLayouts.at(draw(kLayouts.size()));
        check_product(pass, tokens, format, rows, cols, layout, draw(16));
      }
    }
  }
}

TEST_P(QuantizedTest, MatmulWithEveryOption) {
  for (uint64_t options = 0; options < 16; ++options) {
    for (const Pass pass : passes()) {
      for (const int64_t tokens : {2, 35}) {
        check_product(pass, tokens, tuned_formats(dtype()).at(options % 3), 40, 128, Layout::Dense, options);
      }
    }
  }
}

TEST_P(QuantizedTest, MatmulWithAShortLastGroup) {
  for (const int64_t cols : {1, 100, 144, 577}) {
    for (const Pass pass : passes()) {
      for (const int64_t tokens : {3, 35}) check_product(pass, tokens, kBlockFp8, 21, cols, kLayouts.at(cols % 3));
    }
  }
}

TEST_P(QuantizedTest, MatmulOfFewRows) {
  for (const WeightFormat& format : tuned_formats(dtype())) {
    for (int64_t tokens = 1; tokens <= 9; ++tokens) {
      const Pass pass = dtype() == DType::F32 ? Pass::Forward : Pass::Rounded;
      check_product(pass, tokens, format, 192, 576, Layout::Dense);
      check_product(tokens % 2 == 0 ? Pass::Forward : pass, tokens, format, 37, 1024 + 320 * tokens, Layout::Padded);
    }
    for (const Pass pass : passes()) check_product(pass, 1, format, 1100, 1024, Layout::Dense);
  }
}

TEST_P(QuantizedTest, MatmulOfManyTiles) {
  std::vector<WeightFormat> formats = tuned_formats(dtype());
  formats.insert(formats.end(), {{Affine, dtype(), 3, 128}, {Nf4, DType::F32, 4, 64}});
  for (const WeightFormat& format : formats) {
    for (const Pass pass : passes()) {
      check_product(pass, 261, format, 136, 384, Layout::Dense);
      check_product(pass, 33, format, 401, 1152, Layout::Ragged);
    }
  }
  for (const Pass pass : passes()) {
    check_product(pass, 1100, formats[0], 24, 128, Layout::Dense);
    check_product(pass, 33, formats[0], 40, 12288, Layout::Dense);
    check_product(pass, 33, formats[0], 9001, 64, Layout::Dense, /*options=*/1);
  }
}

TEST_P(QuantizedTest, MatmulOfABatchOfSequences) {
  const Pass pass = dtype() == DType::F32 ? Pass::Forward : Pass::Rounded;
  uint64_t turn = 0;
  for (WeightFormat format : tuned_formats(dtype())) {
    for (const int64_t tokens : {12, 16, 32, 273}) {
      if (format.has_biases()) format.group = 32 << turn % 3;
      check_product(pass, tokens, format, 35, 512 + 3 * format.group, kLayouts.at(turn % 3), turn % 16);
      ++turn;
    }
  }
}

// Sums of 8-bit products overflow 16 bits, and some instructions saturate there.
TEST_P(QuantizedTest, MatmulOfTheLargestCodes) {
  for (WeightFormat format : tuned_formats(dtype())) {
    if (format.has_biases()) format.group = 128;
    for (const int64_t tokens : {2, 20, 256}) {
      SCOPED_TRACE(format_text("{}, {} tokens", describe(format), tokens));
      start_case(Layout::Dense);
      const WeightMatrix weights = random_weights(format, 6, 256);
      write(weights.codes, [](int64_t row, int64_t) { return std::array{0xFF, 0x77, 0}.at(row % 3); });
      write(weights.scales, [&](int64_t, int64_t) { return format.has_biases() ? 0.125 : 127; });
      if (format.has_biases()) write(weights.biases, [](int64_t, int64_t) { return -1; });
      const kernel::Matmul call = product(dtype() == DType::F32 ? Pass::Forward : Pass::Rounded, tokens, weights);
      write(call.a, [](int64_t row, int64_t) { return row % 2 == 0 ? 1 : -1; });
      check(call);
    }
  }
}

// Rounding to integers must not hide a diverged run, nor divide by a group of zeros.
TEST_P(QuantizedTest, MatmulKeepsNanAndZero) {
  for (const WeightFormat& format : tuned_formats(dtype())) {
    for (const Pass pass : passes()) {
      for (const int64_t tokens : {3, 20, 256}) {
        SCOPED_TRACE(format_text("{}, {} tokens", describe(format), tokens));
        start_case(Layout::Dense);
        const kernel::Matmul call = product(pass, tokens, random_weights(format, 40, 192));
        write(call.a.row_range(0, 1), [](int64_t, int64_t) { return 0; });
        write(call.a, 1, 33, std::nan(""));
        check(call);
      }
    }
  }
}

// Offloaded weights arrive in pieces.
TEST_P(QuantizedTest, RowRangesGiveTheBitsOfTheWhole) {
  std::vector<WeightFormat> formats = tuned_formats(dtype());
  formats.push_back({Affine, dtype(), 5, 32});
  for (const WeightFormat& format : formats) {
    for (const Pass pass : passes()) {
      if (pass == Pass::Backward) continue;
      for (const int64_t tokens : {1, 3, 9, 40}) {
        SCOPED_TRACE(format_text("{}, {} tokens", describe(format), tokens));
        start_case(Layout::Dense);
        const kernel::Matmul whole = product(pass, tokens, random_weights(format, 333, 1088), DType::F32);
        std::vector<Kernel> pieces;
        int64_t first = 0;
        for (const int64_t rows : {1, 128, 7, 197}) {
          kernel::Matmul piece = whole;
          piece.quantized_b = whole.quantized_b.row_range(first, rows);
          piece.c = whole.c.col_range(first, rows);
          pieces.emplace_back(piece);
          first += rows;
        }
        if (GetParam().device == "cpu") {
          expect_same_bits({whole}, pieces);
        } else {
          // A GPU picks its kernels by shape, and with them the order of each sum. So only the rounding may differ.
          for (const Kernel& piece : pieces) check(piece);
        }
      }
    }
  }
}

TEST_P(QuantizedTest, MatmulScratchGrowsWithSizes) {
  for (const WeightFormat& format : {tuned_formats(dtype()).front(), kMxFp4, kBlockFp8}) {
    for (const Pass pass : passes()) {
      const auto call = [&](int64_t tokens, int64_t rows, int64_t cols) {
        const bool forward = pass != Pass::Backward;
        const auto plane = [](DType type, int64_t height, int64_t width) { return shape(height, width, type); };
        return kernel::Matmul{.a = shape(tokens, forward ? cols : rows),
                              .c = shape(tokens, forward ? rows : cols),
                              .transpose_b = forward,
                              .quantized_b = lay_out(format, rows, cols, plane),
                              .may_quantize_a = pass == Pass::Rounded};
      };
      expect_scratch_grows_with(5000, [&](int64_t size) { return call(size, 3072, 1024); });
      for (const int64_t tokens : {1, 300}) {
        expect_scratch_grows_with(5000, [&](int64_t size) { return call(tokens, size, 1024); });
        expect_scratch_grows_with(200, [&](int64_t size) { return call(tokens, 3072, 128 * size); });
      }
    }
  }
}

}  // namespace
}  // namespace ferrule::testing
