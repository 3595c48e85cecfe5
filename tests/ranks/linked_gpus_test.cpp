#include "ranks/linked_gpus.h"

#include <gmock/gmock.h>

namespace ferrule {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::vector<int> linked(const std::vector<std::string>& gpus, LinkedGpus::Use use) { return ranks_to_link(gpus, use); }

TEST(LinkedGpus, SumsNeedAGpuOfItsOwnOnEveryRank) {
  EXPECT_THAT(linked({"a", "b", "c"}, LinkedGpus::Use::Sums), ElementsAre(0, 1, 2));
  EXPECT_THAT(linked({"a", "b", ""}, LinkedGpus::Use::Sums), IsEmpty());
  EXPECT_THAT(linked({"a", "b", "a"}, LinkedGpus::Use::Sums), IsEmpty());
}

TEST(LinkedGpus, APipelineLinksTheNeighboursThatCanBe) {
  EXPECT_THAT(linked({"a", "b", "", "c", "", "d", "e", "e"}, LinkedGpus::Use::Neighbours), ElementsAre(0, 1, 5, 6));
  EXPECT_THAT(linked({"a", "", "b"}, LinkedGpus::Use::Neighbours), IsEmpty());
  EXPECT_THAT(linked({"", ""}, LinkedGpus::Use::Neighbours), IsEmpty());
}

}  // namespace
}  // namespace ferrule
