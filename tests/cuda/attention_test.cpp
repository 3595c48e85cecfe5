#include <gmock/gmock.h>

#include <set>

#include "backend/rig.h"
#include "core/error.h"

// Sizes that only a GPU treats differently: more pieces of work than it has blocks, and splits of unequal sequences.
namespace ferrule::testing {
namespace {

using kernel::kCacheBlockTokens;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Matcher;

struct Crowd {
  int64_t heads;
  int64_t key_heads;
  int64_t dim;
  int32_t sequences;
  int32_t most_queries;
  int32_t longest_past;  // of the second sequence; the others have less than 100 tokens
};

TEST_P(KernelTest, PagedAttentionOfManySequences) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device shares out work in this way";
  for (const Crowd crowd : {Crowd{8, 8, 16, 70, 1, 3000},
                            {12, 4, 16, 70, 50, 300},
                            {4, 2, 72, 90, 3, 90},
                            {4, 1, 128, 3, 40, 2000},
                            {4, 2, 256, 90, 3, 700},
                            {2, 1, 256, 3, 1, 3500}}) {
    SCOPED_TRACE(format_text("{} sequences of up to {} queries", crowd.sequences, crowd.most_queries));
    start_case(Layout::Dense);
    const int32_t most_context = crowd.longest_past + 100 + crowd.most_queries;
    const auto table_cols = ceil_div<int64_t>(most_context, kCacheBlockTokens);
    std::vector<int32_t> table(crowd.sequences * table_cols, -1);
    std::vector<int32_t> offsets = {0};
    std::vector<int32_t> positions;
    int32_t blocks = 0;
    for (int32_t sequence = 0; sequence < crowd.sequences; ++sequence) {
      auto length = sequence == 1 ? crowd.longest_past : static_cast<int32_t>(random_bits(1, sequence) % 100);
      const uint64_t queries = sequence == 1 ? crowd.most_queries : random_bits(2, sequence) % (crowd.most_queries + 1);
      for (uint64_t i = 0; i < queries; ++i) positions.push_back(length++);
      offsets.push_back(static_cast<int32_t>(positions.size()));
      for (int64_t i = 0; i * kCacheBlockTokens < length; ++i) table[sequence * table_cols + i] = blocks++;
    }
    const int64_t tokens = offsets.back();
    const int64_t key_cols = crowd.key_heads * crowd.dim;
    check(kernel::PagedAttention{.in = {.q = random(tokens, crowd.heads * crowd.dim),
                                        .k = random(tokens, key_cols),
                                        .v = random(tokens, key_cols),
                                        .positions = integers(positions),
                                        .head_dim = crowd.dim,
                                        .scale = 0.25F},
                                 .cache = random(blocks * kCacheBlockTokens, 2 * key_cols),
                                 .offsets = integers(offsets),
                                 .block_table = integers(table, crowd.sequences),
                                 .max_queries = crowd.most_queries,
                                 .max_context = most_context,
                                 .out = output(tokens, crowd.heads * crowd.dim)});
  }
}

// With more tasks than multiprocessors, a block goes from one kind of gradient on to another.
TEST_P(KernelTest, AttentionWithManyTasksOfWideHeads) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device shares out work in this way";
  constexpr int64_t kTokens = 1100;
  constexpr int64_t kHeads = 16;
  constexpr int64_t kDim = 136;
  start_case(Layout::Dense);
  std::vector<int32_t> positions(kTokens);
  for (int32_t token = 0; token < kTokens; ++token) positions[token] = token % 23;
  const auto queries = [&] { return random(kTokens, kHeads * kDim); };
  const auto keys = [&] { return random(kTokens, kHeads / 2 * kDim); };
  const kernel::Attention forward{
      {queries(), keys(), keys(), integers(positions), kDim, 0.1F}, queries(), output(kHeads, kTokens, DType::F32)};
  check(forward);
  check(kernel::AttentionBackward{forward, queries(), queries(), keys(), keys()});
}

TEST_P(KernelTest, AttentionNamesItsSlowPath) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "these are the CUDA device's kernels";
  const auto reasons = [&](int64_t dim) {
    const Tensor heads = shape(64, 2 * dim);
    const kernel::Attention forward{{heads, heads, heads, shape(1, 64, DType::I32), dim}, heads};
    return std::set{
        device().slow_path(forward), device().slow_path(kernel::AttentionBackward{forward, heads, heads, heads, heads}),
        device().slow_path(kernel::PagedAttention{.in = forward.in, .cache = shape(64, 4 * dim), .out = heads})};
  };
  const bool is_float32 = dtype() == DType::F32;
  for (const int64_t dim : {8, 128, 136, 256}) {
    EXPECT_THAT(reasons(dim), ElementsAre(is_float32 ? Matcher<std::string>(HasSubstr("float32")) : IsEmpty()));
  }
  EXPECT_THAT(reasons(100), ElementsAre(HasSubstr(is_float32 ? "float32" : "heads of 100")));
}

}  // namespace
}  // namespace ferrule::testing
