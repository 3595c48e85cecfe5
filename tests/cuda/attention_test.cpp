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
  bool sinks = false;
  int64_t window = 0;
};

TEST_P(KernelTest, PagedAttentionOfManySequences) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device shares out work in this way";
  for (const Crowd crowd : {Crowd{8, 8, 16, 70, 1, 3000},
                            {12, 4, 16, 70, 50, 300},
                            {4, 2, 72, 90, 3, 90},
                            {4, 1, 128, 3, 40, 2000},
                            {4, 2, 256, 90, 3, 700},
                            {2, 1, 256, 3, 1, 3500},
                            {4, 2, 512, 50, 3, 700},
                            {8, 1, 512, 2, 1, 2500, true},
                            {2, 1, 8, 2, 1, 60000, true},
                            {2, 1, 512, 2, 70, 900, true},
                            {32, 16, 8, 70, 1, 3000, true},
                            {16, 2, 64, 70, 30, 1500, true, 128}}) {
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
                                        .scale = 0.25F,
                                        .window = crowd.window,
                                        .sinks = crowd.sinks ? random(1, crowd.heads, 4, DType::F32) : Tensor()},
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
  for (const int64_t dim : {136, 392}) {
    start_case(Layout::Dense);
    std::vector<int32_t> positions(kTokens);
    for (int32_t token = 0; token < kTokens; ++token) positions[token] = token % 23;
    const auto queries = [&] { return random(kTokens, kHeads * dim); };
    const auto keys = [&] { return random(kTokens, kHeads / 2 * dim); };
    const kernel::Attention forward{
        {queries(), keys(), keys(), integers(positions), dim, 0.1F}, queries(), output(kHeads, kTokens, DType::F32)};
    check(forward);
    check(kernel::AttentionBackward{forward, queries(), queries(), keys(), keys()});
  }
}

// Where a layer's keys and values come from.
enum class KeySource : uint8_t { Own, KeysAreValues, EarlierLayer };

TEST_P(KernelTest, DecodingAbsorbsNormedValuesAndSharedKeys) {
  if (GetParam().device != "cuda") GTEST_SKIP() << "only the CUDA device fuses these";
  struct Size {
    int64_t heads;
    int64_t key_heads;
    int64_t dim;
    bool quantized = false;
    int64_t window = 0;
  };
  // A short window is not split, and with 256 key heads a block merges the splits of a whole group.
  for (const Size size : {Size{8, 1, 512},
                          {16, 2, 512, true},
                          {16, 1, 512, false, 1},
                          {4, 2, 256},
                          {16, 2, 64, true, 128},
                          {512, 256, 16}}) {
    for (const KeySource source : {KeySource::Own, KeySource::KeysAreValues, KeySource::EarlierLayer}) {
      SCOPED_TRACE(format_text("{} heads of {}, source {}", size.heads, size.dim, static_cast<int>(source)));
      start_case(Layout::Dense);
      const int64_t q_cols = size.heads * size.dim;
      const int64_t k_cols = size.key_heads * size.dim;
      const bool has_keys = source != KeySource::EarlierLayer;
      const int64_t rope_cols = q_cols + (has_keys ? k_cols : 0);
      const Tensor given = random(3, q_cols + 2 * k_cols);
      const Tensor made = source == KeySource::KeysAreValues ? output(3, given.cols) : given;
      const Tensor keys = has_keys ? made.col_range(q_cols, 2 * k_cols) : random(3, 2 * k_cols);
      const Tensor values = keys.col_range(k_cols, k_cols);
      const int64_t cache_rows = 5 * kCacheBlockTokens;
      const Tensor cache = size.quantized
                               ? output(cache_rows, kernel::quantized_cache_cols(2 * k_cols, size.dim), DType::U8)
                               : random(cache_rows, 2 * k_cols);
      // Bytes in this range make scales of about 0.01.
      if (size.quantized) write(cache, [](int64_t row, int64_t col) { return 59 + random_bits(row, col) % 3; });
      kernel::NormRope rope{.qk = given.col_range(0, rope_cols),
                            .rotation = random(3, size.dim, 0.5, DType::F32),
                            .query_heads = size.heads,
                            .q_weight = random(1, size.dim),
                            .eps = 1e-6F,
                            .out = made.col_range(0, rope_cols)};
      if (has_keys) {
        rope.k_weight = random(1, size.dim);
        rope.v = source == KeySource::Own ? values : given.col_range(q_cols, k_cols);
        rope.v_out = values;
      }
      // The last sequence is long enough to be split, and reads one block again and again.
      constexpr int64_t kTableCols = 20;
      std::vector<int32_t> table(4 * kTableCols, 4);
      table[0] = 0;
      table[2 * kTableCols + 2] = 1;
      table[3 * kTableCols + 18] = 2;
      check_as_list({rope, kernel::PagedAttention{.in = {.q = made.col_range(0, q_cols),
                                                         .k = keys.col_range(0, k_cols),
                                                         .v = values,
                                                         .positions = integers({0, 128, 1200}),
                                                         .head_dim = size.dim,
                                                         .scale = 0.1F,
                                                         .window = size.window,
                                                         .sinks = random(1, size.heads, 1, DType::F32)},
                                                  .cache = cache,
                                                  .offsets = integers({0, 1, 1, 2, 3}),
                                                  .block_table = integers(table, 4),
                                                  .max_queries = 1,
                                                  .max_context = kTableCols * kCacheBlockTokens,
                                                  .out = output(3, q_cols)}});
    }
  }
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
  for (const int64_t dim : {8, 128, 136, 256, 264, 512}) {
    EXPECT_THAT(reasons(dim), ElementsAre(is_float32 ? Matcher<std::string>(HasSubstr("float32")) : IsEmpty()));
  }
  EXPECT_THAT(reasons(100), ElementsAre(HasSubstr(is_float32 ? "float32" : "heads of 100")));
}

}  // namespace
}  // namespace ferrule::testing
