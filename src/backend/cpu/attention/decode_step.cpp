#include "backend/cpu/attention/decode_step.h"

#include "backend/cpu/attention/cache_rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/attention/decode_step.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/attention/cache_rows-inl.h"
#include "backend/cpu/matmul/words-inl.h"

// Two query heads of a group go together, so that each key and value is widened half as often.
HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using HeadPair = std::array<int64_t, 2>;

// The last head of an odd group is paired with itself.
template <class Work>
HWY_INLINE void for_each_pair(const Heads& heads, const Work& work) {
  for (int64_t key_head = 0; key_head < heads.keys; ++key_head) {
    const int64_t end = (key_head + 1) * heads.group;
    for (int64_t head = end - heads.group; head < end; head += 2)
      work(key_head, HeadPair{head, std::min(head + 1, end - 1)});
  }
}

int64_t pair_count(const Heads& heads) { return heads.keys * ceil_div<int64_t>(heads.group, 2); }

// Multiplies each head's factors [heads, kStepKeys] by the scales of its keys, or values, in a quantized cache.
void apply_scales(const Heads heads, const Tensor cached, int64_t first_head, const Tensor factors) {
  for (int64_t key_head = 0; key_head < heads.keys; ++key_head) {
    HWY_ALIGN std::array<float, kStepKeys> scales{};
    for (int64_t key = 0; key < cached.rows; ++key) scales[key] = scale_of(cached, key, heads, first_head + key_head);
    for (int64_t head = key_head * heads.group; head < (key_head + 1) * heads.group; ++head) {
      float* row = factors.as<float>() + head * factors.stride;
      for (int64_t i = 0; i < cached.rows; i += kLanes) {
        hn::Store(hn::Mul(hn::Load(kFloats, row + i), hn::Load(kFloats, &scales[i])), kFloats, row + i);
      }
    }
  }
}

// A pair's dot products with half a vector of keys fill a square, whose sums are one vector.
template <DType kType, bool kPairs>
void score_typed(const Heads heads, const Tensor q, const Tensor cached, const Tensor scores, Lookahead ahead) {
  constexpr int kKeys = kLanes / 2;
  constexpr DType kLoaded = kPairs ? DType::F32 : kType;
  constexpr int64_t kStepBytes = kLanes * size_of(kLoaded);
  const int64_t head_bytes = heads.size * static_cast<int64_t>(size_of(kType));
  const int64_t row_bytes = cached.stride * static_cast<int64_t>(size_of(kType));
  ahead.spread_over(pair_count(heads) * ceil_div<int64_t>(cached.rows, kKeys) * ceil_div(head_bytes, kStepBytes));
  for (int64_t first = 0; first < cached.rows; first += kKeys) {
    // Rows past the end repeat the last.
    std::array<int64_t, kKeys> rows{};
    for (int key = 0; key < kKeys; ++key) rows[key] = std::min(first + key, cached.rows - 1) * row_bytes;
    for_each_pair(heads, [&](int64_t key_head, HeadPair pair) HWY_ATTR {
      Square dots;
      HWY_UNROLL(16)
      for (Floats& dot : dots) dot = zeros();
      const std::byte* keys = cached.data + key_head * head_bytes;
      const auto add_step = [&](int64_t step, const auto& load) HWY_ATTR {
        ahead.fetch();
        const Floats one = hn::Load(kFloats, q.as<float>() + pair[0] * q.stride + step * kLanes);
        const Floats other = hn::Load(kFloats, q.as<float>() + pair[1] * q.stride + step * kLanes);
        HWY_UNROLL(8)
        for (int key = 0; key < kKeys; ++key) {
          const Floats values = load(key);
          dots[key] = multiply_add<kPairs>(one, values, dots[key]);
          dots[kKeys + key] = multiply_add<kPairs>(other, values, dots[kKeys + key]);
        }
      };
      const int64_t steps = head_bytes / kStepBytes;
      if (const int64_t rest = head_bytes % kStepBytes; rest != 0) {
        Floats ends[kKeys];
        for (int key = 0; key < kKeys; ++key)
          ends[key] = load_cached_part<kLoaded>(keys + rows[key] + steps * kStepBytes, rest);
        add_step(steps, [&](int key) HWY_ATTR { return ends[key]; });
      }
      for (int64_t step = 0; step < steps; ++step) {
        add_step(step, [&](int key) HWY_ATTR { return load_cached<kLoaded>(keys + rows[key] + step * kStepBytes); });
      }
      const hn::Half<FloatTag> half;
      const Floats sums = sums_of(dots);
      hn::StoreU(hn::LowerHalf(half, sums), half, scores.as<float>() + pair[0] * scores.stride + first);
      hn::StoreU(hn::UpperHalf(half, sums), half, scores.as<float>() + pair[1] * scores.stride + first);
    });
  }
}

constexpr int kWidestColumns = 4;
constexpr int64_t kKeysPerFetch = 2;

// Some columns of one head's values, and a pair's weights and sums for them.
struct Columns {
  const std::byte* values;
  int64_t row_bytes;
  int64_t bytes_left;  // in the head
  int64_t keys;
  std::array<const float*, 2> weights;
  std::array<float*, 2> sums;
};

// Only a single vector may reach past the head's end.
template <DType kType, int kVectors>
HWY_INLINE void weigh_columns(const Columns& in, Lookahead& ahead) {
  Floats totals[2][kVectors];
  HWY_UNROLL(8)
  for (int j = 0; j < 2 * kVectors; ++j) totals[j % 2][j / 2] = hn::Load(kFloats, in.sums[j % 2] + j / 2 * kLanes);
  for (int64_t key = 0; key < in.keys; ++key) {
    if (key % kKeysPerFetch == 0) ahead.fetch();
    const Floats one = splat(in.weights[0][key]);
    const Floats other = splat(in.weights[1][key]);
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) {
      const std::byte* source = in.values + key * in.row_bytes + i * kLanes * size_of(kType);
      const Floats values = kVectors == 1 ? load_cached<kType>(source, in.bytes_left) : load_cached<kType>(source);
      totals[0][i] = hn::MulAdd(one, values, totals[0][i]);
      totals[1][i] = hn::MulAdd(other, values, totals[1][i]);
    }
  }
  HWY_UNROLL(8)
  for (int j = 0; j < 2 * kVectors; ++j) hn::Store(totals[j % 2][j / 2], kFloats, in.sums[j % 2] + j / 2 * kLanes);
}

template <DType kType>
void weigh_typed(const Heads heads, const Tensor weights, const Tensor cached, const Tensor sums, Lookahead ahead) {
  constexpr int64_t kElement = size_of(kType);
  constexpr int64_t kWidest = kWidestColumns * kLanes;
  ahead.spread_over(pair_count(heads) * ceil_div(heads.size, kWidest) * ceil_div(cached.rows, kKeysPerFetch));
  for_each_pair(heads, [&](int64_t key_head, HeadPair pair) HWY_ATTR {
    const auto columns = [&](int64_t col) {
      return Columns{cached.data + ((heads.keys + key_head) * heads.size + col) * kElement,
                     cached.stride * kElement,
                     (heads.size - col) * kElement,
                     cached.rows,
                     {weights.as<float>() + pair[0] * weights.stride, weights.as<float>() + pair[1] * weights.stride},
                     {sums.as<float>() + pair[0] * sums.stride + col, sums.as<float>() + pair[1] * sums.stride + col}};
    };
    int64_t col = 0;
    for (; col + kWidest <= heads.size; col += kWidest) weigh_columns<kType, kWidestColumns>(columns(col), ahead);
    for (; col < heads.size; col += kLanes) weigh_columns<kType, 1>(columns(col), ahead);
  });
}

void score_any(const Heads& heads, const Tensor& q, const Tensor& cached, const Tensor& scores,
               const Lookahead& ahead) {
  if (cached.dtype == DType::BF16) return score_typed<DType::BF16, kHasPairs>(heads, q, cached, scores, ahead);
  if (cached.dtype == DType::F16) return score_typed<DType::F16, false>(heads, q, cached, scores, ahead);
  if (cached.dtype == DType::F32) return score_typed<DType::F32, false>(heads, q, cached, scores, ahead);
  score_typed<DType::U8, false>(heads, q, cached, scores, ahead);
  apply_scales(heads, cached, 0, scores);
}

void weigh_any(const Heads& heads, const Tensor& weights, const Tensor& cached, const Tensor& sums,
               const Lookahead& ahead) {
  if (cached.dtype == DType::BF16) return weigh_typed<DType::BF16>(heads, weights, cached, sums, ahead);
  if (cached.dtype == DType::F16) return weigh_typed<DType::F16>(heads, weights, cached, sums, ahead);
  if (cached.dtype == DType::F32) return weigh_typed<DType::F32>(heads, weights, cached, sums, ahead);
  apply_scales(heads, cached, heads.keys, weights);
  weigh_typed<DType::U8>(heads, weights, cached, sums, ahead);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(score_any);
HWY_EXPORT(weigh_any);

void score_keys(const Heads& heads, const Tensor& q, const Tensor& cached, const Tensor& scores,
                const Lookahead& ahead) {
  HWY_DYNAMIC_DISPATCH(score_any)(heads, q, cached, scores, ahead);
}

void weigh_values(const Heads& heads, const Tensor& weights, const Tensor& cached, const Tensor& sums,
                  const Lookahead& ahead) {
  HWY_DYNAMIC_DISPATCH(weigh_any)(heads, weights, cached, sums, ahead);
}

}  // namespace ferrule::cpu
#endif
