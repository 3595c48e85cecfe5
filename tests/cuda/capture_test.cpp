#include "backend/rig.h"
#include "core/error.h"
#include "support/expect_error.h"

namespace ferrule::testing {
namespace {

TEST_P(KernelTest, AFailedCaptureLeavesTheGpuUsable) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device captures";
  start_case(Layout::Dense);
  const Tensor x = random(4, 64);
  const Kernel add = kernel::Add{x, x, output(4, 64)};
  // The runtime refuses the second launch, whose grid is empty, after it has recorded the first.
  const std::vector<Kernel> calls = {add, kernel::AddRmsNorm{.x = x.row_range(0, 0), .weight = random(1, 64), .y = x}};
  EXPECT_ERROR(device().capture(calls, {}), CaptureError, "launching a kernel");
  check(add);
}

}  // namespace
}  // namespace ferrule::testing
