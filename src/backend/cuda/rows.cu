#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/quantized.h"

namespace ferrule::cuda {
namespace {

template <class T, int N>
__global__ void gather_rows_kernel(kernel::GatherRows call) {
  begin_kernel();
  for_each_pack<N>(call.out, [&](int64_t row, int64_t col) {
    const int index = int_at(call.indices, row);
    store<T>(call.out, row, col, index < 0 ? Floats<N>{} : load<T, N>(call.table, index, col));
  });
}

template <class T, int N>
__global__ void scatter_add_rows_kernel(kernel::ScatterAddRows call) {
  begin_kernel();
  for_each_pack<N>(call.x, [&](int64_t row, int64_t col) {
    const int index = int_at(call.indices, row);
    if (index < 0) return;
    const auto x = load<T, N>(call.x, row, col);
    if (call.table.dtype == DType::F32) {
      for (int i = 0; i < N; ++i) atomicAdd(at<float>(call.table, index, col + i), x[i]);
    } else {
      auto sum = load<T, N>(call.table, index, col);
      for (int i = 0; i < N; ++i) sum[i] += x[i];
      store<T>(call.table, index, col, sum);
    }
  });
}

template <class T>
__global__ void sum_rows_kernel(kernel::SumRows call) {
  begin_kernel();
  add_column_sums(call.x.rows, call.total,
                  [&](int64_t row, int64_t col) { return static_cast<float>(*at<T>(call.x, row, col)); });
}

}  // namespace

void enqueue(Context& context, const kernel::GatherRows& call) {
  if (call.quantized_table) return quantized::decode_rows(context, call.quantized_table, call.indices, 0, call.out);
  with_packs(call.out.dtype, packed(call.table, call.out), [&]<class T>(T, auto width) {
    launch(context, gather_rows_kernel<T, width()>, pack_grid(call.out, width), call);
  });
}

void enqueue(Context& context, const kernel::ScatterAddRows& call) {
  with_packs(call.x.dtype, packed(call.x, call.table), [&]<class T>(T, auto width) {
    launch(context, scatter_add_rows_kernel<T, width()>, pack_grid(call.x, width), call);
  });
}

void enqueue(Context& context, const kernel::SumRows& call) {
  with_float(call.x.dtype, [&]<class T>(T) { launch(context, sum_rows_kernel<T>, column_sum_grid(call.x), call); });
}

}  // namespace ferrule::cuda
