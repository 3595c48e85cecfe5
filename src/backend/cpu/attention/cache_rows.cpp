#include "backend/cpu/attention/cache_rows.h"

#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/attention/cache_rows.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/attention/cache_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// Returns the scale.
float quantize_head(const Row values, int8_t* codes) {
  const hn::RebindToSigned<FloatTag> ints;
  const hn::Rebind<int8_t, FloatTag> bytes;
  // As an integer NaN is the largest of all, so it reaches the scale.
  auto peak_bits = hn::Zero(ints);
  for (int64_t i = 0; i < values.size(); i += kLanes) {
    peak_bits = hn::Max(peak_bits, hn::BitCast(ints, hn::Abs(values.load(i))));
  }
  const float scale = std::bit_cast<float>(hn::ReduceMax(ints, peak_bits)) / 127;
  const Floats divisor = splat(scale == 0 ? 1 : scale);
  for (int64_t i = 0; i < values.size(); i += kLanes) {
    hn::StoreN(hn::DemoteTo(bytes, hn::NearestInt(hn::Div(values.load(i), divisor))), bytes, codes + i,
               values.size() - i);
  }
  return scale;
}

void quantize_token(const kernel::AttentionInputs& in, int64_t token, const Tensor& cache, int64_t row) {
  const Heads heads(in);
  for (int64_t head = 0; head < 2 * heads.keys; ++head) {
    const Row values(head < heads.keys ? in.k : in.v, token, head % heads.keys * heads.size, heads.size);
    const float scale = quantize_head(values, cache.as<int8_t>(row) + head * heads.size);
    std::memcpy(scale_address(cache, row, heads, head), &scale, sizeof(scale));
  }
}

void decode_head(const Tensor rows, const Heads heads, int64_t head, const Tensor room) {
  for (int64_t row = 0; row < rows.rows; ++row) {
    const Floats scale = splat(scale_of(rows, row, heads, head));
    const std::byte* codes = rows.address(row, head * heads.size);
    const Row target(room, row);
    for (int64_t i = 0; i < heads.size; i += kLanes) {
      target.store(i, hn::Mul(load_cached<DType::U8>(codes + i, heads.size - i), scale));
    }
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(quantize_token);
HWY_EXPORT(decode_head);

void store_in_cache(const kernel::PagedAttention& call, const Team& team) {
  const kernel::AttentionInputs& in = call.in;
  const auto* offsets = call.offsets.as<int32_t>();
  const size_t bytes = in.k.row_range(0, 1).bytes();
  team.for_each_row(in.k.rows, call.cache.cols, [&](int64_t token) {
    const int64_t sequence = std::upper_bound(offsets, offsets + call.offsets.cols, token) - offsets - 1;
    const int64_t row = cache_row(call.block_table.as<int32_t>(sequence), in.positions.as<int32_t>()[token]);
    if (is_quantized(call.cache)) {
      HWY_DYNAMIC_DISPATCH(quantize_token)(in, token, call.cache, row);
    } else {
      std::memcpy(call.cache.address(row), in.k.address(token), bytes);
      std::memcpy(call.cache.address(row, in.k.cols), in.v.address(token), bytes);
    }
  });
}

Tensor cached_head(const Tensor& rows, const Heads& heads, int64_t head, const Tensor& room) {
  if (!is_quantized(rows)) return heads.of(rows, head);
  HWY_DYNAMIC_DISPATCH(decode_head)(rows, heads, head, room);
  return room.row_range(0, rows.rows);
}

}  // namespace ferrule::cpu
#endif
