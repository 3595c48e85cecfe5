#include <numeric>

#include "backend/rig.h"
#include "core/error.h"

namespace ferrule::testing {

using Function = kernel::Map::Function;

Outcomes twin(const kernel::Map& call, const Reader& read) {
  const Matrix as = read(call.a);
  Matrix bs = call.b ? read(call.b) : Matrix(1, 1);
  if (!call.b) bs[0][0] = 1;
  Outcome out("out", call.out);
  for (int64_t row = 0; row < call.out.rows; ++row) {
    for (int64_t col = 0; col < call.out.cols; ++col) {
      const double a = as[row % as.rows][col % as.cols];
      const double b = bs[row % bs.rows][col % bs.cols];
      const std::array values = {call.alpha * a + call.beta * b,
                                 call.alpha * a * b,
                                 call.alpha * a / b,
                                 std::max(a, call.beta * b),
                                 a >= call.beta * b ? 1.0 : 0.0,
                                 std::log(a),
                                 sigmoid(a),
                                 call.alpha * a * sigmoid(call.beta * b),
                                 std::isfinite(a) ? call.alpha * std::tanh(a / call.alpha) : kNan};
      const double value = values.at(static_cast<size_t>(call.function));
      const double size = call.function == Function::Sum ? std::abs(call.alpha * a) + std::abs(call.beta * b) : value;
      const double exponent = call.function == Function::Gated ? call.beta * b : a;
      const bool has_sigmoid = call.function == Function::Sigmoid || call.function == Function::Gated;
      out.set(row, col, value, std::abs(size) * exp_error(has_sigmoid ? exponent : 0));
    }
  }
  return {out};
}

Outcomes twin(const kernel::SumColumns& call, const Reader& read) {
  const Matrix x = read(call.x);
  Outcome sums("sums", call.sums);
  for (int64_t row = 0; row < x.rows; ++row) {
    const double size =
        std::accumulate(x[row], x[row + 1], 0.0, [](double sum, double v) { return sum + std::abs(v); });
    sums.set(row, 0, std::accumulate(x[row], x[row + 1], 0.0), size * sum_error(x.cols));
  }
  return {sums};
}

Outcomes twin(const kernel::Softmax& call, const Reader& read) {
  const Matrix x = read(call.x);
  Outcome out("out", call.out);
  for (int64_t row = 0; row < x.rows; ++row) {
    const LogSumExp divisor(x[row], x.cols);
    for (int64_t col = 0; col < x.cols; ++col) {
      const double share = std::exp(x[row][col] - divisor.value);
      out.set(row, col, share, share * (divisor.slack + exp_error(x[row][col])));
    }
  }
  return {out};
}

Outcomes twin(const kernel::MarkColumns& call, const Reader& read) {
  const Matrix columns = read(call.columns);
  Outcome out("out", call.out);
  for (int64_t i = 0; i < std::ssize(columns.values); ++i)
    out.set(i / columns.cols, static_cast<int64_t>(columns.values[i]), 1.0);
  return {out};
}

// The plain rule: a token's unit follows from its document, and its distance from that document's start.
Outcomes twin(const kernel::NumberUnits& call, const Reader& read) {
  const std::vector<double> ids = read(call.ids).values;
  const std::vector<double> positions = read(call.positions).values;
  std::vector<std::array<int64_t, 3>> names;
  for (int64_t token = 0; token < call.ids.cols; ++token) {
    const int64_t first = token - static_cast<int64_t>(positions[token]);
    int64_t start = token;
    while (start > first && ids[start - 1] != call.separator) --start;
    names.push_back({first, start, call.window > 0 ? (token - start) / call.window : 0});
  }
  Outcome units("units", call.units);
  for (int64_t token = 0, unit = 0; token < call.ids.cols; ++token) {
    unit = positions[token] == 0 ? token : unit + (names[token] == names[token - 1] ? 0 : 1);
    const bool dropped = call.whole_only && std::ranges::count(names, names[token]) < call.window;
    units.set(0, token, static_cast<double>(dropped ? -1 : unit));
  }
  return {units};
}

namespace {

TEST_P(KernelTest, Map) {
  constexpr int64_t kRows = 5;
  for (const int64_t cols : {1, 37}) {
    for (const Layout layout : kLayouts) {
      for (int index = 0; index <= static_cast<int>(Function::SoftCap); ++index) {
        SCOPED_TRACE(format_text("function {} on {} columns", index, cols));
        start_case(layout);
        const auto function = static_cast<Function>(index);
        const Tensor a = random(kRows, cols, 3);
        if (function == Function::Log) write(a, [](int64_t row, int64_t col) { return std::exp2(col % 7 - row) / 3; });
        const Tensor full = random(kRows, cols, 1, DType::F32);
        write(full, [](int64_t row, int64_t col) { return static_cast<double>(col % 5 - row) + 0.75; });
        for (const Tensor& b : {Tensor{}, full, full.row_range(1, 1), full.col_range(0, 1)})
          check(kernel::Map{function, a, b, output(kRows, cols), 1.5F, -0.5F});
        check(kernel::Map{function, a.row_range(0, 1), full, output(kRows, cols, DType::F32)});
        check(kernel::Map{function, a, full, a});
      }
    }
  }
}

TEST_P(KernelTest, SoftCapOfSmallLargeAndInfiniteValues) {
  start_case(Layout::Dense);
  const Tensor a = output(3, 1001);
  write(a, [](int64_t row, int64_t col) { return (row - 0.75) * std::exp2((static_cast<double>(col) - 500) / 40); });
  write(a, 2, 0, kInfinity);
  write(a, 2, 17, -kInfinity);
  write(a, 2, 1000, kNan);
  check(kernel::Map{Function::SoftCap, a, {}, output(a.rows, a.cols, DType::F32), 30});
}

TEST_P(KernelTest, SumsAndSoftmaxOfRows) {
  for (const int64_t cols : {1, 16, 45, 1000, 5003}) {
    for (const Layout layout : kLayouts) {
      start_case(layout);
      check(kernel::SumColumns{random(19, cols), output(19, 1, DType::F32)});
      check(kernel::Softmax{random(19, cols, 5, DType::F32), output(19, cols, DType::F32)});
    }
  }
}

TEST_P(KernelTest, MarkColumns) {
  start_case(Layout::Ragged);
  check(kernel::MarkColumns{integers({0, 36, 5, 4, 7, 7}, 3), output(3, 37, DType::F32)});
}

TEST_P(KernelTest, UnitsFollowThePlainRule) {
  constexpr int64_t kTokens = 96;
  for (uint64_t batch = 0; batch < 300; ++batch) {
    start_case(Layout::Dense);
    const Tensor ids = integers(std::vector<int32_t>(kTokens));
    const Tensor positions = integers(std::vector<int32_t>(kTokens));
    const auto draw = [&](uint64_t key) {
      write(ids, [&](int64_t, int64_t token) { return static_cast<double>(random_bits(key, token) % (2 + key % 19)); });
      write(positions, [&](int64_t, int64_t token) {
        int64_t start = token;
        while (start > 0 && random_bits(~key, start) % 29 != 0) --start;
        return static_cast<double>(token - start);
      });
    };
    draw(batch);
    const bool windows = batch % 4 == 0;
    check_again_after(kernel::NumberUnits{ids, positions, windows ? -1 : 0, static_cast<int32_t>(batch % 7), windows,
                                          integers(std::vector<int32_t>(kTokens))},
                      [&] { draw(batch + 1000); });
  }
}

}  // namespace
}  // namespace ferrule::testing
