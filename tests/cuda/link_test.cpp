#include <thread>

#include "backend/gpu_link.h"
#include "backend/rig.h"
#include "core/error.h"
#include "core/stopwatch.h"

namespace ferrule::testing {
namespace {

bool finishes(GpuLink& link, double seconds = 60) {
  for (const Stopwatch watch; watch.seconds() < seconds; std::this_thread::yield()) {
    if (link.poll().unfinished == 0) return true;
  }
  return false;
}

TEST_P(KernelTest, ALinkOfOneGpu) {
  const auto* gpu = dynamic_cast<const LinkableGpu*>(&device());
  ASSERT_EQ(gpu != nullptr, GetParam().device == "cuda");
  if (gpu == nullptr || dtype() != DType::F32) GTEST_SKIP() << "only GPUs are linked, and in one type";
  const GpuLinkLibrary* library = nullptr;
  try {
    library = &gpu_link_library();
  } catch (const InputError& error) {
    GTEST_SKIP() << error.what();
  }
  const auto link = library->open(*gpu, library->make_key(), 0, 1);
  ASSERT_TRUE(finishes(*link));

  start_case(Layout::Dense);
  const std::array sent = {random(300, 1024), random(1, 3)};
  const std::array received = {output(300, 1024), output(1, 3)};
  run(kernel::Add{sent[0], sent[0], sent[0]});
  const std::array expected = {read(sent[0]), read(sent[1])};
  link->sum(sent[0]);
  ASSERT_TRUE(finishes(*link));
  link->copy_from_first(sent[1]);
  ASSERT_TRUE(finishes(*link));
  link->transfer({0, sent}, {0, received});
  ASSERT_TRUE(finishes(*link));
  for (size_t i = 0; i < sent.size(); ++i) {
    std::vector<float> values(received.at(i).count());
    device().download(values.data(), received.at(i));
    for (int64_t at = 0; at < std::ssize(values); ++at)
      ASSERT_EQ(values[at], expected.at(i)[at / sent.at(i).cols][at % sent.at(i).cols]);
  }
}

}  // namespace
}  // namespace ferrule::testing
