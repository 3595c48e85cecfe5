#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/tensor.h"

// How two strided views of one arena overlap.
namespace ferrule::mlx {

// The addresses from a view's first byte to its last, gaps between rows included.
struct Span {
  const std::byte* begin;
  const std::byte* end;

  bool overlaps(const Span& other) const { return begin < other.end && other.begin < end; }
  bool contains(const Span& other) const { return begin <= other.begin && other.end <= end; }
};

inline Span span_of(const Tensor& tensor) { return {tensor.data, tensor.address(tensor.rows - 1, tensor.cols)}; }

struct Rect {
  int64_t row = 0;
  int64_t col = 0;
  int64_t rows = 0;
  int64_t cols = 0;

  bool empty() const { return rows <= 0 || cols <= 0; }
};

Rect intersection(const Rect& a, const Rect& b);

// The rectangles that `other` covers in the rows and columns of `frame`, which they may reach beyond. There are two,
// since a row of `other` may run on into the frame's next row. Empty if the views differ in type or stride.
std::optional<std::array<Rect, 2>> place_in(const Tensor& frame, const Tensor& other);

void subtract(std::vector<Rect>& rects, const Rect& hole);
void subtract(std::vector<Span>& spans, const Span& hole);

}  // namespace ferrule::mlx
