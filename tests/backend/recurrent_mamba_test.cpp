#include "backend/finite_differences.h"
#include "backend/recurrent_fixture.h"
#include "core/error.h"

namespace ferrule::testing {
namespace {

struct ScanShape {
  int64_t groups;
  int64_t heads;
  int64_t state_dim;
  int64_t head_dim;

  int64_t state_size() const { return heads * state_dim * head_dim; }
  std::string text() const {
    return format_text("{} groups of {}, {} heads of {}", groups, state_dim, heads, head_dim);
  }
};

constexpr ScanShape kPublished = {8, 64, 128, 64};
// Heads of the published sizes, which tuned kernels take, but few of them.
constexpr ScanShape kFewHeads = {1, 2, 128, 64};
constexpr ScanShape kWideHeads = {1, 2, 128, 80};
constexpr ScanShape kOddHeads = {2, 6, 7, 19};

class MambaTest : public SequencesTest {
 protected:
  // x, b and c lie side by side. The heads forget over about 10, 300 and 2 tokens.
  kernel::SelectiveScan scan(const kernel::Recurrence& sequences, const ScanShape& shape) {
    const int64_t tokens = sequences.positions.cols;
    const int64_t keys = shape.groups * shape.state_dim;
    const int64_t width = shape.heads * shape.head_dim;
    const Tensor xbc = random(tokens, width + 2 * keys, 0.5);
    const Tensor a_log = output(1, shape.heads, DType::F32);
    write(a_log, [](int64_t, int64_t head) { return std::array{-2.3, -5.7, -0.7}.at(head % 3); });
    return {sequences,
            xbc.col_range(0, width),
            xbc.col_range(width, keys),
            xbc.col_range(width + keys, keys),
            random(tokens, shape.heads, 1.5),
            a_log,
            random(1, shape.heads, 0.5, DType::F32),
            random(1, shape.heads, 3, DType::F32),
            shape.state_dim,
            output(tokens, width)};
  }

  kernel::SelectiveScanBackward backward_of(const kernel::SelectiveScan& forward, bool trains_vectors = true) {
    const int64_t tokens = forward.x.rows;
    const int64_t width = forward.x.cols;
    const int64_t keys = forward.b.cols;
    const Tensor dxbc = output(tokens, width + 2 * keys);
    const auto total = [&] { return trains_vectors ? random(1, forward.heads(), 1, DType::F32) : Tensor(); };
    return {forward,
            random(tokens, width, 0.5),
            dxbc.col_range(0, width),
            dxbc.col_range(width, keys),
            dxbc.col_range(width + keys, keys),
            output(tokens, forward.heads()),
            total(),
            total(),
            total()};
  }

  void check_both_ways(const kernel::SelectiveScan& forward) {
    check(forward);
    check(backward_of(forward));
  }

  kernel::GatedGroupNormBackward norm(int64_t rows, int64_t groups, int64_t size) {
    const int64_t cols = groups * size;
    return {{random(rows, cols), random(rows, cols + 8, 4).col_range(8, cols), random(1, cols), size, 1e-5F,
             output(rows, cols)},
            random(rows, cols),
            output(rows, cols),
            output(rows, cols),
            random(1, cols, 1, DType::F32)};
  }
};

INSTANTIATE_TEST_SUITE_P(On, MambaTest, ::testing::ValuesIn(platforms()), ::testing::PrintToStringParamName());

TEST_P(MambaTest, ScanOnPackedSequences) {
  struct Case {
    Lengths lengths;
    ScanShape shape;
    Layout layout;
  };
  for (const auto& [lengths, shape, layout] : {Case{{1}, {1, 1, 1, 1}, Layout::Dense},
                                               {{3, 1, 33, 70}, kOddHeads, Layout::Ragged},
                                               {{31, 32, 130}, {1, 11, 16, 8}, Layout::Dense},
                                               {{2, 35}, {1, 1, 256, 256}, Layout::Dense},
                                               {{35, 2}, {1, 1, 128, 64}, Layout::Ragged},
                                               {{1, 2, 63, 64, 65, 129}, kFewHeads, Layout::Padded},
                                               {{64, 130, 7}, kWideHeads, Layout::Dense},
                                               {{1100}, {1, 2, 24, 16}, Layout::Dense}}) {
    SCOPED_TRACE(shape.text());
    start_case(layout);
    check_both_ways(scan(packed(lengths), shape));
  }
}

TEST_P(MambaTest, ScanAtThePublishedSize) {
  start_case(Layout::Dense);
  const kernel::SelectiveScan forward =
      scan(packed(dtype() == DType::BF16 ? Lengths{66, 3} : Lengths{5, 3}), kPublished);
  check(forward);
  check(backward_of(forward, /*trains_vectors=*/false));
  start_case(Layout::Dense);
  check(scan(with_states({{9, 1, 1, 1}, {3, 1, 0, 2}}, kPublished.state_size()), kPublished));
}

TEST_P(MambaTest, ScanOverManyChunks) {
  start_case(Layout::Dense);
  const kernel::SelectiveScan forward = scan(packed({530}), {1, 1, 128, 64});
  fill(forward.a_log, -5);
  check_both_ways(forward);
}

TEST_P(MambaTest, ScanGoesOnFromStates) {
  for (const auto& turns : {kPrefill, kDecode}) {
    for (const auto& [shape, layout] :
         {std::pair{kOddHeads, Layout::Ragged}, {kFewHeads, Layout::Padded}, {kWideHeads, Layout::Dense}}) {
      SCOPED_TRACE(format_text("{}, {} sequences", shape.text(), turns.size()));
      start_case(layout);
      const kernel::SelectiveScan call = scan(with_states(turns, shape.state_size()), shape);
      check(call);
      check(call);
    }
  }
  start_case(Layout::Dense);
  check(scan(with_states(kDecode, 256 * 256), {1, 1, 256, 256}));
}

// A chunked form that divides by decays overflows here: a chunk decays by far more than float32's range.
TEST_P(MambaTest, ScanWithStrongAndWeakDecay) {
  for (const ScanShape& shape : {ScanShape{1, 4, 16, 24}, ScanShape{2, 4, 128, 64}}) {
    SCOPED_TRACE(shape.text());
    const auto vary_decay = [&](const kernel::SelectiveScan& call) {
      write(call.a_log, [](int64_t, int64_t head) { return std::array{2.77, -12.0, 1.0, 0.0}.at(head); });
      write(call.dt_bias, [](int64_t, int64_t head) { return std::array{6, 0, 0, -25}.at(head); });
      // This head forgets nothing for some tokens, and then everything.
      write(call.dt.col_range(2, 1), [](int64_t row, int64_t) { return row % 23 == 5 ? 100 : -9; });
      return call;
    };
    start_case(Layout::Dense);
    check_both_ways(vary_decay(scan(packed({100}), shape)));
    check(vary_decay(scan(with_states({{3, 70, 0, 0}, {3, 1, 1, 1}}, shape.state_size()), shape)));
  }
}

// Where nothing is written, a state that passed through a 16-bit type would show.
TEST_P(MambaTest, ScanKeepsItsStateInFloat32) {
  start_case(Layout::Dense);
  const kernel::SelectiveScan call = scan(with_states({{64, 130, 0, 1}}, kFewHeads.state_size()), kFewHeads);
  fill(call.x, 0);
  fill(call.a_log, -7);
  check(call);
}

TEST_P(MambaTest, PaddingMayShareASlot) {
  start_case(Layout::Dense);
  const std::vector<Turn> turns = {{4, 1, 1, 1}, {0, 1, 0, 0}, {0, 1, 0, 0}, {0, 1, 0, 0}};
  const kernel::SelectiveScan call = scan(with_states(turns, kFewHeads.state_size()), kFewHeads);
  for (const Tensor& input : {call.x, call.b, call.c, call.dt}) fill(input.row_range(1, 3), 0.5);
  check(call);
}

TEST_P(MambaTest, PackedSequencesNeverSeeEachOther) {
  for (const ScanShape& shape : {kOddHeads, kFewHeads}) {
    start_case(Layout::Dense);
    const kernel::SelectiveScan forward = scan(packed({37, 9, 40}), shape);
    const kernel::SelectiveScanBackward backward = backward_of(forward, /*trains_vectors=*/false);
    const auto outer_results = [&] {
      run(forward);
      run(backward);
      std::vector<std::vector<double>> results;
      for (const Tensor& result : {forward.out, backward.dx, backward.db, backward.dc, backward.ddt}) {
        results.push_back(read(result.row_range(0, 37)).values);
        results.push_back(read(result.row_range(46, 40)).values);
      }
      return results;
    };
    const auto before = outer_results();
    for (const Tensor& input : {forward.x, forward.b, forward.c, forward.dt, backward.dout})
      fill(input.row_range(37, 9), 1);
    EXPECT_TRUE(outer_results() == before) << shape.text();
  }
}

TEST_P(MambaTest, OneGraphServesAnyMixOfSequences) {
  start_case(Layout::Dense);
  const kernel::SelectiveScan forward = scan(packed({80}), kFewHeads);
  const auto repack = [&](const Lengths& lengths) {
    const std::vector<int32_t> positions = positions_of(lengths);
    write(forward.sequences.positions, [&](int64_t, int64_t row) { return positions[row]; });
  };
  check_again_after(forward, [&] { repack(Lengths(80, 1)); });
  check_again_after(backward_of(forward), [&] { repack({65, 15}); });

  const kernel::SelectiveScan step = scan(with_states({{3, 1, 0, 0}, {8, 1, 1, 1}}, kFewHeads.state_size()), kFewHeads);
  check_again_after(step, [&] {
    write(step.sequences.positions, 0, 0, 0);
    write(step.sequences.sources, 0, 0, 5);
    write(step.sequences.targets, 0, 1, 2);
  });
}

TEST_P(MambaTest, ResultsRepeatWithAnyThreads) {
  start_case(Layout::Dense);
  const ScanShape shape = {2, 8, 32, 16};
  const kernel::SelectiveScan forward = scan(packed({70, 1, 9}), shape);
  const std::vector<Kernel> calls = {forward, backward_of(forward), norm(80, 2, 64),
                                     scan(with_states(kPrefill, shape.state_size()), shape)};
  expect_same_bits(calls, calls);
  check_as_list(calls);
}

TEST_P(MambaTest, ScratchGrowsWithTokens) {
  const auto forward = [](int64_t tokens) {
    const Tensor x = shape(tokens, 4096);
    const Tensor keys = shape(tokens, 1024);
    const Tensor heads = shape(1, 64, DType::F32);
    return kernel::SelectiveScan{
        {shape(1, tokens, DType::I32)}, x, keys, keys, shape(tokens, 64), heads, heads, heads, 128, x};
  };
  expect_scratch_grows_with(20000, forward);
  expect_scratch_grows_with(20000, [&](int64_t tokens) {
    const kernel::SelectiveScan call = forward(tokens);
    return kernel::SelectiveScanBackward{call,    call.x,     call.x,       call.b,   call.c,
                                         call.dt, call.a_log, call.dt_bias, call.skip};
  });
}

TEST_P(MambaTest, GatedGroupNormForwardAndBackward) {
  for (const auto& [rows, groups, size, layout] : {std::tuple{1, 1, 1, Layout::Dense},
                                                   {5, 3, 37, Layout::Ragged},
                                                   {3, 2, 12, Layout::Dense},
                                                   {300, 2, 40, Layout::Padded},
                                                   {4, 8, 512, Layout::Dense},
                                                   {3, 2, 1280, Layout::Ragged},
                                                   {2, 1, 5120, Layout::Dense}}) {
    SCOPED_TRACE(format_text("{} rows of {} groups of {}", rows, groups, size));
    start_case(layout);
    kernel::GatedGroupNormBackward backward = norm(rows, groups, size);
    check(backward.forward);
    check(backward);
    backward.dweight = {};
    check(backward);
  }
}

TEST_P(MambaTest, BackwardTwinsMatchFiniteDifferences) {
  start_case(Layout::Dense);
  const kernel::SelectiveScanBackward call = backward_of(scan(packed({6, 1, 3}), {2, 4, 3, 2}));
  const kernel::GatedGroupNormBackward gated = norm(3, 2, 5);
  for (const Tensor& total : {call.da_log, call.ddt_bias, call.dskip, gated.dweight}) fill(total, 0);
  const kernel::SelectiveScan& in = call.forward;
  expect_twins_agree(call, call.dout,
                     {{in.x, call.dx},
                      {in.b, call.db},
                      {in.c, call.dc},
                      {in.dt, call.ddt},
                      {in.a_log, call.da_log},
                      {in.dt_bias, call.ddt_bias},
                      {in.skip, call.dskip}},
                     reader());
  expect_twins_agree(
      gated, gated.dy,
      {{gated.forward.x, gated.dx}, {gated.forward.gate, gated.dgate}, {gated.forward.weight, gated.dweight}},
      reader());
}

}  // namespace
}  // namespace ferrule::testing
