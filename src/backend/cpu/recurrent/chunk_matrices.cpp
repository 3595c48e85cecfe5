#include "backend/cpu/recurrent/chunk_matrices.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/recurrent/chunk_matrices.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

template <DType kSource, DType kTarget>
HWY_INLINE void scale_rows_typed(const Tensor source, const float* factors, const Tensor target) {
  const int64_t whole = source.cols - source.cols % kLanes;
  for (int64_t row = 0; row < source.rows; ++row) {
    const Floats factor = splat(factors == nullptr ? 1 : factors[row]);
    const std::byte* from = source.data + row * source.stride * size_of(kSource);
    std::byte* to = target.data + row * target.stride * size_of(kTarget);
    for (int64_t col = 0; col < whole; col += kLanes) {
      const Floats values = load_vector(from + col * size_of(kSource), kSource);
      store_vector(hn::Mul(values, factor), to + col * size_of(kTarget), kTarget);
    }
    if (whole < source.cols) Row(target, row).store(whole, hn::Mul(Row(source, row).load(whole), factor));
  }
}

void scale_any_rows(const Tensor& source, const float* factors, const Tensor& target) {
  if (source.dtype == DType::F32 && target.dtype == DType::BF16) {
    return scale_rows_typed<DType::F32, DType::BF16>(source, factors, target);
  }
  if (source.dtype == DType::F32 && target.dtype == DType::F32) {
    return scale_rows_typed<DType::F32, DType::F32>(source, factors, target);
  }
  if (source.dtype == DType::BF16 && target.dtype == DType::BF16) {
    return scale_rows_typed<DType::BF16, DType::BF16>(source, factors, target);
  }
  for (int64_t row = 0; row < source.rows; ++row) {
    const Floats factor = splat(factors == nullptr ? 1 : factors[row]);
    const Row from(source, row);
    const Row to(target, row);
    for (int64_t col = 0; col < from.size(); col += kLanes) to.store(col, hn::Mul(from.load(col), factor));
  }
}

template <DType kType>
HWY_INLINE void snapshot_typed(const Tensor matrix, const Tensor snapshot, float factor) {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    float* values = matrix.as<float>() + row * matrix.stride;
    std::byte* copy = snapshot.data + row * snapshot.stride * size_of(kType);
    for (int64_t col = 0; col < matrix.cols; col += kLanes) {
      const Floats before = hn::Load(kFloats, values + col);
      store_vector(before, copy + col * size_of(kType), kType);
      hn::Store(hn::Mul(before, splat(factor)), kFloats, values + col);
    }
  }
}

void snapshot_any(const Tensor& matrix, const Tensor& snapshot, float factor) {
  if (snapshot.dtype == DType::BF16) return snapshot_typed<DType::BF16>(matrix, snapshot, factor);
  snapshot_typed<DType::F32>(matrix, snapshot, factor);
}

void add_any_reads(const Tensor base, const float* factors, const Tensor reads, const Tensor out) {
  for (int64_t row = 0; row < out.rows; ++row) {
    const Row from(base, row);
    const Row to(out, row);
    const float* read = reads.as<float>(row);
    const Floats factor = splat(factors[row]);
    for (int64_t col = 0; col < to.size(); col += kLanes) {
      to.store(col, hn::MulAdd(hn::Load(kFloats, read + col), factor, from.load(col)));
    }
  }
}

void dot_any_rows(const Tensor a, const Tensor b, float* dots, const Tensor total) {
  for (int64_t row = 0; row < a.rows; ++row) {
    const Row part(b, row);
    dots[row] = dot(Row(a, row), part);
    const Row sum(total, row);
    for (int64_t col = 0; sum && col < part.size(); col += kLanes) sum.add(col, part.load(col));
  }
}

float dot_any_matrices(const Tensor a, const Tensor b) {
  Floats total = zeros();
  for (int64_t row = 0; row < a.rows; ++row) {
    const Row left(a, row);
    const Row right(b, row);
    Floats sum = zeros();
    for (int64_t col = 0; col < a.cols; col += kLanes) sum = hn::MulAdd(left.load(col), right.load(col), sum);
    total = hn::Add(total, sum);
  }
  return sum_of(total);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {
namespace {

HWY_EXPORT(scale_any_rows);
HWY_EXPORT(snapshot_any);
HWY_EXPORT(add_any_reads);
HWY_EXPORT(dot_any_rows);
HWY_EXPORT(dot_any_matrices);

}  // namespace

float element_of(const Tensor& tensor, int64_t row, int64_t col) {
  if (tensor.dtype == DType::BF16) return hwy::F32FromBF16(tensor.as<hwy::bfloat16_t>(row)[col]);
  if (tensor.dtype == DType::F32) return tensor.as<float>(row)[col];
  float value = 0;
  convert_floats(tensor.address(row, col), tensor.dtype, &value, DType::F32, 1);
  return value;
}

void read_state(const float* source, const Tensor& matrix) {
  clear(matrix);
  for (int64_t row = 0; source != nullptr && row < matrix.rows; ++row)
    std::copy_n(source + row * matrix.cols, matrix.cols, matrix.as<float>(row));
}

void write_state(const Tensor& matrix, float* target) {
  for (int64_t row = 0; row < matrix.rows; ++row)
    std::copy_n(matrix.as<float>(row), matrix.cols, target + row * matrix.cols);
}

void scale_rows(const Tensor& source, const float* factors, const Tensor& target) {
  HWY_DYNAMIC_DISPATCH(scale_any_rows)(source, factors, target);
}

void snapshot_and_scale(const Tensor& matrix, const Tensor& snapshot, float factor) {
  HWY_DYNAMIC_DISPATCH(snapshot_any)(matrix, snapshot, factor);
}

void add_reads(const Tensor& base, const float* factors, const Tensor& reads, const Tensor& out) {
  HWY_DYNAMIC_DISPATCH(add_any_reads)(base, factors, reads, out);
}

void dot_rows(const Tensor& a, const Tensor& b, float* dots, const Tensor& total) {
  HWY_DYNAMIC_DISPATCH(dot_any_rows)(a, b, dots, total);
}

float dot_matrices(const Tensor& a, const Tensor& b) { return HWY_DYNAMIC_DISPATCH(dot_any_matrices)(a, b); }

void store_column(const float* values, const Tensor& column) {
  for (int64_t row = 0; row < column.rows; ++row)
    convert_floats(values + row, DType::F32, column.address(row), column.dtype, 1);
}

}  // namespace ferrule::cpu
#endif
