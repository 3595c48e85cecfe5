#include <cstring>

#include "backend/rig.h"
#include "core/error.h"

namespace ferrule::testing {

Outcomes twin(const kernel::Zero& call, const Reader& /*read*/) { return {Outcome("out", call.out)}; }

Outcomes twin(const kernel::Copy& call, const Reader& read) {
  Outcome out("out", call.out);
  out.value = read(call.x);
  for (double& value : out.value.values) value = rounded(value, call.out.dtype);
  return {out};
}

Outcomes twin(const kernel::PackColumns& call, const Reader& read) {
  std::vector<int64_t> spread_cols;
  for (const auto& run : call.runs) {
    for (int64_t i = 0; i < run.count * run.width; ++i)
      spread_cols.push_back(run.first + i / run.width * run.step + i % run.width);
  }
  const Matrix source = read(call.inverse ? call.packed : call.spread);
  Outcome out = call.inverse ? Outcome("spread", call.spread) : Outcome("packed", call.packed);
  for (int64_t row = 0; row < source.rows; ++row) {
    for (int64_t col = 0; col < source.cols; ++col) {
      out.set(row, call.inverse ? spread_cols[col] : col, source[row][call.inverse ? col : spread_cols[col]]);
    }
  }
  return {out};
}

Outcomes twin(const kernel::Add& call, const Reader& read) {
  const Matrix a = read(call.a);
  const Matrix b = read(call.b);
  Outcome out("out", call.out);
  for (size_t i = 0; i < a.values.size(); ++i) out.value.values[i] = static_cast<float>(a.values[i] + b.values[i]);
  return {out};
}

Outcomes twin(const kernel::Dropout& call, const Reader& read) {
  const Matrix x = read(call.x);
  const Matrix keys = read(call.row_keys);
  Outcome out("out", call.out);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t col = 0; col < x.cols; ++col) {
      if (!kernel::dropout_keeps(static_cast<int32_t>(keys[0][row]), call.site, col, call.probability)) continue;
      const double value = x[row][col] / (1.0 - call.probability);
      out.set(row, col, value, kFormulaError * std::abs(value));
    }
  }
  return {out};
}

Outcomes twin(const kernel::GatherRows& call, const Reader& read) {
  if (call.quantized_table) return quantized_twin(call, read);
  const Matrix table = read(call.table);
  const Matrix indices = read(call.indices);
  Outcome out("out", call.out);
  for (int64_t row = 0; row < call.out.rows; ++row) {
    if (indices[0][row] >= 0) std::copy_n(table[static_cast<int64_t>(indices[0][row])], table.cols, out.value[row]);
  }
  return {out};
}

Outcomes twin(const kernel::ScatterAddRows& call, const Reader& read) {
  const Matrix x = read(call.x);
  const Matrix indices = read(call.indices);
  Outcome table("table", call.table);
  table.value = read(call.table);
  for (int64_t row = 0; row < x.rows; ++row) {
    const auto index = static_cast<int64_t>(indices[0][row]);
    for (int64_t col = 0; index >= 0 && col < x.cols; ++col) {
      table.slack[index][col] += kFormulaError * (std::abs(table.value[index][col]) + std::abs(x[row][col]));
      table.value[index][col] += x[row][col];
    }
  }
  return {table};
}

Outcomes twin(const kernel::MoveRows& call, const Reader& read) {
  const Matrix source = read(call.source);
  const Matrix source_rows = read(call.source_rows);
  const Matrix target_rows = read(call.target_rows);
  Outcomes outcomes;
  for (int64_t move = 0; move < source_rows.cols; ++move) {
    Outcome& row = outcomes.emplace_back("a row", call.target.row_range(static_cast<int64_t>(target_rows[0][move]), 1));
    std::copy_n(source[static_cast<int64_t>(source_rows[0][move])], source.cols, row.value[0]);
  }
  return outcomes;
}

Outcomes twin(const kernel::SumRows& call, const Reader& read) {
  const Matrix x = read(call.x);
  Outcome total("total", call.total);
  total.value = read(call.total);
  for (int64_t col = 0; col < x.cols; ++col) {
    double magnitude = std::abs(total.value[0][col]);
    for (int64_t row = 0; row < x.rows; ++row) {
      total.value[0][col] += x[row][col];
      magnitude += std::abs(x[row][col]);
    }
    total.slack[0][col] = sum_error(x.rows) * magnitude;
  }
  return {total};
}

namespace {

struct Size {
  int64_t rows;
  int64_t cols;
  Layout layout;
};

constexpr std::array<Size, 7> kSizes = {{{1, 1, Layout::Dense},
                                         {3, 7, Layout::Dense},
                                         {5, 16, Layout::Ragged},
                                         {9, 131, Layout::Ragged},
                                         {70, 576, Layout::Dense},
                                         {33, 1032, Layout::Padded},
                                         {1, 40003, Layout::Dense}}};

std::string describe(const Size& size) { return format_text("{} x {}", size.rows, size.cols); }

TEST_P(KernelTest, ZeroAndCopy) {
  for (const Size& size : kSizes) {
    SCOPED_TRACE(describe(size));
    start_case(size.layout);
    check(kernel::Zero{output(size.rows, size.cols)});
    const Tensor x = random(size.rows, size.cols);
    for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
      check(kernel::Copy{x, output(size.rows, size.cols, type)});
    }
  }
}

TEST_P(KernelTest, CopyKeepsWhatIsNotFinite) {
  start_case(Layout::Dense);
  const Tensor x = random(1, 40, 1, DType::F32);
  write(x, 0, 1, kNan);
  write(x, 0, 2, kInfinity);
  write(x, 0, 39, -kInfinity);
  write(x, 0, 3, 1e6);  // past float16's range
  const Tensor narrow = output(1, 40);
  check(kernel::Copy{x, narrow});
  check(kernel::Copy{narrow, output(1, 40, DType::F32)});
  // This NaN has all its bits set, so rounding it as an integer would wrap around.
  check(kernel::Copy{output(1, 40, DType::F32), narrow});
}

TEST_P(KernelTest, PackColumnsAndBack) {
  using Runs = kernel::PackColumns::Runs;
  // Odd pieces; heads of [query | gate] before keys and values; and [q | k | v | z] for each key head.
  for (const Runs& runs :
       {Runs{{{3, 1, 5, 4}, {0, 3, 5, 4}}}, Runs{{{0, 256, 4, 512}, {2048, 1024, 1, 0}, {256, 256, 4, 512}}},
        Runs{{{0, 16, 3, 96}, {16, 16, 3, 96}, {32, 32, 3, 96}, {64, 32, 3, 96}}}}) {
    int64_t cols = 0;
    for (const auto& pieces : runs) cols += pieces.count * pieces.width;
    for (const Layout layout : kLayouts) {
      start_case(layout);
      const int64_t rows = layout == Layout::Dense ? 1 : 13;
      check(kernel::PackColumns{random(rows, cols), runs, output(rows, cols)});
      check(kernel::PackColumns{output(rows, cols), runs, random(rows, cols), true});
    }
  }
}

TEST_P(KernelTest, Add) {
  for (const Size& size : kSizes) {
    SCOPED_TRACE(describe(size));
    start_case(size.layout);
    const Tensor a = random(size.rows, size.cols);
    const Tensor b = random(size.rows, size.cols);
    for (const Tensor& out : {output(size.rows, size.cols), a, b}) check(kernel::Add{a, b, out});
  }
}

TEST_P(KernelTest, Dropout) {
  for (const Size& size : kSizes) {
    SCOPED_TRACE(describe(size));
    start_case(size.layout);
    std::vector<int32_t> keys(size.rows);
    for (int64_t row = 0; row < size.rows; ++row) keys[row] = static_cast<int32_t>(random_bits(7, row));
    const Tensor x = random(size.rows, size.cols);
    check(kernel::Dropout{x, integers(keys), 3, 0.1F, output(size.rows, size.cols)});
    check(kernel::Dropout{x, integers(keys), 0xFFFFFFF0, 0.5F, x});
  }
}

TEST_P(KernelTest, GatherAndScatterRows) {
  for (const Size& size : kSizes) {
    SCOPED_TRACE(describe(size));
    start_case(size.layout);
    std::vector<int32_t> repeating(size.rows);
    std::vector<int32_t> distinct(size.rows);
    for (int64_t row = 0; row < size.rows; ++row) {
      repeating[row] = row % 5 == 2 ? -1 : static_cast<int32_t>(random_bits(3, row) % (size.rows / 3 + 1));
      distinct[row] = row % 5 == 2 ? -1 : static_cast<int32_t>(size.rows - row);
    }
    const Tensor table = random(size.rows + 1, size.cols);
    check(kernel::GatherRows{table, integers(repeating), output(size.rows, size.cols)});
    const Tensor x = random(size.rows, size.cols);
    check(kernel::ScatterAddRows{x, integers(distinct), table});
    check(kernel::ScatterAddRows{x, integers(repeating), random(size.rows + 1, size.cols, 1, DType::F32)});
  }
}

TEST_P(KernelTest, MoveRows) {
  for (const Layout layout : kLayouts) {
    for (const int64_t cols : {1, 37, 4096, 70001}) {
      SCOPED_TRACE(cols);
      start_case(layout);
      const Tensor table = random(5, cols);
      check(kernel::MoveRows{table, integers({4, 0, 4}), output(4, cols), integers({0, 3, 1})});
      check(kernel::MoveRows{table, integers({1, 3}), table, integers({2, 0})});
      const Tensor bytes = output(3, cols, DType::U8);
      write(bytes, [](int64_t row, int64_t col) { return random_bits(row, col) % 256; });
      check(kernel::MoveRows{bytes, integers({2}), output(2, cols, DType::U8), integers({1})});
    }
  }
}

// Random bits hold every kind of NaN, which a conversion would change.
TEST_P(KernelTest, MoveRowsToAndFromSharedMemory) {
  constexpr int64_t kCols = 40000;
  const size_t row_bytes = kCols * size_of(dtype());
  const DeviceMemory shared = device().allocate_shared(4 * row_bytes);
  const DeviceMemory own = device().allocate(3 * row_bytes);
  const DeviceMemory indices = device().allocate(8 * sizeof(int32_t));
  const Tensor host = {shared.get(), dtype(), 4, kCols, kCols};
  const Tensor cache = {own.get(), dtype(), 3, kCols, kCols};
  const Tensor rows = {indices.get(), DType::I32, 4, 2, 2};
  device().upload(rows, std::array<int32_t, 8>{0, 1, 2, 0, 0, 2, 2, 3}.data());
  for (size_t i = 0; i < 2 * row_bytes; ++i) host.data[i] = static_cast<std::byte>(random_bits(6, i));
  const std::vector<std::byte> before(host.data, host.address(2));

  const std::vector<Kernel> calls = {kernel::MoveRows{host, rows.row_range(0, 1), cache, rows.row_range(1, 1)},
                                     kernel::MoveRows{cache, rows.row_range(2, 1), host, rows.row_range(3, 1)}};
  device().run(calls, {});
  device().synchronize();
  for (int64_t row = 0; row < 4; ++row) {
    const size_t original = std::array{0, 1, 1, 0}.at(row);
    EXPECT_EQ(std::memcmp(host.address(row), &before[original * row_bytes], row_bytes), 0) << "row " << row;
  }
}

TEST_P(KernelTest, SumRows) {
  for (const Size& size : kSizes) {
    SCOPED_TRACE(describe(size));
    start_case(size.layout);
    check(kernel::SumRows{random(size.rows, size.cols), random(1, size.cols, 1, DType::F32)});
  }
  check(kernel::SumRows{random(3001, 24), random(1, 24, 1, DType::F32)});
  expect_scratch_grows_with(
      10000, [](int64_t rows) { return kernel::SumRows{shape(rows, 1024), shape(1, 1024, DType::F32)}; });
}

TEST_P(KernelTest, CallsTakeEffectInOrder) {
  start_case(Layout::Dense);
  const Tensor x = random(40, 64);
  const Tensor gate_up = output(40, 256);
  const Tensor hidden = output(40, 128);
  const Tensor update = output(40, 64);
  check_as_list({kernel::Matmul{.a = x, .b = random(256, 64, 0.1), .c = gate_up, .transpose_b = true},
                 kernel::Activate{gate_up, hidden},
                 kernel::Matmul{.a = hidden, .b = random(64, 128, 0.1), .c = update, .transpose_b = true},
                 kernel::Add{x, update, x}, kernel::Zero{update}});
}

}  // namespace
}  // namespace ferrule::testing
