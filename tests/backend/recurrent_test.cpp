#include "backend/finite_differences.h"
#include "backend/recurrent_fixture.h"
#include "core/error.h"

namespace ferrule::testing {
namespace {

struct DeltaShape {
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;

  int64_t state_size() const { return value_heads * key_dim * value_dim; }
  std::string text() const {
    return format_text("{} x {} keys, {} x {} values", key_heads, key_dim, value_heads, value_dim);
  }
};

constexpr DeltaShape kPublished = {16, 32, 128, 128};
// Heads of the published size, which tuned kernels take, but few of them.
constexpr DeltaShape kFewHeads = {1, 2, 128, 128};

class RecurrentTest : public SequencesTest {
 protected:
  // x is some columns of a wider tensor, as in a model.
  kernel::CausalConv conv(const kernel::Recurrence& sequences, int64_t channels, int64_t taps) {
    const int64_t tokens = sequences.positions.cols;
    return {sequences, random(tokens, channels + 16).col_range(8, channels), random(1, channels * taps, 0.7),
            output(tokens, channels)};
  }

  // q, k and v lie side by side, as do b and a. The heads forget over about 10, 300 and 2 tokens.
  kernel::GatedDelta delta(const kernel::Recurrence& sequences, const DeltaShape& shape) {
    const int64_t tokens = sequences.positions.cols;
    const int64_t keys = shape.key_heads * shape.key_dim;
    const int64_t values = shape.value_heads * shape.value_dim;
    const Tensor qkv = random(tokens, 2 * keys + values);
    const Tensor ba = random(tokens, 2 * shape.value_heads, 1.5);
    const Tensor a_log = output(1, shape.value_heads, DType::F32);
    write(a_log, [](int64_t, int64_t head) { return std::array{-2.3, -5.7, -0.7}.at(head % 3); });
    return {sequences,
            qkv.col_range(0, keys),
            qkv.col_range(keys, keys),
            qkv.col_range(2 * keys, values),
            ba.col_range(0, shape.value_heads),
            ba.col_range(shape.value_heads, shape.value_heads),
            a_log,
            random(1, shape.value_heads, 0.5, DType::F32),
            shape.key_dim,
            output(tokens, values)};
  }

  kernel::GatedDeltaBackward backward_of(const kernel::GatedDelta& forward, bool trains_decay = true) {
    const int64_t tokens = forward.q.rows;
    const int64_t keys = forward.q.cols;
    const int64_t heads = forward.value_heads();
    const Tensor dqkv = output(tokens, 2 * keys + forward.v.cols);
    const Tensor dba = output(tokens, 2 * heads);
    const auto total = [&] { return trains_decay ? random(1, heads, 1, DType::F32) : Tensor(); };
    return {forward,
            random(tokens, forward.v.cols),
            dqkv.col_range(0, keys),
            dqkv.col_range(keys, keys),
            dqkv.col_range(2 * keys, forward.v.cols),
            dba.col_range(0, heads),
            dba.col_range(heads, heads),
            total(),
            total()};
  }

  // Errors in da may add up over the tokens, which makes the twin's slack for these sums wide. They are far closer to
  // the sums of the device's own da.
  void check_both_ways(const kernel::GatedDelta& forward) {
    check(forward);
    const kernel::GatedDeltaBackward call = backward_of(forward);
    const std::array before = {read(call.ddt_bias), read(call.da_log)};
    check(call);
    const std::array after = {read(call.ddt_bias), read(call.da_log)};
    const Matrix da = read(call.da);
    const Matrix a = read(forward.a);
    const Matrix dt_bias = read(forward.dt_bias);
    for (const size_t is_a_log : {0, 1}) {
      for (int64_t head = 0; head < da.cols; ++head) {
        double sum = before[is_a_log][0][head];
        double slack = sum_error(da.rows) * std::abs(sum);
        for (int64_t row = 0; row < da.rows; ++row) {
          const double step = a[row][head] + dt_bias[0][head];
          const double factor = is_a_log != 0 ? std::log1p(std::exp(step)) / sigmoid(step) : 1;
          sum += factor * da[row][head];
          slack += factor * ((roundoff(dtype()) + sum_error(da.rows) + 2 * exp_error(step)) * std::abs(da[row][head]) +
                             underflow(dtype()));
        }
        EXPECT_NEAR(after[is_a_log][0][head], sum, slack) << (is_a_log != 0 ? "da_log " : "ddt_bias ") << head;
      }
    }
  }
};

INSTANTIATE_TEST_SUITE_P(On, RecurrentTest, ::testing::ValuesIn(platforms()), ::testing::PrintToStringParamName());

TEST_P(RecurrentTest, CausalConvOnPackedSequences) {
  struct Case {
    Lengths lengths;
    int64_t channels;
    int64_t taps;
    Layout layout;
  };
  for (const auto& [lengths, channels, taps, layout] : {Case{{1}, 1, 2, Layout::Dense},
                                                        {{1, 2, 3, 4, 9, 1}, 37, 4, Layout::Ragged},
                                                        {{7, 8, 9, 1, 30}, 72, 8, Layout::Padded},
                                                        {{2, 70}, 5, 3, Layout::Ragged},
                                                        {{1, 2, 63, 64, 65, 300}, 328, 4, Layout::Padded},
                                                        {{3, 14}, 8192, 4, Layout::Dense}}) {
    SCOPED_TRACE(format_text("{} channels, {} taps", channels, taps));
    start_case(layout);
    const kernel::CausalConv forward = conv(packed(lengths), channels, taps);
    const int64_t tokens = forward.x.rows;
    check(forward);
    const Tensor dy = random(tokens, channels);
    const Tensor dx = output(tokens, channels);
    check(kernel::CausalConvBackward{forward, dy, dx});
    check(kernel::CausalConvBackward{forward, dy, dx, random(1, channels * taps, 1, DType::F32)});
  }
}

TEST_P(RecurrentTest, CausalConvGoesOnFromStates) {
  for (const auto& turns : {kPrefill, kDecode}) {
    for (const auto& [channels, taps, layout] :
         {std::tuple{3, 2, Layout::Dense}, {37, 8, Layout::Ragged}, {328, 4, Layout::Padded}}) {
      SCOPED_TRACE(format_text("{} channels, {} taps, {} sequences", channels, taps, turns.size()));
      start_case(layout);
      const kernel::CausalConv call = conv(with_states(turns, (taps - 1) * channels), channels, taps);
      check(call);
      check(call);
    }
  }
  start_case(Layout::Dense);
  check(conv(with_states(kDecode, 3 * 8192), 8192, 4));
}

TEST_P(RecurrentTest, CausalConvWithABiasOrWithoutActivation) {
  for (const auto& [silu, has_bias] : {std::pair{true, true}, {false, true}, {false, false}}) {
    for (const auto& [channels, taps, layout] :
         {std::tuple{37, 5, Layout::Ragged}, {328, 4, Layout::Padded}, {520, 3, Layout::Dense}}) {
      SCOPED_TRACE(format_text("{} channels, {} taps, silu {}, bias {}", channels, taps, silu, has_bias));
      start_case(layout);
      kernel::CausalConv call = conv(packed({1, 2, 40, 17}), channels, taps);
      call.silu = silu;
      if (has_bias) call.bias = random(1, channels);
      check(call);
      kernel::CausalConvBackward backward{call, random(60, channels), output(60, channels)};
      check(backward);
      backward.dweight = random(1, channels * taps, 1, DType::F32);
      if (has_bias) backward.dbias = random(1, channels, 1, DType::F32);
      check(backward);
      for (const auto& turns : {kPrefill, kDecode}) {
        kernel::CausalConv onward = conv(with_states(turns, (taps - 1) * channels), channels, taps);
        onward.silu = silu;
        onward.bias = call.bias;
        check(onward);
      }
    }
  }
}

TEST_P(RecurrentTest, GatedDeltaOnPackedSequences) {
  struct Case {
    Lengths lengths;
    DeltaShape shape;
    Layout layout;
  };
  for (const auto& [lengths, shape, layout] : {Case{{1}, {1, 1, 1, 1}, Layout::Dense},
                                               {{3, 1, 33, 70}, {2, 6, 7, 19}, Layout::Ragged},
                                               {{31, 32, 130}, {3, 3, 16, 8}, Layout::Dense},
                                               {{66, 5}, {1, 2, 64, 80}, Layout::Padded},
                                               {{2, 35}, {1, 1, 256, 256}, Layout::Dense},
                                               {{35, 2}, {1, 1, 128, 128}, Layout::Ragged},
                                               {{1, 2, 63, 64, 65, 129}, kFewHeads, Layout::Padded},
                                               {{1100}, {1, 2, 24, 16}, Layout::Dense}}) {
    SCOPED_TRACE(shape.text());
    start_case(layout);
    check_both_ways(delta(packed(lengths), shape));
  }
}

TEST_P(RecurrentTest, GatedDeltaAtThePublishedSize) {
  start_case(Layout::Dense);
  const kernel::GatedDelta forward = delta(packed(dtype() == DType::BF16 ? Lengths{66, 3} : Lengths{5, 3}), kPublished);
  check(forward);
  check(backward_of(forward, /*trains_decay=*/false));
  start_case(Layout::Dense);
  check(delta(with_states({{9, 1, 1, 1}, {3, 1, 0, 2}}, kPublished.state_size()), kPublished));
}

TEST_P(RecurrentTest, GatedDeltaOverManyChunks) {
  start_case(Layout::Dense);
  const kernel::GatedDelta forward = delta(packed({530}), {1, 1, 128, 128});
  fill(forward.a_log, -5);
  check_both_ways(forward);
}

TEST_P(RecurrentTest, GatedDeltaGoesOnFromStates) {
  for (const auto& turns : {kPrefill, kDecode}) {
    for (const auto& [shape, layout] : {std::pair{DeltaShape{2, 6, 7, 19}, Layout::Ragged},
                                        {{2, 2, 16, 32}, Layout::Dense},
                                        {kFewHeads, Layout::Padded}}) {
      SCOPED_TRACE(format_text("{}, {} sequences", shape.text(), turns.size()));
      start_case(layout);
      const kernel::GatedDelta call = delta(with_states(turns, shape.state_size()), shape);
      check(call);
      check(call);
    }
  }
  start_case(Layout::Dense);
  check(delta(with_states(kDecode, 256 * 256), {1, 1, 256, 256}));
}

// A chunked form that divides by decays overflows here: a chunk decays by far more than float32's range.
TEST_P(RecurrentTest, GatedDeltaWithStrongAndWeakDecay) {
  for (const DeltaShape& shape : {DeltaShape{1, 4, 16, 24}, DeltaShape{1, 4, 128, 128}}) {
    SCOPED_TRACE(shape.text());
    const auto vary_decay = [&](const kernel::GatedDelta& call) {
      write(call.a_log, [](int64_t, int64_t head) { return std::array{2.77, -12.0, 1.0, 0.0}.at(head); });
      write(call.dt_bias, [](int64_t, int64_t head) { return std::array{6, 0, 0, -25}.at(head); });
      // This head forgets nothing for some tokens, and then everything.
      write(call.a.col_range(2, 1), [](int64_t row, int64_t) { return row % 23 == 5 ? 100 : -9; });
      return call;
    };
    start_case(Layout::Dense);
    check_both_ways(vary_decay(delta(packed({100}), shape)));
    check(vary_decay(delta(with_states({{3, 70, 0, 0}, {3, 1, 1, 1}}, shape.state_size()), shape)));
    check(vary_decay(delta(with_states(kDecode, shape.state_size()), shape)));
  }
}

// With equal keys, full writes and no decay, the triangular system is all ones. Its powers grow to 10^18, so a form
// that inverts it by a series of them fails.
TEST_P(RecurrentTest, GatedDeltaWithRepeatedKeys) {
  for (const DeltaShape& shape : {DeltaShape{1, 2, 16, 24}, kFewHeads}) {
    for (const int64_t distinct : {1, 3}) {
      SCOPED_TRACE(format_text("{}, {} distinct keys", shape.text(), distinct));
      start_case(Layout::Dense);
      const kernel::GatedDelta call = delta(packed({90}), shape);
      const Matrix keys = read(call.k);
      write(call.k, [&](int64_t row, int64_t col) { return keys[row % distinct][col]; });
      fill(call.a_log, -9);
      fill(call.b.col_range(0, 1), 12);
      check_both_ways(call);
    }
  }
}

TEST_P(RecurrentTest, GatedDeltaWithZeroAndLargeHeads) {
  for (const DeltaShape& shape : {DeltaShape{1, 2, 16, 24}, kFewHeads}) {
    start_case(Layout::Dense);
    const kernel::GatedDelta call = delta(packed({40}), shape);
    for (const auto& [heads, period] : {std::pair{call.q, 5}, {call.k, 7}}) {
      const Matrix values = read(heads);
      write(heads, [&](int64_t row, int64_t col) {
        return values[row][col] * std::array{0.0, 1e-3, 100.0, 1.0}.at(row % period % 4);
      });
    }
    check_both_ways(call);
  }
}

// Where nothing is written, a state that passed through a 16-bit type would show.
TEST_P(RecurrentTest, GatedDeltaKeepsItsStateInFloat32) {
  start_case(Layout::Dense);
  const kernel::GatedDelta call = delta(with_states({{64, 130, 0, 1}}, kFewHeads.state_size()), kFewHeads);
  fill(call.b, -30);
  fill(call.a_log, -7);
  check(call);
}

TEST_P(RecurrentTest, PaddingMayShareASlot) {
  const std::vector<Turn> turns = {{4, 1, 1, 1}, {0, 1, 0, 0}, {0, 1, 0, 0}, {0, 1, 0, 0}};
  start_case(Layout::Dense);
  const kernel::CausalConv convolution = conv(with_states(turns, 3 * 64), 64, 4);
  const kernel::GatedDelta rule = delta(with_states(turns, kFewHeads.state_size()), kFewHeads);
  // Padding tokens are all alike, so a second run leaves the same bits in their slot.
  for (const Tensor& input : {convolution.x, rule.q, rule.k, rule.v, rule.b, rule.a}) fill(input.row_range(1, 3), 0.5);
  check(convolution);
  check(rule);
}

TEST_P(RecurrentTest, PackedSequencesNeverSeeEachOther) {
  for (const DeltaShape& shape : {DeltaShape{1, 2, 7, 19}, kFewHeads}) {
    start_case(Layout::Dense);
    const kernel::Recurrence sequences = packed({37, 9, 40});
    const kernel::CausalConv convolution = conv(sequences, 64, 4);
    const kernel::CausalConvBackward dconvolution = {convolution, random(86, 64), output(86, 64)};
    const kernel::GatedDelta rule = delta(sequences, shape);
    const kernel::GatedDeltaBackward drule = backward_of(rule, /*trains_decay=*/false);
    const auto outer_results = [&] {
      for (const Kernel& call : std::vector<Kernel>{convolution, dconvolution, rule, drule}) run(call);
      std::vector<std::vector<double>> results;
      for (const Tensor& result :
           {convolution.y, dconvolution.dx, rule.out, drule.dq, drule.dk, drule.dv, drule.db, drule.da}) {
        results.push_back(read(result.row_range(0, 37)).values);
        results.push_back(read(result.row_range(46, 40)).values);
      }
      return results;
    };
    const auto before = outer_results();
    for (const Tensor& input : {convolution.x, dconvolution.dy, rule.q, rule.k, rule.v, rule.b, rule.a, drule.dout}) {
      fill(input.row_range(37, 9), 3);
    }
    EXPECT_TRUE(outer_results() == before) << shape.text();
  }
}

TEST_P(RecurrentTest, OneGraphServesAnyMixOfSequences) {
  start_case(Layout::Dense);
  const kernel::Recurrence sequences = packed({80});
  const auto repack = [&](const Lengths& lengths) {
    const std::vector<int32_t> positions = positions_of(lengths);
    write(sequences.positions, [&](int64_t, int64_t row) { return positions[row]; });
  };
  const kernel::CausalConv convolution = conv(sequences, 64, 4);
  const kernel::GatedDelta rule = delta(sequences, {1, 1, 128, 128});
  check_again_after(convolution, [&] { repack({1, 66, 13}); });
  check_again_after(kernel::CausalConvBackward{convolution, random(80, 64), output(80, 64)}, [&] { repack({80}); });
  check_again_after(rule, [&] { repack(Lengths(80, 1)); });
  check_again_after(backward_of(rule), [&] {
    repack({65, 15});
    run(rule);
  });

  const kernel::GatedDelta step = delta(with_states({{3, 1, 0, 0}, {8, 1, 1, 1}}, kFewHeads.state_size()), kFewHeads);
  check_again_after(step, [&] {
    write(step.sequences.positions, 0, 0, 0);
    write(step.sequences.sources, 0, 0, 5);
    write(step.sequences.targets, 0, 1, 2);
  });
}

TEST_P(RecurrentTest, ResultsRepeatWithAnyThreads) {
  start_case(Layout::Dense);
  const DeltaShape shape = {2, 4, 32, 16};
  const kernel::Recurrence sequences = packed({70, 1, 9});
  const kernel::CausalConv convolution = conv(sequences, 200, 4);
  const kernel::GatedDelta rule = delta(sequences, shape);
  const std::vector<Kernel> calls = {
      convolution,
      kernel::CausalConvBackward{convolution, random(80, 200), output(80, 200), random(1, 800, 1, DType::F32)}, rule,
      backward_of(rule), delta(with_states(kPrefill, shape.state_size()), shape)};
  expect_same_bits(calls, calls);
  check_as_list(calls);
}

TEST_P(RecurrentTest, ScratchGrowsWithTokens) {
  const auto rule = [](int64_t tokens) {
    const Tensor keys = shape(tokens, 2048);
    const Tensor values = shape(tokens, 4096);
    const Tensor gates = shape(tokens, 32);
    const Tensor heads = shape(1, 32, DType::F32);
    return kernel::GatedDelta{
        {shape(1, tokens, DType::I32)}, keys, keys, values, gates, gates, heads, heads, 128, values};
  };
  expect_scratch_grows_with(20000, rule);
  expect_scratch_grows_with(20000, [&](int64_t tokens) {
    const kernel::GatedDelta call = rule(tokens);
    return kernel::GatedDeltaBackward{call, call.v, call.q, call.k, call.v, call.b, call.a, call.a_log, call.dt_bias};
  });
  expect_scratch_grows_with(20000, [](int64_t tokens) {
    const Tensor x = shape(tokens, 8192);
    const kernel::CausalConv forward = {{shape(1, tokens, DType::I32)}, x, shape(1, 4 * 8192), x};
    return kernel::CausalConvBackward{forward, x, x, shape(1, 4 * 8192, DType::F32)};
  });
}

TEST_P(RecurrentTest, BackwardTwinsMatchFiniteDifferences) {
  start_case(Layout::Dense);
  const kernel::Recurrence sequences = packed({6, 1, 3});
  kernel::CausalConvBackward convolution = {conv(sequences, 3, 4), random(10, 3), output(10, 3),
                                            output(1, 12, DType::F32), output(1, 3, DType::F32)};
  convolution.forward.bias = random(1, 3);
  const kernel::GatedDeltaBackward rule = backward_of(delta(sequences, {2, 4, 3, 2}));
  for (const Tensor& total : {convolution.dweight, convolution.dbias, rule.da_log, rule.ddt_bias}) fill(total, 0);
  for (const bool silu : {true, false}) {
    convolution.forward.silu = silu;
    expect_twins_agree(convolution, convolution.dy,
                       {{convolution.forward.x, convolution.dx},
                        {convolution.forward.weight, convolution.dweight},
                        {convolution.forward.bias, convolution.dbias}},
                       reader());
  }
  const kernel::GatedDelta& in = rule.forward;
  expect_twins_agree(rule, rule.dout,
                     {{in.q, rule.dq},
                      {in.k, rule.dk},
                      {in.v, rule.dv},
                      {in.b, rule.db},
                      {in.a, rule.da},
                      {in.a_log, rule.da_log},
                      {in.dt_bias, rule.ddt_bias}},
                     reader());
}

}  // namespace
}  // namespace ferrule::testing
