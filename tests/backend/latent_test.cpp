#include <numeric>

#include "backend/rig.h"
#include "core/error.h"

namespace ferrule::testing {
namespace {

using kernel::kCacheBlockTokens;

struct Case {
  int64_t heads;
  int64_t width;
  int64_t chosen;                    // 0 for dense attention
  std::vector<int32_t> fresh;        // each sequence's tokens in the call
  std::vector<int32_t> cached = {};  // and before it; without these the sequences are packed
  int64_t values = 0;
  Layout layout = Layout::Dense;

  int64_t tokens() const { return std::reduce(fresh.begin(), fresh.end()); }
  std::string describe() const {
    return format_text("{} heads of {}, {} chosen, {} tokens of {} {} sequences", heads, width, chosen, tokens(),
                       fresh.size(), cached.empty() ? "packed" : "paged");
  }
};

class LatentTest : public KernelTest {
 protected:
  // Numbers from -largest to largest. Whole ones make exact scores, and many equal ones.
  void fill(const Tensor& tensor, double largest, bool whole) {
    write(tensor, [&](int64_t, int64_t) {
      const double value = largest * (2 * random_uniform(4, draws_++) - 1);
      return whole ? std::round(value) : value;
    });
  }

  // A cache has its blocks out of order, and NaN past the end of each sequence.
  kernel::KeyRows start_with_keys(const Case& test, bool whole = false) {
    start_case(test.layout);
    kernel::KeyRows keys = {.max_queries = std::ranges::max(test.fresh)};
    std::vector<int32_t> positions;
    std::vector<int32_t> offsets = {0};
    std::vector<int64_t> lengths;
    for (size_t sequence = 0; sequence < test.fresh.size(); ++sequence) {
      int32_t length = test.cached.empty() ? 0 : test.cached[sequence];
      for (int32_t i = 0; i < test.fresh[sequence]; ++i) positions.push_back(length++);
      offsets.push_back(static_cast<int32_t>(positions.size()));
      lengths.push_back(length);
    }
    keys.positions = integers(positions);
    keys.max_context = std::ranges::max(lengths);
    if (test.cached.empty()) {
      keys.rows = output(test.tokens(), test.width);
      fill(keys.rows, 2, whole);
      return keys;
    }
    const int64_t table_cols = ceil_div(keys.max_context, kCacheBlockTokens);
    int64_t block = 1;
    for (const int64_t length : lengths) block += ceil_div(length, kCacheBlockTokens);
    keys.rows = output(block * kCacheBlockTokens, test.width);
    std::vector<int32_t> table(lengths.size() * table_cols, -1);
    for (int64_t first = 0; first < keys.max_context; first += kCacheBlockTokens) {
      for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
        if (first >= lengths[sequence]) continue;
        table[sequence * table_cols + first / kCacheBlockTokens] = static_cast<int32_t>(--block);
        fill(keys.rows.row_range(block * kCacheBlockTokens, std::min(kCacheBlockTokens, lengths[sequence] - first)), 2,
             whole);
      }
    }
    keys.offsets = integers(offsets);
    keys.block_table = integers(table, std::ssize(lengths));
    return keys;
  }

  kernel::ChooseKeys choice(const Case& test, double largest_weight = 500) {
    const kernel::KeyRows keys = start_with_keys(test, true);
    const Tensor q = output(test.tokens(), test.heads * test.width);
    const Tensor weights = output(test.tokens(), test.heads, DType::F32);
    fill(q, 2, true);
    fill(weights, largest_weight, true);
    return {q, weights, keys, dense_output(test.tokens(), test.chosen, DType::I32)};
  }

  void choose_at_random(const Tensor& chosen, const Tensor& token_positions) {
    const Matrix positions = read(token_positions);
    for (int64_t token = 0; token < chosen.rows; ++token) {
      std::vector<int32_t> seen(static_cast<size_t>(positions[0][token]) + 1);
      std::iota(seen.begin(), seen.end(), 0);
      std::ranges::sort(seen, {}, [&](int32_t position) { return random_bits(token, position); });
      seen.resize(std::min<int64_t>(std::ssize(seen), chosen.cols));
      std::ranges::sort(seen);
      seen.resize(chosen.cols, -1);
      write(chosen.row_range(token, 1), [&](int64_t, int64_t col) { return seen[col]; });
    }
  }

  // Scores spread by about `spread`, so that a few keys matter much and an error in any of them shows.
  kernel::LatentAttention attention(const Case& test, float spread = 2) {
    const int64_t tokens = test.tokens();
    kernel::LatentAttention call = {.keys = start_with_keys(test),
                                    .value_dim = test.values,
                                    .scale = spread / std::sqrt(static_cast<float>(test.width)),
                                    .out = output(tokens, test.heads * test.values)};
    call.q = random(tokens, test.heads * test.width);
    if (test.cached.empty()) call.log_sum_exp = dense_output(tokens, test.heads, DType::F32);
    if (test.chosen == 0) return call;
    call.chosen = dense_output(tokens, test.chosen, DType::I32);
    choose_at_random(call.chosen, call.keys.positions);
    return call;
  }

  void check_both_ways(const kernel::LatentAttention& call) {
    check(call);
    check(kernel::LatentAttentionBackward{call, random(call.out.rows, call.out.cols), output(call.q.rows, call.q.cols),
                                          random(call.q.rows, call.keys.rows.cols, 1, DType::F32)});
  }

  static bool on_gpu() { return GetParam().device == "cuda"; }

 private:
  uint64_t draws_ = 0;
};

INSTANTIATE_TEST_SUITE_P(On, LatentTest, ::testing::ValuesIn(platforms()), ::testing::PrintToStringParamName());

TEST_P(LatentTest, StoreKeyRows) {
  for (const Layout layout : kLayouts) {
    for (const int64_t width : {1, 13, 136}) {
      const Case test = {1, width, 0, {0, 70, 1, 0, 3}, {5, 60, 0, 0, 128}, 0, layout};
      const kernel::KeyRows cache = start_with_keys(test);
      check(kernel::StoreKeyRows{random(test.tokens(), width), cache});
    }
  }
}

TEST_P(LatentTest, ChooseKeys) {
  for (const Case& test : std::vector<Case>{{1, 1, 1, {1}},
                                            {3, 5, 4, {9, 1, 70, 2}, {}, 0, Layout::Ragged},
                                            {2, 16, 40, {150, 30, 45, 3, 140}, {}, 0, Layout::Padded},
                                            {2, 8, 1, {3, 2, 1, 4, 2, 2, 9}},
                                            {4, 32, 200, {20}},
                                            {5, 7, 30, {0, 20, 1, 3}, {9, 120, 29, 700}, 0, Layout::Ragged},
                                            {32, 128, 64, {21, 1, 0, 2}, {250, 64, 8, 500}},
                                            {64, 128, 33, {1, 11}, {300, 120}, 0, Layout::Padded},
                                            {40, 72, 100, {1, 1, 0, 1}, {99, 100, 7, 1100}},
                                            {70, 136, 9, {2}, {70}},
                                            {32, 16, 2048, {1, 1}, {9000, 2000}},
                                            {3, 8, kernel::kMaxChosenKeys, {3}, {20000}}}) {
    SCOPED_TRACE(test.describe());
    check(choice(test));
  }
}

TEST_P(LatentTest, OfEqualKeysTheFirstAreChosen) {
  for (const double largest_weight : {0, 1}) {
    check(choice({1, 8, 50, {130, 1}, {0, 9000}}, largest_weight));
  }
}

TEST_P(LatentTest, ChooseKeysInSeveralChunks) {
  kernel::ChooseKeys call = choice({2, 8, 20, {30, 1, 40}, {100, 64, 0}});
  call.keys.max_context = 600'000;
  check(call);
}

TEST_P(LatentTest, ScoresThatAreNoNumbersStillGiveVisibleKeys) {
  const kernel::ChooseKeys call = choice({4, 16, 20, {5}, {200}});
  write(call.q, 0, 3, kNan);
  write(call.q, 1, 3, kInfinity);
  write(call.weights, 2, 0, kNan);
  write(call.weights, 3, 1, -kInfinity);
  write(call.keys.rows, 3 * kCacheBlockTokens, 0, kNan);
  run(call);
  const Matrix chosen = read(call.chosen);
  for (int64_t token = 0; token < chosen.rows; ++token) {
    EXPECT_GE(chosen[token][0], 0);
    EXPECT_EQ(std::adjacent_find(chosen[token], chosen[token + 1], std::greater_equal()), chosen[token + 1]);
    EXPECT_LE(chosen[token][chosen.cols - 1], 200 + token);
  }
}

TEST_P(LatentTest, AttentionForwardAndBackward) {
  for (const Case& test : std::vector<Case>{{1, 1, 0, {1}, {}, 1},
                                            {3, 7, 0, {3, 1, 140}, {}, 4, Layout::Ragged},
                                            {5, 13, 6, {150, 2, 9}, {}, 13, Layout::Ragged},
                                            {4, 24, 0, {1, 270, 1, 65}, {}, 16, Layout::Padded},
                                            {2, 16, 131, {300, 20}, {}, 8},
                                            {140, 8, 5, {20}, {}, 8},
                                            {64, 576, 5, {8, 1}, {}, 512},
                                            {2, 576, 0, {67}, {}, 512, Layout::Padded},
                                            {2, kernel::kMaxLatentWidth, 0, {5}, {}, 1000}}) {
    SCOPED_TRACE(test.describe());
    check_both_ways(attention(test));
  }
}

TEST_P(LatentTest, AttentionWithScoresWhoseExponentialsOverflow) {
  check_both_ways(attention({2, 32, 0, {150}, {}, 24}, 70));
  check(attention({2, 32, 0, {1}, {900}, 24}, 70));
}

TEST_P(LatentTest, AttentionOnACache) {
  for (const Case& test : std::vector<Case>{{1, 1, 0, {1}, {0}, 1},
                                            {3, 7, 0, {0, 70, 1, 2}, {4, 0, 130, 63}, 5, Layout::Ragged},
                                            {3, 9, 20, {1, 0, 30}, {300, 0, 5}, 9, Layout::Ragged},
                                            {4, 40, 0, {1}, {9000}, 32},
                                            {16, 72, 300, {1, 1, 1}, {2000, 0, 298}, 64, Layout::Padded},
                                            {2, 16, 0, {150, 1}, {400, 30}, 8},
                                            {64, 576, 200, {1}, {700}, 512},
                                            {128, 576, 0, {1, 1}, {130, 2}, 512, Layout::Padded}}) {
    SCOPED_TRACE(test.describe());
    check(attention(test));
  }
}

TEST_P(LatentTest, RealSizes) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU treats them like smaller ones";
  check(attention({64, 576, 2048, {1, 2}, {5000, 2047}, 512}));
  check(attention({64, 576, 200, {70}, {160}, 512}));
  check_both_ways(attention({64, 576, 0, {70}, {}, 512}));
  check(choice({32, 128, 2048, {40}, {4000}}));
  for (const double largest_weight : {0, 2, 500}) check(choice({4, 8, 2048, {3}, {140'000}}, largest_weight));
}

TEST_P(LatentTest, BackwardInSeveralChunks) {
  kernel::LatentAttention call = attention({4, 16, 0, {30, 1, 40}, {}, 8});
  call.keys.max_context = 200'000;
  check_both_ways(call);
}

TEST_P(LatentTest, DecodingTakesItsPositionFromDeviceMemory) {
  const Case test = {4, 32, 100, {1}, {700}, 24};
  const kernel::ChooseKeys choose = choice(test);
  write(choose.keys.positions, 0, 0, 3);
  check_again_after(choose, [&] { write(choose.keys.positions, 0, 0, 700); });
  kernel::LatentAttention attend = attention(test);
  attend.chosen = {};
  write(attend.keys.positions, 0, 0, 3);
  check_again_after(attend, [&] { write(attend.keys.positions, 0, 0, 700); });
}

TEST_P(LatentTest, CallsInOneListWaitForEachOther) {
  const Case test = {4, 32, 100, {1, 2}, {700, 150}, 24};
  const kernel::LatentAttention attend = attention(test);
  const Tensor x = random(3, 32);
  const Tensor normed = output(3, 32);
  const WeightMatrix weights = unquantized(random_contiguous(4 * 24, 32, 0.2));
  check_as_list({kernel::LayerNorm{x, random(1, 32), random(1, 32), 1e-6F, normed},
                 kernel::RotateHeads{normed, 1, 0, random(3, 8, 1, DType::F32)},
                 kernel::StoreKeyRows{normed, attend.keys},
                 kernel::HeadMatmul{4, normed.col_range(0, 24), 0, weights, 24, attend.q, 32},
                 kernel::ChooseKeys{attend.q, random(3, 4, 1, DType::F32), attend.keys, attend.chosen}, attend,
                 kernel::HeadMatmul{4, attend.out, 24, weights, 24, output(3, 4 * 32), 32}});
}

TEST_P(LatentTest, ScratchGrowsWithSizesAndIsBounded) {
  const auto keys = [](int64_t tokens, int64_t context, int64_t width) {
    return kernel::KeyRows{shape(context, width), shape(1, tokens, DType::I32), {}, {}, tokens, context};
  };
  const auto choose = [&](int64_t tokens, int64_t context) -> Kernel {
    return kernel::ChooseKeys{shape(tokens, 32 * 128), shape(tokens, 32, DType::F32), keys(tokens, context, 128),
                              shape(tokens, 2048, DType::I32)};
  };
  const auto attend = [&](int64_t tokens, int64_t context) {
    return kernel::LatentAttention{shape(tokens, 64 * 576), keys(tokens, context, 576), {}, 512, 1,
                                   shape(tokens, 64 * 512)};
  };
  const auto backward = [&](int64_t tokens) -> Kernel {
    const kernel::LatentAttention call = attend(tokens, tokens);
    return kernel::LatentAttentionBackward{call, call.out, call.q, shape(tokens, 576, DType::F32)};
  };
  expect_scratch_grows_with(8192, [&](int64_t tokens) { return choose(tokens, 50'000); });
  expect_scratch_grows_with(1 << 20, [&](int64_t context) { return choose(300, context); });
  expect_scratch_grows_with(8192, [&](int64_t tokens) { return attend(tokens, 50'000); });
  expect_scratch_grows_with(1 << 20, [&](int64_t context) { return attend(2, context); });
  expect_scratch_grows_with(1 << 16, backward);
  for (const Kernel& call : {choose(8192, 1 << 20), Kernel(attend(8192, 1 << 20)), backward(1 << 16)}) {
    EXPECT_LE(device().scratch_bytes(call), size_t{100} << 20);
  }
}

}  // namespace
}  // namespace ferrule::testing
