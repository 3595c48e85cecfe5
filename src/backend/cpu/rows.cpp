#include <cstring>

#include "backend/cpu/kernels.h"
#include "backend/cpu/matmul/dequantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// table[indices[row]] += x[row] over some columns, row after row. Without indices all go to row 0.
void add_rows(const Tensor& x, const int32_t* indices, const Tensor& table, Range cols) {
  for (int64_t row = 0; row < x.rows; ++row) {
    const int64_t index = indices == nullptr ? 0 : indices[row];
    if (index < 0) continue;
    const Row source(x, row);
    const Row target(table, index);
    for (int64_t i = cols.first; i < cols.end; i += kLanes) target.add(i, source.load(i));
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(add_rows);

// Threads own columns, so each sum keeps the order of the rows.
void add_rows_by_columns(const Tensor& x, const int32_t* indices, const Tensor& table, const Team& team) {
  constexpr int64_t kColumnStep = 64;
  const int64_t parts = std::min<int64_t>(team.threads, ceil_div(x.cols, kColumnStep));
  team.for_each(parts, [&](int64_t part, int) {
    HWY_DYNAMIC_DISPATCH(add_rows)(x, indices, table, share(x.cols, parts, part, kColumnStep));
  });
}

}  // namespace

void run(const kernel::GatherRows& call, const Team& team) {
  const size_t bytes = call.out.cols * size_of(call.out.dtype);
  team.for_each_row(call.out.rows, call.out.cols, [&](int64_t row) {
    const int32_t index = call.indices.as<int32_t>()[row];
    if (index < 0) {
      std::memset(call.out.address(row), 0, bytes);
    } else if (call.quantized_table) {
      dequantize(call.quantized_table.row_range(index, 1), 0, call.out.row_range(row, 1));
    } else {
      std::memcpy(call.out.address(row), call.table.address(index), bytes);
    }
  });
}

void run(const kernel::ScatterAddRows& call, const Team& team) {
  add_rows_by_columns(call.x, call.indices.as<int32_t>(), call.table, team);
}

void run(const kernel::MoveRows& call, const Team& team) {
  const Tensor moves = {.rows = call.source_rows.cols, .cols = call.source.cols};
  team.for_each_range(moves, [&](int64_t move, int64_t first, int64_t end) {
    std::memcpy(call.target.address(call.target_rows.as<int32_t>()[move], first),
                call.source.address(call.source_rows.as<int32_t>()[move], first),
                (end - first) * size_of(call.source.dtype));
  });
}

void run(const kernel::SumRows& call, const Team& team) { add_rows_by_columns(call.x, nullptr, call.total, team); }

}  // namespace ferrule::cpu
#endif
