#pragma once

#include "backend/cuda/packs.cuh"

// The parts of NormRope that its own kernels share with the decode step that absorbs it.
namespace ferrule::cuda {

// N of a head's elements, and their partners in its other half.
template <int N>
struct Pairs {
  Floats<N> low;
  Floats<N> high;
};

// One thread's share of a head: packs first, first + step and so on, before `end`.
template <int N>
struct HeadShare {
  // `lanes` neighbouring threads share the head. Where it is not `present` they only keep their warp company.
  __device__ HeadShare(int row, int head, int half, int lanes, bool present)
      : row(row),
        head(head),
        half(half),
        lanes(lanes),
        first(threadIdx.x % lanes * N),
        step(lanes * N),
        end(present ? half : 0) {}

  template <class T>
  __device__ Pairs<N> read(const T* start, int col) const {
    return {load<N>(start + col), load<N>(start + half + col)};
  }
  template <class T>
  __device__ T* in(const Tensor& qk) const {
    return at<T>(qk, row, head * 2 * half);
  }
  template <class T>
  __device__ void write(T* start, int col, const Pairs<N>& pairs) const {
    store(start + col, pairs.low);
    store(start + half + col, pairs.high);
  }

  int row, head, half, lanes, first, step, end;
};

template <int N>
__device__ float dot(const Pairs<N>& a, const Pairs<N>& b) {
  float sum = 0;
  for (int i = 0; i < N; ++i) sum += a.low[i] * b.low[i] + a.high[i] * b.high[i];
  return sum;
}

template <int N>
__device__ Pairs<N> times(Pairs<N> a, const Pairs<N>& b) {
  for (int i = 0; i < N; ++i) {
    a.low[i] *= b.low[i];
    a.high[i] *= b.high[i];
  }
  return a;
}

template <int N>
__device__ Pairs<N> scaled(Pairs<N> a, float factor) {
  for (int i = 0; i < N; ++i) {
    a.low[i] *= factor;
    a.high[i] *= factor;
  }
  return a;
}

// `direction` is 1, or -1 for the transpose.
template <int N>
__device__ Pairs<N> rotated(const Pairs<N>& x, const Pairs<N>& rotation, float direction) {
  Pairs<N> out;
  for (int i = 0; i < N; ++i) {
    const float cosine = rotation.low[i];
    const float sine = rotation.high[i] * direction;
    out.low[i] = x.low[i] * cosine - x.high[i] * sine;
    out.high[i] = x.high[i] * cosine + x.low[i] * sine;
  }
  return out;
}

template <class T, int N>
__device__ const T* norm_weight(const kernel::NormRope& call, const HeadShare<N>& share) {
  return at<T>(share.head < call.query_heads ? call.q_weight : call.k_weight, 0);
}

// Calls emit(col, pairs) with the share's results. The whole warp must call it.
// A thread's first part stays in registers, and with whole packs it must be the only one.
template <class T, int N, class Emit>
__device__ void norm_rope(const kernel::NormRope& call, const HeadShare<N>& share, Emit emit) {
  const bool normed = call.q_weight.data != nullptr;
  // The norm's factor commutes with the rotation.
  struct Part {
    Pairs<N> out;
    float squares;
  };
  const auto part_at = [&](int col) {
    const auto x = share.read(share.template in<T>(call.qk), col);
    const auto rotation = share.read(at<float>(call.rotation, share.row), col);
    return Part{rotated(normed ? times(x, share.read(norm_weight<T>(call, share), col)) : x, rotation, 1), dot(x, x)};
  };
  Part part = share.first < share.end ? part_at(share.first) : Part{};
  float squares = part.squares;
#pragma unroll 1
  for (int col = share.first + share.step; N == 1 && col < share.end; col += share.step)
    squares += part_at(col).squares;
  const float mean = reduce_lanes(squares, share.lanes) / static_cast<float>(2 * share.half);
  const float factor = normed ? rsqrtf(mean + call.eps) : 1;
#pragma unroll 1
  for (int col = share.first; col < share.end; col += share.step) {
    if (N == 1 && col != share.first) part = part_at(col);
    emit(col, scaled(part.out, factor));
  }
}

template <class T, int N>
__device__ void norm_rope(const kernel::NormRope& call, const HeadShare<N>& share) {
  norm_rope<T>(call, share,
               [&](int col, const Pairs<N>& out) { share.write(share.template in<T>(call.out), col, out); });
}

inline bool has_packed_halves(const kernel::NormRope& call) {
  const int64_t half = call.rotation.cols / 2;
  return half <= kWarp * kPack && packed(call.qk, call.rotation.col_range(0, half), call.q_weight, call.k_weight);
}

}  // namespace ferrule::cuda
