#include <numeric>

#include "backend/rig.h"
#include "core/error.h"

// The paths that only the CUDA device's recurrent kernels have. tests/backend checks each call against its twin.
namespace ferrule::testing {
namespace {

constexpr int64_t kDim = 128;
const std::vector<int32_t> kOffsets = {0, 45, 46, 116, 117};

class CudaRecurrentTest : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (GetParam().device != "cuda") GTEST_SKIP() << "these test the CUDA device's ways of sharing out work";
  }

  kernel::GatedDelta delta(const kernel::Recurrence& sequences, const Tensor& qkv, int64_t key_heads, int64_t heads) {
    const int64_t keys = key_heads * kDim;
    const Tensor ba = random(qkv.rows, 2 * heads);
    const Tensor a_log = output(1, heads, DType::F32);
    write(a_log, [](int64_t, int64_t head) { return -1.0 - static_cast<double>(head % 5); });
    return {sequences,
            qkv.col_range(0, keys),
            qkv.col_range(keys, keys),
            qkv.col_range(2 * keys, heads * kDim),
            ba.col_range(0, heads),
            ba.col_range(heads, heads),
            a_log,
            random(1, heads, 0.5, DType::F32),
            kDim,
            output(qkv.rows, heads * kDim)};
  }

  kernel::SelectiveScan scan(const kernel::Recurrence& sequences, const Tensor& xbc, int64_t groups, int64_t heads) {
    const int64_t keys = groups * kDim;
    const int64_t width = xbc.cols - 2 * keys;
    const Tensor a_log = output(1, heads, DType::F32);
    write(a_log, [](int64_t, int64_t head) { return -1.0 - static_cast<double>(head % 5); });
    return {sequences,
            xbc.col_range(0, width),
            xbc.col_range(width, keys),
            xbc.col_range(width + keys, keys),
            random(xbc.rows, heads),
            a_log,
            random(1, heads, 0.5, DType::F32),
            random(1, heads, 1, DType::F32),
            kDim,
            output(xbc.rows, width)};
  }

  // About 750 tokens, in sequences of up to 90.
  Tensor many_sequences() {
    std::vector<int32_t> positions;
    for (int sequence = 0; positions.size() < 750; ++sequence) {
      const auto length = static_cast<int32_t>(1 + random_bits(3, sequence) % 90);
      for (int32_t i = 0; i < length; ++i) positions.push_back(i);
    }
    return integers(positions);
  }

  // The call must give each sequence the bits that a call of its own does. `by_token` are its tensors with a row each.
  template <class Call>
  void expect_same_alone(const Call& batch, std::initializer_list<Tensor Call::*> by_token) {
    std::vector<Kernel> alone;
    for (int32_t sequence = 0; sequence < 4; ++sequence) {
      const int32_t first = kOffsets[sequence];
      const int32_t rows = kOffsets[sequence + 1] - first;
      Call call = batch;
      call.sequences = {batch.sequences.positions.col_range(first, rows),
                        batch.sequences.states,
                        integers({0, rows}),
                        integers({sequence}),
                        integers({4 + sequence}),
                        rows};
      for (const auto tensor : by_token) call.*tensor = (call.*tensor).row_range(first, rows);
      alone.emplace_back(call);
    }
    expect_same_bits({batch}, alone);
  }
};

INSTANTIATE_TEST_SUITE_P(On, CudaRecurrentTest, ::testing::ValuesIn(platforms()), ::testing::PrintToStringParamName());

// Two layers, whose states lie side by side in each slot, and two tokens, so that the second must wait for the first.
TEST_P(CudaRecurrentTest, FusedDecodingStepGivesTheBitsOfItsCalls) {
  struct Case {
    int64_t key_heads;
    int64_t heads;
    int64_t taps;
    int64_t tokens;
  };
  for (const auto& [key_heads, heads, taps, tokens] :
       {Case{2, 2, 4, 1}, {2, 4, 4, 1}, {2, 6, 3, 1}, {1, 2, 4, 2}, {1, 9, 4, 1}, {1, 2, 5, 1}}) {
    SCOPED_TRACE(format_text("{} key heads, {} value heads, {} taps, {} tokens", key_heads, heads, taps, tokens));
    start_case(Layout::Dense);
    const int64_t channels = (2 * key_heads + heads) * kDim;
    const int64_t conv_size = (taps - 1) * channels;
    const int64_t delta_size = heads * kDim * kDim;
    const Tensor slots = random(4, 2 * (conv_size + delta_size), 0.3, DType::F32);
    kernel::Recurrence sequences{integers({7, 0, 1}), {}, integers({0, 1, 2, 3}), integers({1, 0, 2}),
                                 integers({1, 0, 3}), 1};
    std::vector<Kernel> calls;
    for (int64_t step = 0; step < 2 * tokens; ++step) {
      const int64_t first = step % 2 * (conv_size + delta_size);
      const Tensor qkvz = random(3, channels + heads * kDim);
      sequences.states = slots.col_range(first, conv_size);
      const kernel::CausalConv conv{sequences, qkvz.col_range(0, channels), random(1, channels * taps),
                                    output(3, channels)};
      sequences.states = slots.col_range(first + conv_size, delta_size);
      const kernel::GatedDelta rule = delta(sequences, conv.y, key_heads, heads);
      const kernel::GatedRmsNorm norm{rule.out, qkvz.col_range(channels, heads * kDim), random(1, kDim), 1e-6F,
                                      output(3, heads * kDim)};
      calls.insert(calls.end(), {conv, rule, norm});
    }
    check_as_list(calls);
  }
}

// On 132 multiprocessors the scans need their queue, and some blocks of the gradients take a second span.
TEST_P(CudaRecurrentTest, PersistentKernelsTakeSeveralTurns) {
  constexpr int64_t kHeads = 12;
  start_case(Layout::Dense);
  const Tensor positions = many_sequences();
  const int64_t tokens = positions.cols;
  const auto heads = [&] { return output(tokens, kHeads * kDim); };
  const auto total = [&] { return random(1, kHeads, 1, DType::F32); };
  const kernel::GatedDelta forward = delta({positions}, random(tokens, 3 * kHeads * kDim), kHeads, kHeads);
  const kernel::GatedDeltaBackward backward{forward,
                                            random(tokens, kHeads * kDim),
                                            heads(),
                                            heads(),
                                            heads(),
                                            output(tokens, kHeads),
                                            output(tokens, kHeads),
                                            total(),
                                            total()};
  check_as_list({forward, backward});
  check(forward);
  check(backward);
}

TEST_P(CudaRecurrentTest, SelectiveScansTakeSeveralTurns) {
  constexpr int64_t kHeads = 18;
  start_case(Layout::Dense);
  const Tensor positions = many_sequences();
  const int64_t tokens = positions.cols;
  const auto total = [&] { return random(1, kHeads, 1, DType::F32); };
  const kernel::SelectiveScan forward = scan({positions}, random(tokens, kHeads * 64 + 4 * kDim), 2, kHeads);
  const kernel::SelectiveScanBackward backward{forward,
                                               random(tokens, kHeads * 64),
                                               output(tokens, kHeads * 64),
                                               output(tokens, 2 * kDim),
                                               output(tokens, 2 * kDim),
                                               output(tokens, kHeads),
                                               total(),
                                               total(),
                                               total()};
  check_as_list({forward, backward});
  check(forward);
  check(backward);
}

// These kernels read their states before their predecessors are done, unless a second token writes them too.
TEST_P(CudaRecurrentTest, DecodingStepsOfMambaAndOfGatedConvolutionsGiveTheBitsOfTheirCalls) {
  constexpr int64_t kWidth = 4 * 64;
  constexpr int64_t kChannels = kWidth + 2 * kDim;
  constexpr auto kProduct = kernel::Map::Function::Product;
  for (const int64_t tokens : {1, 2}) {
    start_case(Layout::Dense);
    const Tensor slots = random(4, 3 * kChannels + (kDim + 2) * kWidth, 0.3, DType::F32);
    const kernel::Recurrence tables{integers({7, 0, 1}), {}, integers({0, 1, 2, 3}), integers({1, 0, 2}),
                                    integers({1, 0, 3}), 1};
    const auto in_columns = [&](int64_t first, int64_t count) {
      kernel::Recurrence sequences = tables;
      sequences.states = slots.col_range(first, count);
      return sequences;
    };
    std::vector<Kernel> calls;
    for (int64_t token = 0; token < tokens; ++token) {
      const kernel::CausalConv conv{in_columns(0, 3 * kChannels), random(3, kChannels), random(1, 4 * kChannels),
                                    output(3, kChannels), random(1, kChannels)};
      const kernel::SelectiveScan rule = scan(in_columns(3 * kChannels, kDim * kWidth), conv.y, 1, 4);
      const kernel::GatedGroupNorm norm{rule.out, random(3, kWidth), random(1, kWidth), kWidth,
                                        1e-5F,    output(3, kWidth)};
      const kernel::Map before{kProduct, norm.y, random(3, kWidth), output(3, kWidth)};
      const kernel::CausalConv gated{in_columns(3 * kChannels + kDim * kWidth, 2 * kWidth),
                                     before.out,
                                     random(1, 3 * kWidth),
                                     output(3, kWidth),
                                     {},
                                     false};
      calls.insert(calls.end(), {conv, rule, norm, before, gated,
                                 kernel::Map{kProduct, gated.y, random(3, kWidth), output(3, kWidth)}});
    }
    check_as_list(calls);
  }
}

TEST_P(CudaRecurrentTest, SequenceHasTheSameBitsAloneAndInABatch) {
  start_case(Layout::Dense);
  const int64_t tokens = kOffsets.back();
  std::vector<int32_t> positions(tokens);
  std::iota(positions.begin(), positions.end(), 3);
  const kernel::Recurrence sequences{integers(positions),    random(8, 2 * kDim * kDim, 0.3, DType::F32),
                                     integers(kOffsets),     integers({0, 1, 2, 3}),
                                     integers({4, 5, 6, 7}), 70};
  using Delta = kernel::GatedDelta;
  expect_same_alone(delta(sequences, random(tokens, 4 * kDim), 1, 2),
                    {&Delta::q, &Delta::k, &Delta::v, &Delta::b, &Delta::a, &Delta::out});
  using Scan = kernel::SelectiveScan;
  expect_same_alone(scan(sequences, random(tokens, 4 * kDim), 1, 4),
                    {&Scan::x, &Scan::b, &Scan::c, &Scan::dt, &Scan::out});
  using Conv = kernel::CausalConv;
  Conv conv{sequences, random(tokens, 64), random(1, 4 * 64), output(tokens, 64), random(1, 64)};
  conv.sequences.states = sequences.states.col_range(0, 3 * 64);
  expect_same_alone(conv, {&Conv::x, &Conv::y});
}

TEST_P(CudaRecurrentTest, PlainKernelsAreNamed) {
  if (dtype() == DType::F32) GTEST_SKIP() << "float32 has no tuned kernels";
  const auto rule = [&](int64_t dim) {
    const Tensor heads = shape(64, 2 * dim);
    return device().slow_path(
        kernel::GatedDelta{.q = heads, .k = heads, .v = heads, .b = shape(64, 2), .key_dim = dim, .out = heads});
  };
  const auto convolution = [&](int64_t taps) {
    return device().slow_path(
        kernel::CausalConv{.x = shape(64, 256), .weight = shape(1, 256 * taps), .y = shape(64, 256)});
  };
  const auto mamba = [&](int64_t dim) {
    const Tensor x = shape(64, 64 * dim);
    const Tensor keys = shape(64, 8 * kDim);
    return device().slow_path(
        kernel::SelectiveScan{.x = x, .b = keys, .c = keys, .dt = shape(64, 64), .state_dim = kDim, .out = x});
  };
  EXPECT_EQ(mamba(64) + mamba(80), "");
  EXPECT_TRUE(mamba(96).ends_with("heads of 64 or 80 and a state of 128, and this model has 96 and 128")) << mamba(96);
  EXPECT_EQ(rule(kDim), "");
  EXPECT_TRUE(rule(96).ends_with("need heads of 128, and this model's keys have 96 and its values 96")) << rule(96);
  EXPECT_EQ(convolution(4), "");
  EXPECT_NE(convolution(7).find("at most 4 taps"), std::string::npos);
}

}  // namespace
}  // namespace ferrule::testing
