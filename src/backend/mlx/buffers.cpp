#include "backend/mlx/buffers.h"

#include <mlx/memory.h>

#include "backend/mlx/overlap.h"
#include "core/error.h"

namespace ferrule::mlx {
namespace {

// MLX's kernels choose their loops by these flags, and check nothing.
bool is_dense(const mx::Shape& shape, const mx::Strides& strides, bool rows_first) {
  int64_t expected = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    const size_t axis = rows_first ? shape.size() - 1 - i : i;
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

}  // namespace

std::byte* Buffers::allocate(size_t bytes) {
  try {
    mx::allocator::Data data = mx::allocator::malloc(bytes + kAlignment);
    auto* base = static_cast<std::byte*>(data.buffer().raw_ptr());
    if (base == nullptr) return nullptr;
    std::byte* memory = base + (kAlignment - reinterpret_cast<uintptr_t>(base) % kAlignment) % kAlignment;
    by_address_.emplace(memory, Buffer{std::move(data), base, memory + bytes});
    return memory;
  } catch (const std::runtime_error&) {
    return nullptr;
  }
}

void Buffers::release(std::byte* memory) {
  by_address_.erase(memory);
  // Else the allocator would keep the arena for reuse.
  mx::clear_cache();
}

array Buffers::view(const Tensor& tensor, const mx::Shape& shape) const {
  mx::Strides strides(shape.size());
  int64_t inner = 1;
  for (size_t axis = shape.size(); axis-- > 0; inner *= shape[axis])
    strides[axis] = tensor.contiguous() || inner < tensor.cols ? inner : inner / tensor.cols * tensor.stride;
  return strided_view(tensor, shape, strides);
}

array Buffers::transposed_view(const Tensor& tensor) const {
  return strided_view(tensor, dims(tensor.cols, tensor.rows), {1, tensor.rows > 1 ? tensor.stride : tensor.cols});
}

array Buffers::strided_view(const Tensor& tensor, const mx::Shape& shape, const mx::Strides& strides) const {
  const Span span = span_of(tensor);
  const auto after = by_address_.upper_bound(span.begin);
  if (after == by_address_.begin() || std::prev(after)->second.end < span.end)
    throw Error("a {} x {} tensor lies outside the memory of the MLX device", tensor.rows, tensor.cols);
  const Buffer& buffer = std::prev(after)->second;

  array values(shape, type_of(tensor.dtype), nullptr, {});
  const array::Flags flags{tensor.contiguous(), is_dense(shape, strides, true), is_dense(shape, strides, false)};
  // MLX never reuses memory that it does not own for a result.
  values.set_data(mx::allocator::Data(buffer.data.buffer(), nullptr), (span.end - span.begin) / size_of(tensor.dtype),
                  strides, flags, span.begin - buffer.base);
  values.set_status(array::Status::available);
  return values;
}

}  // namespace ferrule::mlx
