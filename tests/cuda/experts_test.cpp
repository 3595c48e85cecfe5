#include <numeric>

#include "backend/formats.h"
#include "backend/rig.h"
#include "core/error.h"
#include "cuda/activations.h"

// What only the CUDA device does with experts: fusing neighbours, and blocks that take one tile after another.
namespace ferrule::testing {
namespace {

std::vector<WeightFormat> one_format_for_each_kernel(DType dtype) {
  std::vector<WeightFormat> formats = tuned_formats(dtype);
  formats.insert(formats.end(), {kBlockFp8, parse_weight_format("nf4", dtype), {.dtype = dtype}});
  return formats;
}

TEST_P(KernelTest, FusedExperts) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  constexpr int64_t kExperts = 20;
  constexpr int64_t kChosen = 3;
  constexpr int64_t kInner = 128;
  size_t turn = 0;
  for (const WeightFormat& format : one_format_for_each_kernel(dtype())) {
    for (const int64_t tokens : {1, 5, 16, 150}) {
      SCOPED_TRACE(format_text("{}, {} tokens", describe(format), tokens));
      start_case(Layout::Dense);
      const kernel::Route route{.logits = random(tokens, kExperts, 1, DType::F32),
                                .normalize = true,
                                .experts = output(tokens, kChosen, DType::I32),
                                .weights = output(tokens, kChosen, DType::F32)};
      const kernel::SortChoices sort{route.experts, output(1, kExperts + 1, DType::I32),
                                     output(1, tokens * kChosen, DType::I32), output(tokens, kChosen, DType::I32)};
      const Tensor x = random(tokens, 384, 0.1);
      const Tensor gate_up = output(tokens * kChosen, 2 * kInner);
      const kernel::Activation activation = kEveryActivation.at(turn++ % 5 % kEveryActivation.size());
      const Tensor gated = output(gate_up.rows, kInner);
      const auto product = [&](int64_t first_col) {
        return kernel::GroupedMatmul{.a = x,
                                     .a_rows = sort.tokens,
                                     .offsets = sort.offsets,
                                     .b = random_weights(format, kExperts * kInner, x.cols),
                                     .expert_rows = kInner,
                                     .c = gate_up.col_range(first_col, kInner),
                                     .transpose_b = true,
                                     .bias = random(kExperts, kInner)};
      };
      check_as_list({route, sort, product(0), product(kInner),
                     kernel::Activate{gate_up.col_range(0, activation.parts() * kInner), gated, activation},
                     kernel::GroupedMatmul{.a = gated,
                                           .offsets = sort.offsets,
                                           .b = random_weights(format, kExperts * 40, kInner),
                                           .expert_rows = 40,
                                           .c = output(gated.rows, 40),
                                           .transpose_b = true}});
    }
  }
}

TEST_P(KernelTest, ProductsOfManyExperts) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device shares out work in this way";
  // Tiles of every height, and more of them than there are multiprocessors; then more terms than a block has warps for.
  std::vector<int32_t> crowd = {300, 0, 200, 130, 65};
  crowd.resize(150, 2);
  const std::vector<int32_t> steps = {1, 17, 48, 49, 80, 81, 0, 112, 128, 129, 160, 176, 192, 200};
  for (const WeightFormat& format : one_format_for_each_kernel(dtype())) {
    for (const auto& [counts, outputs, terms] : {std::tuple<std::vector<int32_t>, int64_t, int64_t>{crowd, 136, 128},
                                                 {steps, 328, 256},
                                                 {{0, 19, 0, 0, 1}, 24, 4480},
                                                 {std::vector(40, 1), 120, 2176}}) {
      SCOPED_TRACE(format_text("{}, {} terms", describe(format), terms));
      start_case(Layout::Dense);
      std::vector<int32_t> offsets(counts.size() + 1);
      std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
      check(kernel::GroupedMatmul{.a = random(offsets.back(), terms),
                                  .offsets = integers(offsets),
                                  .b = random_weights(format, std::ssize(counts) * outputs, terms),
                                  .expert_rows = outputs,
                                  .c = output(offsets.back(), outputs),
                                  .transpose_b = true,
                                  .bias = random(std::ssize(counts), outputs)});
    }
  }
}

TEST_P(KernelTest, BackwardProductsOfManyExperts) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device shares out work in this way";
  std::vector<int32_t> crowd = {70, 0};
  crowd.resize(150, 2);
  const std::vector<int32_t> steps = {1, 33, 0, 96, 97, 160, 192, 200};
  bool accumulate = false;
  for (const WeightFormat& format : tuned_formats(dtype())) {
    for (const auto& [counts, outputs, terms] :
         {std::tuple<std::vector<int32_t>, int64_t, int64_t>{crowd, 64, 64}, {steps, 448, 192}, {{5, 9}, 320, 1216}}) {
      SCOPED_TRACE(format_text("{}, {} terms", describe(format), terms));
      start_case(Layout::Padded);
      std::vector<int32_t> offsets(counts.size() + 1);
      std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
      accumulate = !accumulate;
      check(kernel::GroupedMatmul{.a = random(offsets.back(), terms),
                                  .offsets = integers(offsets),
                                  .b = random_weights(format, std::ssize(counts) * terms, outputs),
                                  .expert_rows = terms,
                                  .c = random(offsets.back(), outputs),
                                  .accumulate = accumulate,
                                  .alpha = 0.7F});
    }
  }
}

// Those of gpt-oss, Gemma 4 and Nemotron, of which some are no multiple of 128.
TEST_P(KernelTest, PublishedWidthsTakeTunedKernels) {
  if (GetParam().device != "cuda" || dtype() != DType::BF16) GTEST_SKIP() << "these are CUDA's bfloat16 kernels";
  constexpr int64_t kOther = 64;
  std::vector<WeightFormat> formats = tuned_formats(dtype());
  formats.push_back({.dtype = dtype()});
  const auto check_tuned = [&](const Kernel& call) {
    EXPECT_EQ(device().slow_path(call), "");
    check(call);
  };
  for (const WeightFormat& format : formats) {
    for (const int64_t width : {704, 1856, 2112, 2688, 2880, 5376}) {
      for (const auto [outputs, inputs] : {std::array{width, kOther}, {kOther, width}}) {
        SCOPED_TRACE(format_text("{}, {} x {}", describe(format), outputs, inputs));
        start_case(Layout::Dense);
        const WeightMatrix experts = random_weights(format, 2 * outputs, inputs);
        const WeightMatrix dense = experts.row_range(0, outputs);
        for (const auto [rows, forward] : {std::pair{3, true}, {21, true}, {21, false}}) {
          const Tensor a = random(rows, forward ? inputs : outputs);
          const Tensor c = output(rows, forward ? outputs : inputs);
          check_tuned(kernel::GroupedMatmul{.a = a,
                                            .offsets = integers({0, 2, rows}),
                                            .b = experts,
                                            .expert_rows = outputs,
                                            .c = c,
                                            .transpose_b = forward});
          check_tuned(kernel::Matmul{.a = a,
                                     .b = format.quantized() ? Tensor{} : dense.codes,
                                     .c = c,
                                     .transpose_b = forward,
                                     .quantized_b = format.quantized() ? dense : WeightMatrix{}});
        }
      }
    }
  }
}

}  // namespace
}  // namespace ferrule::testing
