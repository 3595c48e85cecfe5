#include "backend/formats.h"
#include "backend/rig.h"
#include "core/error.h"
#include "core/quantize.h"

namespace ferrule::testing {
namespace {

TEST_P(KernelTest, RotateHeads) {
  for (const Layout layout : kLayouts) {
    for (const auto [tokens, heads, rotated, step] :
         {std::array<int64_t, 4>{1, 1, 2, 0}, {3, 4, 6, 7}, {70, 5, 64, 256}, {2, 3, 50, 50}, {5, 2, 24, 40}}) {
      for (const int options : {0, 1, 2, 3}) {
        SCOPED_TRACE(format_text("{} heads, {} of {} rotated, options {}", heads, rotated, step, options));
        start_case(layout);
        check(kernel::RotateHeads{random(tokens, (heads - 1) * step + rotated), heads, step,
                                  random(tokens, rotated, 1, DType::F32), (options & 1) != 0, (options & 2) != 0});
      }
    }
  }
}

TEST_P(KernelTest, LayerNorm) {
  for (const Layout layout : kLayouts) {
    for (const auto [rows, cols] : {std::array<int64_t, 2>{1, 1}, {3, 7}, {300, 128}, {2, 1001}}) {
      // A large mean shows a variance that was taken as a difference of squares.
      for (const double mean : {0, 100}) {
        start_case(layout);
        const Tensor x = random(rows, cols);
        write(x, [mean, values = read(x)](int64_t row, int64_t col) { return values[row][col] + mean; });
        check(kernel::LayerNorm{x, random(1, cols), random(1, cols), 1e-3F, output(rows, cols)});
      }
    }
  }
}

struct HeadShape {
  int64_t tokens;
  int64_t heads;
  int64_t rows;  // of a head's weights
  int64_t cols;
  int64_t gap = 0;  // between the heads of each tensor
  Layout layout = Layout::Dense;
};

enum HeadOption : uint8_t { kTransposes = 1, kAccumulates = 2, kSharesA = 4, kSharesB = 8 };

class HeadMatmulTest : public KernelTest {
 protected:
  void check_heads(const HeadShape& shape, const WeightFormat& format, int options) {
    SCOPED_TRACE(format_text("{} tokens, {} heads of {} x {} in {}, options {}", shape.tokens, shape.heads, shape.rows,
                             shape.cols, name_of(format), options));
    start_case(shape.layout);
    kernel::HeadMatmul call = {.heads = shape.heads,
                               .transpose_b = (options & kTransposes) != 0,
                               .accumulate = (options & kAccumulates) != 0,
                               .alpha = (options & kAccumulates) != 0 ? -0.3F : 1};
    const int64_t inputs = call.transpose_b ? shape.cols : shape.rows;
    const int64_t outputs = call.transpose_b ? shape.rows : shape.cols;
    const int64_t last = shape.heads - 1;
    call.a_step = (options & kSharesA) != 0 ? 0 : inputs + shape.gap;
    call.b_step = (options & kSharesB) != 0 ? 0 : shape.rows + shape.gap;
    call.c_step = outputs + shape.gap;
    const int64_t rows = last * call.b_step + shape.rows;
    call.a = random(shape.tokens, last * call.a_step + inputs);
    call.b = random_weights(format, rows, shape.cols);
    const int64_t cols = last * call.c_step + outputs;
    call.c = call.accumulate ? random(shape.tokens, cols) : output(shape.tokens, cols);
    check(call);
  }
};

INSTANTIATE_TEST_SUITE_P(On, HeadMatmulTest, ::testing::ValuesIn(platforms()), ::testing::PrintToStringParamName());

TEST_P(HeadMatmulTest, OfAnyShape) {
  int turn = 0;
  for (const HeadShape& shape : {HeadShape{1, 1, 1, 1},
                                 {3, 4, 5, 7, 2, Layout::Ragged},
                                 {41, 3, 33, 70, 1, Layout::Padded},
                                 {1, 3, 192, 512, 64},
                                 {7, 2, 256, 512},
                                 {9, 5, 8, 24, 8, Layout::Padded},
                                 {70, 2, 192, 136, 16},
                                 {130, 3, 16, 200}}) {
    for (const int options : {0, 1, 2, 3}) check_heads(shape, {.dtype = dtype()}, options | turn++ % 3 * kSharesA);
  }
}

TEST_P(HeadMatmulTest, InEveryFormat) {
  uint64_t turn = 0;
  for (const WeightFormat& format : every_format()) {
    if (format.has_biases() && format.dtype != dtype()) continue;
    for (const int transposes : {0, 1}) {
      const int64_t cols = 2 * format.group + (format.mode == Quantization::BlockFp8 ? 37 : 0);
      const auto options = static_cast<int>(random_bits(3, turn++) % 8 * 2 + transposes);
      check_heads({2, 2, 35, cols, 3, kLayouts.at(turn % kLayouts.size())}, format, options);
      check_heads({9, 2, 8, cols, 8}, format, options);
    }
  }
}

TEST_P(HeadMatmulTest, WithMoreWeightsThanAreDecodedAtOnce) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "the CPU decodes a tile at a time";
  check_heads({9, 5, 8, 512, 20'000}, parse_weight_format("affine2-g128", dtype()), kTransposes);
}

TEST_P(HeadMatmulTest, ScratchGrowsWithTokens) {
  const WeightMatrix weights = lay_out(parse_weight_format("mxfp4", dtype()), 64 * 256, 512,
                                       [](DType type, int64_t rows, int64_t cols) { return shape(rows, cols, type); });
  expect_scratch_grows_with(5000, [&](int64_t tokens) {
    return kernel::HeadMatmul{64, shape(tokens, 64 * 512), 512, weights, 256, shape(tokens, 64 * 256), 256, true};
  });
}

}  // namespace
}  // namespace ferrule::testing
