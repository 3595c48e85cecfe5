#include <cfloat>

#include "backend/cuda/attention/cache.cuh"

// A warp for each head of each token, one key at a time.
namespace ferrule::cuda {
namespace {

constexpr int kWarps = 4;

Grid grid_of(int64_t tokens, int heads) { return {blocks(ceil_div<int64_t>(tokens, kWarps), heads), kWarps * kWarp}; }

__device__ int own_token() { return blockIdx.x * kWarps + threadIdx.x / kWarp; }

// One head's elements, spread over a warp.
struct Vector {
  static constexpr int kCount = kernel::kMaxHeadDim / kWarp;
  float values[kCount] = {};

  __device__ static int col(int i) { return i * kWarp + threadIdx.x % kWarp; }

  template <class T>
  __device__ static Vector read(const Tensor& tensor, int64_t row, int head, int dim) {
    const T* source = at<T>(tensor, row, head * dim);
    Vector vector;
    for (int i = 0; i < kCount; ++i) {
      if (col(i) < dim) vector.values[i] = static_cast<float>(source[col(i)]);
    }
    return vector;
  }

  template <class T>
  __device__ static Vector read_cached(const kernel::PagedAttention& call, int64_t row, int head, int dim) {
    if (!is_quantized(call.cache)) return read<T>(call.cache, row, head, dim);
    Vector vector = read<int8_t>(call.cache, row, head, dim);
    float scale = 0;
    memcpy(&scale, scale_at(call, row, head), sizeof(scale));
    for (float& value : vector.values) value *= scale;
    return vector;
  }

  template <class T>
  __device__ void write(const Tensor& tensor, int64_t row, int head, int dim, float factor) const {
    T* target = at<T>(tensor, row, head * dim);
    for (int i = 0; i < kCount; ++i) {
      if (col(i) < dim) target[col(i)] = static_cast<T>(values[i] * factor);
    }
  }

  __device__ float dot(const Vector& other) const {
    float sum = 0;
    for (int i = 0; i < kCount; ++i) sum += values[i] * other.values[i];
    return reduce_lanes(sum);
  }

  __device__ void add(float factor, const Vector& other, float own_factor = 1) {
    for (int i = 0; i < kCount; ++i) values[i] = values[i] * own_factor + factor * other.values[i];
  }
};

// A softmax-weighted sum, as its terms arrive.
struct WeightedSum {
  Vector out;
  float largest = -FLT_MAX;
  float divisor = 0;

  __device__ WeightedSum(const kernel::AttentionInputs& in, int head) {
    if (has_sinks(in)) add(sink_of(in, head), {});
  }

  __device__ void add(float score, const Vector& value) {
    const float next = fmaxf(largest, score);
    const float fade = expf(largest - next);
    const float weight = expf(score - next);
    out.add(weight, value, fade);
    divisor = divisor * fade + weight;
    largest = next;
  }
};

template <class T>
__global__ void plain_attention_kernel(kernel::Attention call, Heads heads) {
  begin_kernel();
  const kernel::AttentionInputs& in = call.in;
  const int token = own_token();
  if (token >= in.q.rows) return;
  const int head = blockIdx.y;
  const int key_head = head / heads.group;
  const auto q = Vector::read<T>(in.q, token, head, heads.dim);
  WeightedSum sum(in, head);
  for (int key = first_key(in, token); key <= token; ++key) {
    sum.add(in.scale * q.dot(Vector::read<T>(in.k, key, key_head, heads.dim)),
            Vector::read<T>(in.v, key, key_head, heads.dim));
  }
  sum.out.write<T>(call.out, token, head, heads.dim, 1 / sum.divisor);
  if (threadIdx.x % kWarp == 0) *at<float>(call.log_sum_exp, head, token) = sum.largest + logf(sum.divisor);
}

template <class T>
__global__ void plain_paged_attention_kernel(kernel::PagedAttention call, Heads heads) {
  begin_kernel();
  const kernel::AttentionInputs& in = call.in;
  const int token = own_token();
  if (token >= in.q.rows) return;
  const int head = blockIdx.y;
  const int key_head = head / heads.group;
  const int sequence = sequence_of(call, token);
  const int position = int_at(in.positions, token);
  const auto q = Vector::read<T>(in.q, token, head, heads.dim);
  WeightedSum sum(in, head);
  for (int key = position - reach(in, position); key <= position; ++key) {
    const int64_t row = cache_row(call, sequence, key);
    sum.add(in.scale * q.dot(Vector::read_cached<T>(call, row, key_head, heads.dim)),
            Vector::read_cached<T>(call, row, heads.keys + key_head, heads.dim));
  }
  sum.out.write<T>(call.out, token, head, heads.dim, 1 / sum.divisor);
}

template <class T>
__global__ void plain_query_gradient_kernel(kernel::AttentionBackward call, Heads heads, const QueryFacts* facts) {
  begin_kernel();
  const kernel::AttentionInputs& in = call.forward.in;
  const int token = own_token();
  if (token >= in.q.rows) return;
  const int head = blockIdx.y;
  const QueryFacts own = facts[head * in.q.rows + token];
  const auto q = Vector::read<T>(in.q, token, head, heads.dim);
  const auto dout = Vector::read<T>(call.dout, token, head, heads.dim);
  Vector dq;
  for (int key = own.first_key; key <= token; ++key) {
    const auto k = Vector::read<T>(in.k, key, head / heads.group, heads.dim);
    const auto v = Vector::read<T>(in.v, key, head / heads.group, heads.dim);
    dq.add(expf(in.scale * q.dot(k) - own.log_sum_exp) * (dout.dot(v) - own.delta), k);
  }
  dq.write<T>(call.dq, token, head, heads.dim, in.scale);
}

template <class T>
__global__ void plain_key_gradient_kernel(kernel::AttentionBackward call, Heads heads, const QueryFacts* facts) {
  begin_kernel();
  const kernel::AttentionInputs& in = call.forward.in;
  const int key = own_token();
  if (key >= in.q.rows) return;
  const int key_head = blockIdx.y;
  const auto k = Vector::read<T>(in.k, key, key_head, heads.dim);
  const auto v = Vector::read<T>(in.v, key, key_head, heads.dim);
  Vector dk;
  Vector dv;
  for (int head = key_head * heads.group; head < (key_head + 1) * heads.group; ++head) {
    for (int token = key; token < in.q.rows; ++token) {
      const QueryFacts query = facts[head * in.q.rows + token];
      if (query.first_key > key) break;
      const auto q = Vector::read<T>(in.q, token, head, heads.dim);
      const auto dout = Vector::read<T>(call.dout, token, head, heads.dim);
      const float probability = expf(in.scale * q.dot(k) - query.log_sum_exp);
      dv.add(probability, dout);
      dk.add(probability * (dout.dot(v) - query.delta), q);
    }
  }
  dk.write<T>(call.dk, key, key_head, heads.dim, in.scale);
  dv.write<T>(call.dv, key, key_head, heads.dim, 1);
}

}  // namespace

void attend_plainly(Context& context, const kernel::Attention& call) {
  const Heads heads(call.in);
  with_float(call.out.dtype, [&]<class T>(T) {
    launch(context, plain_attention_kernel<T>, grid_of(call.out.rows, heads.queries), call, heads);
  });
}

void attend_plainly(Context& context, const kernel::PagedAttention& call) {
  const Heads heads(call.in);
  with_float(call.out.dtype, [&]<class T>(T) {
    launch(context, plain_paged_attention_kernel<T>, grid_of(call.out.rows, heads.queries), call, heads);
  });
}

void attend_plainly(Context& context, const kernel::AttentionBackward& call, const QueryFacts* facts) {
  const Heads heads(call.forward.in);
  with_float(call.dq.dtype, [&]<class T>(T) {
    launch(context, plain_query_gradient_kernel<T>, grid_of(call.dq.rows, heads.queries), call, heads, facts);
    launch(context, plain_key_gradient_kernel<T>, grid_of(call.dq.rows, heads.keys), call, heads, facts);
  });
}

}  // namespace ferrule::cuda
