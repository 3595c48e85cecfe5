// Small products that reach every branch of the kernels that differ from one CPU to the next. They are quick enough for
// an emulator: scripts/emulate_arm.py runs them as three Arm processors.
#include "backend/cpu/cpu_device.h"
#include "backend/formats.h"
#include "backend/rig.h"

namespace ferrule::testing {
namespace {

class InstructionSetsTest : public KernelTest {
 protected:
  void check_integers(const WeightFormat& format, int64_t tokens, int64_t rows, int64_t cols) {
    SCOPED_TRACE(format_text("{}, {} x {}, {} tokens", describe(format), rows, cols, tokens));
    start_case(kLayouts.at(turn_++ % kLayouts.size()));
    // Rounding to 8 bits leaves these as they are, and each run of 32 has a scale that its neighbours lack.
    const Tensor a = output(tokens, cols);
    write(a, [&](int64_t row, int64_t col) {
      const auto code = col % 32 == row % 32 ? 127 : static_cast<int>(random_bits(row, col) % 255) - 127;
      return std::ldexp(code, static_cast<int>((row + col / 32) % 3) - 8);
    });
    kernel::Matmul call = {.a = a,
                           .c = output(tokens, rows, DType::F32),
                           .transpose_b = true,
                           .quantized_b = random_weights(format, rows, cols),
                           .may_quantize_a = true};
    check(call);
    // So the result must also lie within float32's rounding of the exact product, far closer than the twin demands.
    const Matrix got = read(call.c);
    call.may_quantize_a = false;
    const Outcome exact = twin(call, [this](const Tensor& tensor) { return read(tensor); }).front();
    for (size_t i = 0; i < got.values.size(); ++i) {
      ASSERT_NEAR(got.values[i], exact.value.values[i], sum_error(cols) * static_cast<double>(cols)) << i;
    }
  }

  static std::vector<WeightFormat> integer_formats() {
    using enum Quantization;
    return {kMxFp4,
            {Affine, DType::BF16, 4, 64},
            {Affine, DType::F16, 4, 32},
            {Affine, DType::F32, 4, 128},
            {Affine, DType::F16, 8, 64},
            {Affine, DType::F32, 8, 32},
            {Affine, DType::BF16, 8, 128}};
  }

 private:
  size_t turn_ = 0;
};

INSTANTIATE_TEST_SUITE_P(On, InstructionSetsTest, ::testing::Values(Platform{"cpu", DType::BF16}),
                         ::testing::PrintToStringParamName());

TEST_P(InstructionSetsTest, TheBestIsChosen) {
  const std::vector<std::string> targets = cpu::simd_targets();
  const std::string description = cpu::open({.onednn = cpu::OneDnnUse::Never})->info().description;
  EXPECT_TRUE(description.ends_with(", " + targets.front())) << description;
  // The emulator's script compares these with what each processor has.
  std::string names;
  for (const std::string& target : targets) names += (names.empty() ? "" : " ") + target;
  RecordProperty("targets", names);
}

TEST_P(InstructionSetsTest, IntegerProductsOfFewRows) {
  for (const WeightFormat& format : integer_formats()) {
    for (int64_t tokens = 1; tokens <= 6; ++tokens) check_integers(format, tokens, 7 - tokens, format.group * tokens);
    check_integers(format, 3, 5, format.group * 67);
  }
}

TEST_P(InstructionSetsTest, IntegerProductsOfTiles) {
  for (const WeightFormat& format : integer_formats()) {
    check_integers(format, 7, 9, format.group);
    check_integers(format, 16, 21, format.group * 3);
    check_integers(format, 11, 8, 512 + format.group);
  }
}

TEST_P(InstructionSetsTest, FloatProducts) {
  for (const int64_t tokens : {1, 2, 5, 31}) {
    for (const int64_t depth : {37, 72}) {
      SCOPED_TRACE(format_text("{} tokens, depth {}", tokens, depth));
      start_case(kLayouts.at((tokens + depth) % kLayouts.size()));
      const Tensor a = random(tokens, depth);
      const Tensor c = output(tokens, 21, DType::F32);
      check(kernel::Matmul{.a = a, .b = random(21, depth), .c = c, .transpose_b = true});
      check(kernel::Matmul{.a = a, .b = random(depth, 21), .c = output(tokens, 21)});
      check(kernel::Matmul{.a = a, .b = random(tokens, 21), .c = output(depth, 21), .transpose_a = true});
    }
  }
}

}  // namespace
}  // namespace ferrule::testing
