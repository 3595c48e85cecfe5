#pragma once

#include "backend/cuda/packs.cuh"

// The parts of NormRope that its own kernels share with the decode step that absorbs it.
namespace ferrule::cuda {

// N of a head's elements, and the N that they are paired with.
template <int N>
struct Pairs {
  Floats<N> low;
  Floats<N> high;
};

// One thread's share of a head's pairs: N from `first` on, N from first + step on, and so on, before `end`.
// The rotated elements are paired as RoPE pairs them, and in the rest of the head each N with the next N.
// Heads are numbered through those of qk and on through those of v.
template <int N>
struct HeadShare {
  // `lanes` neighbouring threads share the head. Where it is not `present` they only take part in warp shuffles.
  __device__ HeadShare(const kernel::NormRope& call, int row, int head, int lanes, bool present)
      : row(row),
        head(head),
        dim(static_cast<int>(call.head_dim())),
        rotated_pairs(static_cast<int>(call.rotation.cols) / 2),
        lanes(lanes),
        first(threadIdx.x % lanes * N),
        step(lanes * N),
        end(present ? (dim + 1) / 2 : 0),
        is_value(call.v.data != nullptr && head * dim >= static_cast<int>(call.qk.cols)),
        is_weighted(call.q_weight.data != nullptr && !is_value) {}

  __device__ bool is_normed() const { return is_weighted || is_value; }

  __device__ int low_of(int pair) const { return pair < rotated_pairs ? pair : 2 * pair; }
  __device__ int high_of(int pair) const { return pair < rotated_pairs ? pair + rotated_pairs : 2 * pair + N; }
  // The last element of an odd head has no partner.
  __device__ bool has_high(int pair) const { return N > 1 || high_of(pair) < dim; }

  template <class T>
  __device__ Pairs<N> read(const T* start, int pair) const {
    return {load<N>(start + low_of(pair)), has_high(pair) ? load<N>(start + high_of(pair)) : Floats<N>{}};
  }
  // Where the head starts in tensors that are shaped like qk and v.
  template <class T>
  __device__ T* in(const Tensor& qk, const Tensor& v) const {
    return is_value ? at<T>(v, row, head * dim - qk.cols) : at<T>(qk, row, head * dim);
  }
  template <class T>
  __device__ void write(T* start, int pair, const Pairs<N>& pairs) const {
    store(start + low_of(pair), pairs.low);
    if (has_high(pair)) store(start + high_of(pair), pairs.high);
  }

  int row, head, dim, rotated_pairs, lanes, first, step, end;
  bool is_value, is_weighted;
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

// The cosines and sines of a share's pairs.
template <int N>
struct Rotation {
  __device__ Rotation(const kernel::NormRope& call, const HeadShare<N>& share, int pair)
      : turns(pair < share.rotated_pairs && !share.is_value),
        table(share.read(at<float>(call.rotation, share.row), turns ? pair : 0)) {}

  // `direction` is 1, or -1 for the transpose.
  __device__ Pairs<N> applied_to(const Pairs<N>& x, float direction) const {
    Pairs<N> out;
    for (int i = 0; i < N; ++i) {
      const float cosine = table.low[i];
      const float sine = table.high[i] * direction;
      out.low[i] = turns ? x.low[i] * cosine - x.high[i] * sine : x.low[i];
      out.high[i] = turns ? x.high[i] * cosine + x.low[i] * sine : x.high[i];
    }
    return out;
  }

  bool turns;
  Pairs<N> table;
};

template <class T, int N>
__device__ const T* norm_weight(const kernel::NormRope& call, const HeadShare<N>& share) {
  return at<T>(share.head < call.query_heads ? call.q_weight : call.k_weight, 0);
}

// With their offset.
template <class T, int N>
__device__ Pairs<N> norm_weights_at(const kernel::NormRope& call, const HeadShare<N>& share, const T* weight,
                                    int pair) {
  Pairs<N> weights = share.read(weight, pair);
  for (int i = 0; i < N; ++i) {
    weights.low[i] += call.weight_offset;
    weights.high[i] += call.weight_offset;
  }
  return weights;
}

// Calls emit(col, pairs) with the share's results. The whole warp must call it.
// A thread's first part stays in registers, and with whole packs it must be the only one.
template <class T, int N, class Emit>
__device__ void norm_rope(const kernel::NormRope& call, const HeadShare<N>& share, Emit emit) {
  // The norm's factor commutes with the rotation.
  struct Part {
    Pairs<N> out;
    float squares;
  };
  const auto part_at = [&](int col) {
    const auto x = share.read(share.template in<T>(call.qk, call.v), col);
    const Rotation<N> rotation(call, share, col);
    const auto weighted =
        share.is_weighted ? times(x, norm_weights_at(call, share, norm_weight<T>(call, share), col)) : x;
    return Part{rotation.applied_to(weighted, 1), dot(x, x)};
  };
  Part part = share.first < share.end ? part_at(share.first) : Part{};
  float squares = part.squares;
#pragma unroll 1
  for (int col = share.first + share.step; N == 1 && col < share.end; col += share.step)
    squares += part_at(col).squares;
  const float mean = reduce_lanes(squares, share.lanes) / static_cast<float>(share.dim);
  const float factor = share.is_normed() ? rsqrtf(mean + call.eps) : 1;
#pragma unroll 1
  for (int col = share.first; col < share.end; col += share.step) {
    if (N == 1 && col != share.first) part = part_at(col);
    emit(col, scaled(part.out, factor));
  }
}

template <class T, int N>
__device__ void norm_rope(const kernel::NormRope& call, const HeadShare<N>& share) {
  norm_rope<T>(call, share, [&](int col, const Pairs<N>& out) {
    share.write(share.template in<T>(call.out, call.v_out), col, out);
  });
}

inline bool has_packed_halves(const kernel::NormRope& call) {
  return call.head_dim() <= 2 * kWarp * kPack && call.unrotated % (2 * kPack) == 0 &&
         packed(call.qk, call.rotation.col_range(0, call.rotation.cols / 2), call.q_weight, call.k_weight, call.v);
}

}  // namespace ferrule::cuda
