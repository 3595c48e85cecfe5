#include <cfloat>
#include <climits>

#include "backend/cuda/packs.cuh"

namespace ferrule::cuda {
namespace {

constexpr int kMaxThreads = 1024;

// A block for each row.
Grid row_grid(const Tensor& logits, int width) {
  const int64_t threads = std::min<int64_t>(round_up<int64_t>(logits.cols / width, kWarp), kMaxThreads);
  return {blocks(logits.rows), static_cast<int>(threads)};
}

// A softmax's divisor, as exp(largest) * sum. NaN and +infinity both make the sum NaN.
template <class T>
struct Divisor {
  float largest = -FLT_MAX;
  float sum = 0;

  template <int N>
  __device__ void add(const Floats<N>& logits) {
    float next = largest;
    for (int i = 0; i < N; ++i) next = fmaxf(next, logits[i]);
    sum *= exp_for<T>(largest - next);
    for (int i = 0; i < N; ++i) sum += exp_for<T>(logits[i] - next);
    largest = next;
  }

  __device__ Divisor of_block() const {
    const float overall = reduce_block(largest, Larger{});
    return {overall, reduce_block(sum * expf(largest - overall))};
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads) token_log_probs_kernel(kernel::TokenLogProbs call) {
  begin_kernel();
  const int64_t row = blockIdx.x;
  const int cols = static_cast<int>(call.logits.cols);
  const int step = blockDim.x * N;
  T* logits = at<T>(call.logits, row);
  const int target = int_at(call.targets, row);
  const bool wants_gradient = call.weights.data != nullptr;
  if (target < 0) {
    if (threadIdx.x == 0) *at<float>(call.log_probs, 0, row) = 0;
    for (int col = threadIdx.x * N; wants_gradient && col < cols; col += step) store(logits + col, Floats<N>{});
    return;
  }

  const auto chosen = static_cast<float>(logits[target]);
  Divisor<T> divisor;
  int col = threadIdx.x * N;
#pragma unroll 4
  for (; col < cols; col += step) divisor.add(load<N>(logits + col));
  divisor = divisor.of_block();
  if (threadIdx.x == 0) *at<float>(call.log_probs, 0, row) = chosen - divisor.largest - logf(divisor.sum);
  if (!wants_gradient) return;

  const float weight = *at<float>(call.weights, 0, row);
  const float factor = weight / divisor.sum;
  // Backwards, since the row's end is the likeliest to be still in the cache, and one load ahead.
  col -= step;
  Floats<N> next = col >= 0 ? load<N>(logits + col) : Floats<N>{};
  for (; col >= 0; col -= step) {
    Floats<N> values = next;
    if (col >= step) next = load<N>(logits + col - step);
    for (int i = 0; i < N; ++i) {
      values[i] = factor * exp_for<T>(values[i] - divisor.largest) - (col + i == target ? weight : 0);
    }
    store(logits + col, values);
  }
}

template <int N>
__global__ void __launch_bounds__(kMaxThreads) best_tokens_kernel(kernel::BestTokens call) {
  begin_kernel();
  const float* logits = at<float>(call.logits, blockIdx.x);
  const int cols = static_cast<int>(call.logits.cols);
  Divisor<float> divisor;
  float best = -INFINITY;
  int token = 0;
#pragma unroll 4
  for (int col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
    const auto values = load<N>(logits + col);
    divisor.add(values);
    for (int i = 0; i < N; ++i) {
      if (values[i] > best) {
        best = values[i];
        token = col + i;
      }
    }
  }
  divisor = divisor.of_block();
  const float overall = reduce_block(best, Larger{});
  token = reduce_block(best == overall ? token : INT_MAX, [](int a, int b) { return min(a, b); });
  if (threadIdx.x != 0) return;
  *at<int32_t>(call.tokens, 0, blockIdx.x) = token;
  *at<float>(call.log_probs, 0, blockIdx.x) = overall - divisor.largest - logf(divisor.sum);
}

}  // namespace

void enqueue(Context& context, const kernel::TokenLogProbs& call) {
  with_packs(call.logits.dtype, packed(call.logits), [&]<class T>(T, auto width) {
    launch(context, token_log_probs_kernel<T, width()>, row_grid(call.logits, width), call);
  });
}

void enqueue(Context& context, const kernel::BestTokens& call) {
  if (packed(call.logits)) {
    launch(context, best_tokens_kernel<kPack>, row_grid(call.logits, kPack), call);
  } else {
    launch(context, best_tokens_kernel<1>, row_grid(call.logits, 1), call);
  }
}

}  // namespace ferrule::cuda
