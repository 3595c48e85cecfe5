#include <numeric>
#include <set>

#include "backend/formats.h"
#include "backend/rig.h"

namespace ferrule::testing {
namespace {

class ExpertsTest : public KernelTest {
 protected:
  kernel::Route route(int64_t tokens, int64_t experts, int64_t chosen) {
    return {.logits = random(tokens, experts, 1.5, DType::F32),
            .experts = dense_output(tokens, chosen, DType::I32),
            .weights = dense_output(tokens, chosen, DType::F32)};
  }

  // Some experts are chosen far more often than others, and the last by none.
  kernel::SortChoices choices(int64_t tokens, int64_t experts, int64_t chosen) {
    const kernel::SortChoices call = {dense_output(tokens, chosen, DType::I32), output(1, experts + 1, DType::I32),
                                      output(1, tokens * chosen, DType::I32), dense_output(tokens, chosen, DType::I32)};
    write(call.experts, [&](int64_t token, int64_t k) {
      const auto start = static_cast<int64_t>(std::pow(random_uniform(4, token), 3) * static_cast<double>(experts));
      return (start + chosen - 1 - k) % std::max(chosen, experts - 1);
    });
    return call;
  }

  Tensor offsets_of(const std::vector<int32_t>& counts) {
    std::vector<int32_t> offsets(counts.size() + 1);
    std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
    return integers(offsets);
  }

  Tensor random_indices(int64_t count, int64_t limit) {
    const Tensor indices = output(1, count, DType::I32);
    write(indices, [&](int64_t, int64_t i) { return random_bits(8, i) % limit; });
    return indices;
  }

  enum Option : uint8_t { Transposed = 1, Gathered = 2, Slots = 4, Accumulate = 8, Rounded = 16, Biased = 32 };

  // `counts` has each expert's number of sorted rows.
  kernel::GroupedMatmul product(const WeightFormat& format, const std::vector<int32_t>& counts, int64_t rows,
                                int64_t cols, uint64_t options) {
    const int64_t sorted = std::reduce(counts.begin(), counts.end());
    const auto experts = static_cast<int32_t>(counts.size());
    const auto has = [&](Option option) { return (options & option) != 0; };
    const int64_t tokens = has(Gathered) ? sorted / 2 + 1 : sorted;
    // Reversed, and without the second expert.
    std::vector<int32_t> slots(experts);
    for (int32_t i = 0; i < experts; ++i) slots[i] = i == 1 ? -1 : experts - 1 - i;
    return {.a = random(tokens, has(Transposed) ? cols : rows),
            .a_rows = has(Gathered) ? random_indices(sorted, tokens) : Tensor(),
            .offsets = offsets_of(counts),
            .b = random_weights(format, experts * rows, cols),
            .expert_rows = rows,
            .slots = has(Slots) ? integers(slots) : Tensor(),
            .c = random(sorted, has(Transposed) ? rows : cols),
            .transpose_b = has(Transposed),
            .accumulate = has(Accumulate),
            .alpha = has(Accumulate) ? -0.3F : 1,
            .may_quantize_a = has(Rounded) && format.quantized() && dtype() != DType::F32,
            .bias = has(Biased) ? random(experts, rows, 4) : Tensor()};
  }

  void check_product(const WeightFormat& format, const std::vector<int32_t>& counts, int64_t rows, int64_t cols,
                     uint64_t options, Layout layout = Layout::Dense) {
    SCOPED_TRACE(
        format_text("{}, {} experts of {} x {}, options {}", describe(format), counts.size(), rows, cols, options));
    start_case(layout);
    check(product(format, counts, rows, cols, options));
  }

  static WeightFormat plain() { return {.dtype = dtype()}; }
};

INSTANTIATE_TEST_SUITE_P(On, ExpertsTest, ::testing::ValuesIn(platforms()), ::testing::PrintToStringParamName());

// Routing knows only float32.
class RoutingTest : public ExpertsTest {};

INSTANTIATE_TEST_SUITE_P(On, RoutingTest,
                         ::testing::Values(Platform{"cpu", DType::F32}, Platform{"cuda", DType::F32},
                                           Platform{"mlx", DType::F32}),
                         ::testing::PrintToStringParamName());

TEST_P(RoutingTest, ForwardAndBackward) {
  struct Size {
    int64_t tokens, experts, chosen, groups, kept_groups;
  };
  for (const Size size : {Size{1, 1, 1, 1, 1},
                          {3, 5, 5, 1, 1},
                          {70, 8, 2, 1, 1},
                          {9, 12, 3, 4, 2},
                          {1, 128, 8, 1, 1},
                          {11, 256, 8, 8, 4},
                          {2, 160, 6, 8, 8},
                          {2, kernel::kMaxExperts, kernel::kMaxChosenExperts, 1, 1}}) {
    for (uint64_t options = 0; options < 8; ++options) {
      SCOPED_TRACE(format_text("{} of {} experts, options {}", size.chosen, size.experts, options));
      start_case(kLayouts.at(options % kLayouts.size()));
      kernel::Route call = route(size.tokens, size.experts, size.chosen);
      // Steps of 1/64 keep scores apart, or make them equal.
      const Matrix logits = read(call.logits);
      write(call.logits, [&](int64_t token, int64_t i) { return std::round(64 * logits[token][i]) / 64; });
      call.sigmoid = (options & 1) != 0;
      call.normalize = (options & 2) != 0;
      if ((options & 4) != 0) call.bias = random(1, size.experts, 0.2);
      call.scale = call.sigmoid ? 2.5F : 1;
      call.groups = size.groups;
      call.kept_groups = size.kept_groups;
      check(call);
      check(
          kernel::RouteBackward{call, random_contiguous(size.tokens, size.chosen), output(size.tokens, size.experts)});
    }
  }
}

TEST_P(RoutingTest, EqualExpertsAndGroupsGoInOrder) {
  start_case(Layout::Dense);
  kernel::Route call = route(2, 12, 3);
  const std::vector<double> logits = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, /**/ 3, -9, -9, 1, 1, 0, 0, 1, 1, 1, 2, 0};
  write(call.logits, [&](int64_t token, int64_t i) { return logits[12 * token + i]; });
  call.sigmoid = true;
  call.groups = 4;
  call.kept_groups = 2;
  check(call);
  EXPECT_EQ(read(call.experts).values, (std::vector<double>{0, 1, 2, 10, 3, 4}));
}

TEST_P(RoutingTest, ExpertsDifferWhateverTheLogitsHold) {
  for (const bool sigmoid : {false, true}) {
    for (const int64_t groups : {1, 4}) {
      start_case(Layout::Dense);
      kernel::Route call = route(6, 40, 7);
      write(call.logits.row_range(0, 3),
            [](int64_t token, int64_t) { return std::array{kNan, kInfinity, -kInfinity}.at(token); });
      write(call.logits, 3, 0, kNan);
      write(call.logits, 4, 39, kInfinity);
      write(call.logits, 5, 11, 1e30);
      call.sigmoid = sigmoid;
      call.groups = groups;
      run(call);
      const Matrix experts = read(call.experts);
      for (int64_t token = 0; token < experts.rows; ++token) {
        const std::set<double> chosen(experts[token], experts[token + 1]);
        EXPECT_TRUE(chosen.size() == 7 && *chosen.begin() >= 0 && *chosen.rbegin() < 40) << "token " << token;
      }
      EXPECT_TRUE(std::isnan(read(call.weights)[0][0]));
    }
  }
}

TEST_P(RoutingTest, SortChoices) {
  for (const auto [tokens, experts, chosen] : {std::array<int64_t, 3>{1, 1, 1},
                                               {1, 128, 8},
                                               {5, 4, 4},
                                               {333, 7, 2},
                                               {4100, 256, 8},
                                               {40, kernel::kMaxExperts, kernel::kMaxChosenExperts}}) {
    SCOPED_TRACE(format_text("{} tokens, {} of {}", tokens, chosen, experts));
    start_case(Layout::Dense);
    check(choices(tokens, experts, chosen));
  }
}

TEST_P(ExpertsTest, ProductsWithEveryOption) {
  for (uint64_t options = 0; options < Rounded; ++options) {
    check_product(plain(), {3, 2, 0, 1, 37, 0}, 21, 45, options, kLayouts.at(options % kLayouts.size()));
    check_product(plain(), {0, 9, 1, 70}, 64, 128, options);
    check_product(tuned_formats(dtype()).at(options % 3), {1, 4, 0, 30}, 40, 128, options | Rounded);
  }
}

TEST_P(ExpertsTest, ProductsInEveryFormat) {
  uint64_t turn = 0;
  for (const WeightFormat& format : every_format()) {
    for (const uint64_t side : {uint64_t{Transposed}, uint64_t{0}}) {
      const uint64_t draw = random_bits(7, turn++);
      check_product(format, {1, 2, 0, 27}, 8 + static_cast<int64_t>(draw % 30),
                    format.group * (1 + static_cast<int64_t>(draw % 2)), (draw >> 8) % 16 * 2 + side,
                    kLayouts.at(turn % kLayouts.size()));
    }
  }
}

TEST_P(ExpertsTest, ProductsOfDecodingPrefillAndAdapters) {
  std::vector<WeightFormat> formats = tuned_formats(dtype());
  formats.push_back(plain());
  for (const WeightFormat& format : formats) {
    check_product(format, {0, 1, 1, 0, 0, 1, 1, 0}, 136, 576, Transposed | Gathered | Rounded);
    check_product(format, {130, 0, 7, 64}, 72, 192, Transposed | Gathered | Rounded, Layout::Padded);
  }
  for (const uint64_t side : {uint64_t{Transposed}, uint64_t{0}}) {
    check_product(formats.front(), {2, 801}, 16, 64, side | Gathered | Rounded);
    check_product(plain(), {5, 0, 90}, 8, 256, side | Gathered);
    check_product(plain(), {5, 0, 90}, 256, 8, side | Accumulate);
  }
}

TEST_P(ExpertsTest, ProductsWithBiases) {
  std::vector<WeightFormat> formats = tuned_formats(dtype());
  formats.push_back(kBlockFp8);
  formats.push_back(plain());
  size_t turn = 0;
  for (const WeightFormat& format : formats) {
    for (const int options : {Gathered | Rounded, Slots | Accumulate | Rounded, Slots | Gathered}) {
      check_product(format, {1, 3, 0, 2, 30}, 45, 128, Transposed | Biased | options,
                    kLayouts.at(turn++ % kLayouts.size()));
    }
    check_product(format, {0, 1, 1, 0, 1}, 192, 640, Transposed | Biased | Gathered | Rounded);
    check_product(format, {130, 0, 7}, 72, 256, Transposed | Biased | Gathered | Rounded);
  }
}

TEST_P(ExpertsTest, ProductsTakeTheirRoutingFromDeviceMemory) {
  start_case(Layout::Dense);
  const kernel::GroupedMatmul call = product(plain(), {1, 0, 80}, 64, 64, Transposed | Gathered);
  check_again_after(call,
                    [&] { write(call.offsets, [](int64_t, int64_t i) { return std::array{0, 0, 70, 81}.at(i); }); });
}

// Experts that are offloaded are computed a few at a time.
TEST_P(ExpertsTest, SomeExpertsAtATimeGiveTheBitsOfAll) {
  for (const WeightFormat& format : {tuned_formats(dtype()).front(), kBlockFp8, plain()}) {
    SCOPED_TRACE(describe(format));
    start_case(Layout::Dense);
    const kernel::GroupedMatmul all = product(format, {1, 70, 0, 9, 3}, 200, 384, Transposed | Gathered | Rounded);
    std::vector<Kernel> parts;
    for (const std::vector<int32_t>& slots :
         {std::vector{0, -1, 2, -1, 4}, {-1, 1, -1, -1, -1}, {-1, -1, -1, -1, -1}, {-1, -1, -1, 3, -1}}) {
      kernel::GroupedMatmul part = all;
      part.slots = integers(slots);
      parts.emplace_back(part);
    }
    expect_same_bits({all}, parts);
  }
}

TEST_P(ExpertsTest, OuterProducts) {
  size_t turn = 0;
  for (const std::vector<int32_t>& counts : {std::vector{1}, {3, 0, 40, 1, 0}, {0, 801}}) {
    for (const auto [rows, cols] : {std::array<int64_t, 2>{1, 1}, {8, 128}, {128, 16}, {37, 21}}) {
      for (const bool gathered : {false, true}) {
        SCOPED_TRACE(format_text("{} experts of {} x {}, gathered {}", counts.size(), rows, cols, gathered));
        start_case(kLayouts.at(turn++ % kLayouts.size()));
        const int64_t sorted = std::reduce(counts.begin(), counts.end());
        const int64_t tokens = gathered ? sorted / 2 + 1 : sorted;
        check(kernel::GroupedOuterProduct{random(sorted, rows), random(tokens, cols),
                                          gathered ? random_indices(sorted, tokens) : Tensor(), offsets_of(counts),
                                          random_contiguous(std::ssize(counts) * rows, cols, 1, DType::F32), 0.7F});
      }
    }
  }
}

TEST_P(ExpertsTest, CombineForwardAndBackward) {
  size_t turn = 0;
  for (const auto [tokens, chosen, cols] :
       {std::array<int64_t, 3>{1, 1, 1}, {1, 8, 2048}, {5, 3, 37}, {70, 2, 520}, {2, kernel::kMaxChosenExperts, 64}}) {
    SCOPED_TRACE(format_text("{} tokens, {} chosen, {} columns", tokens, chosen, cols));
    start_case(kLayouts.at(turn++ % kLayouts.size()));
    const kernel::SortChoices sort = choices(tokens, 40, chosen);
    run(sort);
    const Tensor sorted = random(tokens * chosen, cols);
    const Tensor weights = random_contiguous(tokens, chosen, 1, DType::F32);
    const Tensor base = random(tokens, cols);
    check(kernel::CombineChoices{sorted, sort.places, {}, {}, output(tokens, cols)});
    check(kernel::CombineChoices{sorted, sort.places, weights, base, output(tokens, cols)});
    check(kernel::CombineChoices{sorted, sort.places, weights, base, base});
    check(kernel::CombineChoicesBackward{sorted, sort.places, weights, random(tokens, cols), output(sorted.rows, cols),
                                         dense_output(tokens, chosen, DType::F32)});
  }
}

TEST_P(ExpertsTest, ScratchGrowsWithRows) {
  const auto plane = [](DType type, int64_t rows, int64_t cols) { return shape(rows, cols, type); };
  const Tensor offsets = shape(1, 129, DType::I32);
  for (const WeightFormat& format : {tuned_formats(dtype()).front(), kBlockFp8, plain()}) {
    for (const bool transposed : {true, false}) {
      expect_scratch_grows_with(40000, [&](int64_t rows) {
        return kernel::GroupedMatmul{.a = shape(rows / 8 + 1, transposed ? 2048 : 768),
                                     .a_rows = shape(1, rows, DType::I32),
                                     .offsets = offsets,
                                     .b = lay_out(format, 128 * 768, 2048, plane),
                                     .expert_rows = 768,
                                     .c = shape(rows, transposed ? 768 : 2048),
                                     .transpose_b = transposed,
                                     .may_quantize_a = format.quantized() && dtype() != DType::F32};
      });
    }
  }
  expect_scratch_grows_with(40000, [&](int64_t rows) {
    return kernel::GroupedOuterProduct{shape(rows, 16), shape(rows / 8 + 1, 2048), shape(1, rows, DType::I32), offsets,
                                       shape(128 * 16, 2048, DType::F32)};
  });
}

}  // namespace
}  // namespace ferrule::testing
