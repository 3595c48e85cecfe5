// All experts share one parallel loop, whose tasks run ordinary products by themselves. How an expert's rows are cut
// depends on their number alone, so its results do not depend on the threads, or on which other experts a call has.
#include <cstring>

#include "backend/cpu/kernels.h"

namespace ferrule::cpu {
namespace {

// Enough rows to pay for packing the weights.
constexpr int64_t kBlockRows = 384;
constexpr int64_t kColStep = 32;
// Reading an expert takes about as long as multiplying this many rows with it.
constexpr int64_t kReadingCost = 4;

// Calls visit(rows) for nearly equal blocks of an expert's sorted rows.
template <class Visit>
void for_each_block(const Tensor& offsets, int64_t expert, const Visit& visit) {
  const int64_t first = offsets.as<int32_t>()[expert];
  const int64_t count = offsets.as<int32_t>()[expert + 1] - first;
  const int64_t blocks = ceil_div(count, kBlockRows);
  for (int64_t block = 0; block < blocks; ++block) {
    const Range rows = share(count, blocks, block);
    visit(Range{first + rows.first, first + rows.end});
  }
}

// Room for a block of an operand's rows, if they come through indices.
struct Gathered {
  Gathered(Carver& carver, const Tensor& source, const Tensor& indices)
      : room(carver.take(source.dtype, indices ? std::min(kBlockRows, indices.cols) : 0, source.cols)) {}

  Tensor rows_of(const Tensor& source, const Tensor& indices, Range rows) const {
    if (!indices) return source.row_range(rows.first, rows.size());
    for (int64_t i = 0; i < rows.size(); ++i) {
      std::memcpy(room.address(i), source.address(indices.as<int32_t>()[rows.first + i]), room.row_range(i, 1).bytes());
    }
    return room.row_range(0, rows.size());
  }

  Tensor room;
};

// Quantized planes cannot be cut along their rows.
int64_t col_step(const kernel::GroupedMatmul& call) {
  return call.transpose_b || !call.b.format.quantized() ? kColStep : call.c.cols;
}

struct Expert {
  int64_t index;
  int64_t slot;  // of its weights
};

kernel::Matmul product_of(const kernel::GroupedMatmul& call, Expert expert, const Tensor& a, int64_t first_row,
                          Range cols) {
  WeightMatrix b = call.b.row_range(expert.slot * call.expert_rows, call.expert_rows);
  if (call.transpose_b) {
    b = b.row_range(cols.first, cols.size());
  } else if (!b.format.quantized()) {
    b = unquantized(b.codes.col_range(cols.first, cols.size()));
  }
  const bool quantized = b.format.quantized();
  return {.a = a,
          .b = quantized ? Tensor() : b.codes,
          .c = call.c.row_range(first_row, a.rows).col_range(cols.first, cols.size()),
          .transpose_b = call.transpose_b,
          .accumulate = call.accumulate,
          .alpha = call.alpha,
          .bias = call.bias ? call.bias.row_range(expert.index, 1).col_range(cols.first, cols.size()) : Tensor(),
          .quantized_b = quantized ? b : WeightMatrix(),
          .may_quantize_a = quantized && call.may_quantize_a};
}

kernel::Matmul product_of(const kernel::GroupedOuterProduct& call, int64_t expert, const Tensor& x, int64_t first_row) {
  return {.a = call.dy.row_range(first_row, x.rows),
          .b = x,
          .c = call.dw.row_range(expert * call.dy.cols, call.dy.cols),
          .transpose_a = true,
          .accumulate = true,
          .alpha = call.alpha};
}

// All steps of columns of all blocks lie end to end, each as long as it costs. Calls visit(expert, rows, cols) for
// those that start within `stretch`, and returns the length of all.
template <class Visit>
int64_t for_each_piece(const kernel::GroupedMatmul& call, Range stretch, const Visit& visit) {
  const int64_t step = col_step(call);
  const int64_t steps = ceil_div(call.c.cols, step);
  int64_t passed = 0;
  for (int64_t expert = 0; expert + 1 < call.offsets.cols; ++expert) {
    const int64_t slot = call.slots ? call.slots.as<int32_t>()[expert] : expert;
    if (slot < 0) continue;
    for_each_block(call.offsets, expert, [&](Range rows) {
      const int64_t cost = rows.size() + kReadingCost;
      const auto col_at = [&](int64_t point) {
        return std::min(call.c.cols, step * ceil_div(std::max<int64_t>(0, point - passed), cost));
      };
      if (const Range cols = {col_at(stretch.first), col_at(stretch.end)}; cols.size() > 0)
        visit(Expert{expert, slot}, rows, cols);
      passed += steps * cost;
    });
  }
  return passed;
}

size_t thread_bytes(const Tensor& source, const Tensor& indices, const kernel::Matmul& largest) {
  return bytes_of<Gathered>(source, indices) + scratch_bytes(largest, 1);
}

Tensor largest_block(Tensor operand, int64_t sorted_rows) {
  operand.rows = std::min(kBlockRows, sorted_rows);
  return operand;
}

}  // namespace

size_t scratch_bytes(const kernel::GroupedMatmul& call, int threads) {
  return threads * thread_bytes(call.a, call.a_rows,
                                product_of(call, Expert{}, largest_block(call.a, call.c.rows), 0, {0, call.c.cols}));
}

void run(const kernel::GroupedMatmul& call, const Team& team) {
  constexpr int64_t kEndless = int64_t{1} << 50;
  int64_t blocks = 0;
  const int64_t length = for_each_piece(call, {0, kEndless}, [&](Expert, Range, Range) { ++blocks; });
  // Each cut through a block gathers and rounds its rows once more.
  constexpr int64_t kBlocksPerTask = 2;
  constexpr int64_t kLeastTaskProducts = int64_t{1} << 17;
  const int64_t products = length * std::min(col_step(call), call.c.cols) * call.a.cols;
  const int64_t most = balanced_tasks(blocks, kBlocksPerTask, team.threads, /*most_each=*/8);
  const int64_t tasks = std::clamp<int64_t>(products / kLeastTaskProducts, 1, most);
  const size_t bytes = scratch_bytes(call, 1);
  team.for_each(tasks, [&](int64_t task, int thread) {
    const Team own = team.alone(thread, bytes);
    const auto gathered = own.buffers<Gathered>(0, call.a, call.a_rows);
    const Team rest = own.after(bytes_of<Gathered>(call.a, call.a_rows));
    for_each_piece(call, share(length, tasks, task), [&](Expert expert, Range rows, Range cols) {
      run(product_of(call, expert, gathered.rows_of(call.a, call.a_rows, rows), rows.first, cols), rest);
    });
  });
}

size_t scratch_bytes(const kernel::GroupedOuterProduct& call, int threads) {
  return threads * thread_bytes(call.x, call.x_rows, product_of(call, 0, largest_block(call.x, call.dy.rows), 0));
}

void run(const kernel::GroupedOuterProduct& call, const Team& team) {
  const size_t bytes = scratch_bytes(call, 1);
  team.for_each(call.offsets.cols - 1, [&](int64_t expert, int thread) {
    const Team own = team.alone(thread, bytes);
    const auto gathered = own.buffers<Gathered>(0, call.x, call.x_rows);
    const Team rest = own.after(bytes_of<Gathered>(call.x, call.x_rows));
    for_each_block(call.offsets, expert, [&](Range rows) {
      run(product_of(call, expert, gathered.rows_of(call.x, call.x_rows, rows), rows.first), rest);
    });
  });
}

}  // namespace ferrule::cpu
