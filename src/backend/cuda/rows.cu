#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/matmul/quantized.h"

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
__global__ void add_to_own_rows_kernel(kernel::ScatterAddRows call) {
  begin_kernel();
  for_each_pack<N>(call.x, [&](int64_t row, int64_t col) {
    const int index = int_at(call.indices, row);
    if (index < 0) return;
    const auto x = load<T, N>(call.x, row, col);
    auto sum = load<T, N>(call.table, index, col);
    for (int i = 0; i < N; ++i) sum[i] += x[i];
    store<T>(call.table, index, col, sum);
  });
}

constexpr int kScatterWarps = 8;
constexpr int kScatterLoads = 4;

// The first row with an index adds up all that have it, since atomic sums would differ from run to run. Blocks along
// x are the rows, and along y a warp's width of packs.
template <class T, int N>
__global__ void __launch_bounds__(kScatterWarps* kWarp) add_to_shared_rows_kernel(kernel::ScatterAddRows call) {
  __shared__ Floats<N> of_warp[kScatterWarps][kWarp];
  begin_kernel();
  const int own = blockIdx.x;
  const int index = int_at(call.indices, own);
  if (index < 0) return;
  bool is_later = false;
#pragma unroll 4
  for (int row = threadIdx.x; row < own; row += blockDim.x) is_later |= int_at(call.indices, row) == index;
  if (__syncthreads_or(is_later) != 0) return;

  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int64_t col = (int64_t{blockIdx.y} * kWarp + lane) * N;
  Floats<N> sum{};
  for (int first = own + warp * kWarp; first < call.x.rows; first += blockDim.x) {
    unsigned rows = __ballot_sync(kAllLanes, first + lane < call.x.rows && int_at(call.indices, first + lane) == index);
    while (rows != 0 && col < call.x.cols) {
      Floats<N> terms[kScatterLoads] = {};
      for (Floats<N>& term : terms) {
        if (rows != 0) term = load<T, N>(call.x, first + __ffs(rows) - 1, col);
        rows &= rows - 1;
      }
      for (const Floats<N>& term : terms) {
        for (int i = 0; i < N; ++i) sum[i] += term[i];
      }
    }
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp != 0 || col >= call.x.cols) return;
  sum = load<float, N>(call.table, index, col);
  for (const auto& part : of_warp) {
    for (int i = 0; i < N; ++i) sum[i] += part[lane][i];
  }
  store<float>(call.table, index, col, sum);
}

template <class T>
__global__ void sum_rows_kernel(Tensor x, Tensor sums) {
  begin_kernel();
  put_column_sums(x.rows, sums, [&](int64_t row, int64_t col) { return static_cast<float>(*at<T>(x, row, col)); });
}

constexpr int kMoveThreads = 256;
constexpr int kMoveLoads = 4;  // under way in each thread, since host memory answers late

// The call's tensors count in words. Blocks along x are the moves, and along y the pieces of a row.
template <class Word>
__global__ void __launch_bounds__(kMoveThreads) move_rows_kernel(kernel::MoveRows call) {
  begin_kernel();
  const Word* source = at<Word>(call.source, int_at(call.source_rows, blockIdx.x));
  Word* target = at<Word>(call.target, int_at(call.target_rows, blockIdx.x));
  const int64_t words = call.source.cols;
  constexpr int64_t kPiece = kMoveThreads * kMoveLoads;
  for (int64_t first = blockIdx.y * kPiece + threadIdx.x; first < words; first += gridDim.y * kPiece) {
    Word held[kMoveLoads] = {};
    for (int i = 0; i < kMoveLoads; ++i) {
      if (first + i * kMoveThreads < words) held[i] = source[first + i * kMoveThreads];
    }
    for (int i = 0; i < kMoveLoads; ++i) {
      if (first + i * kMoveThreads < words) target[first + i * kMoveThreads] = held[i];
    }
  }
}

template <class Word>
void move_rows(Context& context, kernel::MoveRows call) {
  constexpr int64_t kMaxPieces = 1024;
  for (Tensor* tensor : {&call.source, &call.target}) {
    tensor->cols = tensor->cols * size_of(tensor->dtype) / sizeof(Word);
    tensor->stride = tensor->stride * size_of(tensor->dtype) / sizeof(Word);
  }
  const int64_t pieces = std::min(ceil_div<int64_t>(call.source.cols, kMoveThreads * kMoveLoads), kMaxPieces);
  launch(context, move_rows_kernel<Word>, {blocks(call.source_rows.cols, pieces), kMoveThreads}, call);
}

}  // namespace

void enqueue(Context& context, const kernel::MoveRows& call) {
  if (call.source_rows.cols == 0) return;
  const auto has_whole_words = [](const Tensor& tensor) {
    const size_t sizes = (tensor.cols | tensor.stride) * size_of(tensor.dtype);
    return (reinterpret_cast<uintptr_t>(tensor.data) | sizes) % sizeof(uint4) == 0;
  };
  has_whole_words(call.source) && has_whole_words(call.target) ? move_rows<uint4>(context, call)
                                                               : move_rows<uint8_t>(context, call);
}

void enqueue(Context& context, const kernel::GatherRows& call) {
  if (call.quantized_table) return quantized::decode_rows(context, call.quantized_table, call.indices, 0, call.out);
  with_packs(call.out.dtype, packed(call.table, call.out), [&]<class T>(T, auto width) {
    launch(context, gather_rows_kernel<T, width()>, pack_grid(call.out, width), call);
  });
}

void enqueue(Context& context, const kernel::ScatterAddRows& call) {
  with_packs(call.x.dtype, packed(call.x, call.table), [&]<class T>(T, auto width) {
    if (call.table.dtype != DType::F32) {
      launch(context, add_to_own_rows_kernel<T, width()>, pack_grid(call.x, width), call);
    } else {
      const dim3 grid = blocks(call.x.rows, ceil_div<int64_t>(call.x.cols, kWarp * width));
      launch(context, add_to_shared_rows_kernel<T, width()>, {grid, kScatterWarps * kWarp}, call);
    }
  });
}

size_t scratch_bytes(const kernel::SumRows& call) { return column_sum_bytes(call.x); }

void enqueue(Context& context, const kernel::SumRows& call) {
  with_float(call.x.dtype, [&]<class T>(T) {
    add_column_sums(context, sum_rows_kernel<T>, call.x, call.x.rows, call.total, context.scratch.data());
  });
}

void add_parts(Context& context, const Tensor& parts, const Tensor& total) {
  launch(context, sum_rows_kernel<float>, column_sum_grid(total), parts, total);
}

}  // namespace ferrule::cuda
