#include "cache/block_pool.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>

#include "core/error.h"
#include "support/expect_error.h"

namespace ferrule {
namespace {

TEST(BlockPool, DropsWhatWasUnusedLongestAndNeverWhatIsHeld) {
  BlockPool pool(3);
  for (uint64_t name = 0; name < 3; ++name) pool.name(pool.take().block, {0, name});
  EXPECT_ERROR(pool.take(), Error, "all 3 blocks");
  pool.release(2);
  pool.release(0);
  EXPECT_EQ(pool.find({0, 2}), 2);
  EXPECT_EQ(pool.take().evicted, (BlockKey{0, 2}));
  EXPECT_EQ(pool.find({0, 2}), std::nullopt);
  pool.release(2);
  EXPECT_EQ(pool.take().block, 2) << "a block without a name goes before any that has one";
  EXPECT_EQ(pool.find({0, 0}), 0);
}

RC_GTEST_PROP(BlockPool, FindsTheLongestCommonStart, ()) {
  const auto some_tokens = rc::gen::nonEmpty(rc::gen::container<std::vector<int32_t>>(rc::gen::inRange(0, 2)));
  const auto stored = *rc::gen::container<std::vector<std::vector<int32_t>>>(some_tokens);
  const auto wanted = *some_tokens;
  BlockPool pool(std::ssize(stored));
  int64_t longest = 0;
  for (size_t index = 0; index < stored.size(); ++index) {
    pool.describe(pool.take().block, {0, index % 3}, stored[index]);
    if (index % 3 == 1)
      longest = std::max<int64_t>(longest, std::ranges::mismatch(wanted, stored[index]).in1 - wanted.begin());
  }
  const BlockPool::Similar found = pool.find_similar({0, 1}, wanted);
  RC_ASSERT(found.shared_tokens == longest);
  if (longest == 0) return;
  RC_ASSERT(found.block % 3 == 1);
  RC_ASSERT(std::equal(wanted.begin(), wanted.begin() + longest, stored[found.block].begin()));
}

}  // namespace
}  // namespace ferrule
