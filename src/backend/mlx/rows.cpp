#include <unordered_map>

#include "backend/mlx/kernels.h"
#include "backend/mlx/weights.h"

namespace ferrule::mlx {
namespace {

array zero_where_absent(const array& indices, const array& rows) {
  return mx::where(mx::expand_dims(indices, 1) < 0, array(0, rows.dtype()), rows);
}

array add_rows(const array& table, const array& indices, const array& rows) {
  return mx::scatter_add(wide(table), indices, mx::expand_dims(wide(rows), 1), 0);
}

// Sums into a copy of the rows that occur, and stores only those.
void add_to_few_rows(LazyMemory& memory, const Tensor& x, const Tensor& indices, const Tensor& table) {
  const int32_t* listed = memory.read_on_host(indices);
  std::unordered_map<int32_t, int32_t> place_of_row;
  std::vector<int32_t> rows;
  std::vector<int32_t> places;
  std::vector<int32_t> sources;
  for (int32_t i = 0; i < indices.cols; ++i) {
    if (listed[i] < 0) continue;
    const auto [entry, is_new] = place_of_row.try_emplace(listed[i], static_cast<int32_t>(rows.size()));
    if (is_new) rows.push_back(listed[i]);
    places.push_back(entry->second);
    sources.push_back(i);
  }
  if (rows.empty()) return;
  const array targets = int_array(rows);
  const array sums = add_rows(mx::take(memory.read_in_place(table), targets, 0), int_array(places),
                              mx::take(memory.read(x), int_array(sources), 0));
  memory.store({{mx::astype(sums, type_of(table.dtype)), table, targets}});
}

// For each column of `packed`, its column of `spread`; or the other way round.
array column_order(const kernel::PackColumns& call) {
  std::vector<int32_t> order(call.packed.cols);
  int32_t packed = 0;
  for (const kernel::PackColumns::Run& run : call.runs) {
    for (int64_t i = 0; i < run.count * run.width; ++i, ++packed) {
      const auto spread = static_cast<int32_t>(run.first + i / run.width * run.step + i % run.width);
      order[call.inverse ? spread : packed] = call.inverse ? packed : spread;
    }
  }
  return int_array(order);
}

}  // namespace

void run(const kernel::PackColumns& call, LazyMemory& memory) {
  const Tensor& source = call.inverse ? call.packed : call.spread;
  const Tensor& target = call.inverse ? call.spread : call.packed;
  const array order = column_order(call);
  memory.in_pieces(source.rows, 2 * float_bytes(source.cols), [&](Piece piece) {
    memory.write(piece.rows(target), mx::take(memory.read(piece.rows(source)), order, 1));
  });
}

void run(const kernel::GatherRows& call, LazyMemory& memory) {
  memory.in_pieces(call.out.rows, (kDecodeBytes + 8) * call.out.cols, [&](Piece piece) {
    // An index of -1 takes the last row.
    const array indices = memory.read_flat(piece.cols(call.indices));
    const array rows = call.quantized_table ? decode(memory, call.quantized_table, indices)
                                            : mx::take(memory.read(call.table), indices, 0);
    memory.write(piece.rows(call.out), zero_where_absent(indices, rows));
  });
}

void run(const kernel::ScatterAddRows& call, LazyMemory& memory) {
  // A small table is rewritten whole, which needs no indices on the host.
  const bool is_small = call.table.rows <= memory.half_batch(4 * float_bytes(call.table.cols));
  const auto work = [&](Piece piece) {
    if (!is_small) return add_to_few_rows(memory, piece.rows(call.x), piece.cols(call.indices), call.table);
    const array indices = memory.read_flat(piece.cols(call.indices));
    const array rows = zero_where_absent(indices, memory.read(piece.rows(call.x)));
    memory.write(call.table, add_rows(memory.read(call.table), indices, rows));
  };
  memory.in_pieces(call.x.rows, 6 * float_bytes(call.x.cols), work, is_small ? 3 * float_bytes(call.table.count()) : 0);
}

void run(const kernel::MoveRows& call, LazyMemory& memory) {
  memory.store({{memory.read_in_place(call.source), call.target, memory.read_flat(call.target_rows),
                 memory.read_flat(call.source_rows)}});
}

void run(const kernel::SumRows& call, LazyMemory& memory) {
  memory.in_pieces(call.x.rows, 2 * float_bytes(call.x.cols),
                   [&](Piece piece) { memory.add_to(call.total, mx::sum(wide(memory.read(piece.rows(call.x))), 0)); });
}

void run(const kernel::SumColumns& call, LazyMemory& memory) {
  memory.in_pieces(call.x.rows, 2 * float_bytes(call.x.cols), [&](Piece piece) {
    memory.write(piece.rows(call.sums), mx::sum(wide(memory.read(piece.rows(call.x))), 1));
  });
}

void run(const kernel::Softmax& call, LazyMemory& memory) {
  memory.in_pieces(call.x.rows, 3 * float_bytes(call.x.cols), [&](Piece piece) {
    memory.write(piece.rows(call.out), mx::softmax(wide(memory.read(piece.rows(call.x))), 1));
  });
}

void run(const kernel::MarkColumns& call, LazyMemory& memory) {
  memory.in_pieces(call.out.rows, (call.columns.cols + 8) * call.out.cols, [&](Piece piece) {
    const array columns = memory.read(piece.rows(call.columns), dims(piece.count, call.columns.cols, 1));
    memory.write(piece.rows(call.out), mx::any(columns == mx::arange(static_cast<int>(call.out.cols)), 1));
  });
}

}  // namespace ferrule::mlx
