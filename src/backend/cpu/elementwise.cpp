#include <cstring>
#include <functional>

#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

void copy_range(const kernel::Copy& call, int64_t row, int64_t first, int64_t end) {
  const Row x(call.x, row);
  const Row out(call.out, row);
  for (int64_t i = first; i < end; i += kLanes) out.store(i, x.load(i));
}

void add_range(const kernel::Add& call, int64_t row, int64_t first, int64_t end) {
  const Row a(call.a, row);
  const Row b(call.b, row);
  const Row out(call.out, row);
  for (int64_t i = first; i < end; i += kLanes) out.store(i, hn::Add(a.load(i), b.load(i)));
}

void dropout_range(const kernel::Dropout& call, int64_t row, int64_t first, int64_t end) {
  const Row x(call.x, row);
  const Row out(call.out, row);
  const int32_t key = call.row_keys.as<int32_t>()[row];
  const Floats scale = splat(1 / (1 - call.probability));
  for (int64_t i = first; i < end; i += kLanes) {
    HWY_ALIGN std::array<int32_t, kLanes> kept{};
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      kept[lane] = -static_cast<int32_t>(kernel::dropout_keeps(key, call.site, i + lane, call.probability));
    }
    const Floats mask = hn::BitCast(kFloats, hn::Load(hn::RebindToSigned<FloatTag>(), kept.data()));
    out.store(i, hn::And(mask, hn::Mul(x.load(i), scale)));
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(copy_range);
HWY_EXPORT(add_range);
HWY_EXPORT(dropout_range);

void run(const kernel::Zero& call, const Team& team) {
  team.for_each_range(call.out, [&](int64_t row, int64_t first, int64_t end) {
    std::memset(call.out.address(row, first), 0, (end - first) * size_of(call.out.dtype));
  });
}

void run(const kernel::Copy& call, const Team& team) {
  team.for_each_range(call.out, std::bind_front(HWY_DYNAMIC_DISPATCH(copy_range), call));
}

void run(const kernel::PackColumns& call, const Team& team) {
  team.for_each_row(call.packed.rows, call.packed.cols, [&](int64_t row) {
    std::byte* packed = call.packed.address(row);
    for (const kernel::PackColumns::Run& pieces : call.runs) {
      const size_t bytes = pieces.width * size_of(call.packed.dtype);
      for (int64_t piece = 0; piece < pieces.count; ++piece, packed += bytes) {
        std::byte* spread = call.spread.address(row, pieces.first + piece * pieces.step);
        std::memcpy(call.inverse ? spread : packed, call.inverse ? packed : spread, bytes);
      }
    }
  });
}

void run(const kernel::Add& call, const Team& team) {
  team.for_each_range(call.out, std::bind_front(HWY_DYNAMIC_DISPATCH(add_range), call));
}

void run(const kernel::Dropout& call, const Team& team) {
  team.for_each_range(call.out, std::bind_front(HWY_DYNAMIC_DISPATCH(dropout_range), call));
}

}  // namespace ferrule::cpu
#endif
