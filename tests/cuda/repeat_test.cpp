#include "backend/rig.h"

namespace ferrule::testing {
namespace {

// In 16-bit training the last bits of a gradient soon show in the loss, so a resumed run needs them all.
TEST_P(KernelTest, GradientsThatManyBlocksSumAreRepeatedExactly) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "the resumed runs show it for the CPU";
  constexpr int64_t kRows = 2500;
  constexpr int64_t kCols = 512;
  constexpr int64_t kHead = 64;
  start_case(Layout::Dense);
  std::vector<int32_t> ids(kRows);
  for (int64_t row = 0; row < kRows; ++row) ids[row] = static_cast<int32_t>(random_bits(1, row) % (row % 2 * 40 + 1));
  const auto sums = [&](int64_t rows, int64_t cols) { return random(rows, cols, 1, DType::F32); };
  const Tensor x = random(kRows, kCols);
  const Tensor dy = random(kRows, kCols);
  const kernel::NormRope rope{.qk = x,
                              .rotation = sums(kRows, kHead),
                              .query_heads = 6,
                              .q_weight = random(1, kHead),
                              .k_weight = random(1, kHead),
                              .eps = 1e-6F};
  const std::vector<Kernel> calls = {
      kernel::ScatterAddRows{dy, integers(ids), sums(41, kCols)}, kernel::SumRows{dy, sums(1, kCols)},
      kernel::AddRmsNormBackward{.sum = x,
                                 .weight = random(1, kCols),
                                 .eps = 1e-6F,
                                 .dy = dy,
                                 .dx = output(kRows, kCols),
                                 .dweight = sums(1, kCols)},
      kernel::NormRopeBackward{.forward = rope, .dqk = dy, .dq_weight = sums(1, kHead), .dk_weight = sums(1, kHead)}};
  check_as_list(calls);
  for (const Kernel& call : calls) check(call);
}

}  // namespace
}  // namespace ferrule::testing
