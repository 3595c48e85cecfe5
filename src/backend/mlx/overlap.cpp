#include "backend/mlx/overlap.h"

#include <algorithm>
#include <utility>

namespace ferrule::mlx {

Rect intersection(const Rect& a, const Rect& b) {
  const int64_t row = std::max(a.row, b.row);
  const int64_t col = std::max(a.col, b.col);
  return {row, col, std::min(a.row + a.rows, b.row + b.rows) - row, std::min(a.col + a.cols, b.col + b.cols) - col};
}

std::optional<std::array<Rect, 2>> place_in(const Tensor& frame, const Tensor& other) {
  const auto element = static_cast<int64_t>(size_of(frame.dtype));
  const int64_t bytes = other.data - frame.data;
  if (frame.dtype != other.dtype || bytes % element != 0) return std::nullopt;
  const int64_t offset = bytes / element;
  if (frame.rows == 1 && other.rows == 1) return std::array{Rect{0, offset, 1, other.cols}, Rect{}};

  // A single row has any stride.
  const int64_t stride = frame.rows > 1 ? frame.stride : other.stride;
  if ((other.rows > 1 && other.stride != stride) || std::max(frame.cols, other.cols) > stride) return std::nullopt;
  const int64_t col = (offset % stride + stride) % stride;
  const int64_t row = (offset - col) / stride;
  return std::array{Rect{row, col, other.rows, other.cols}, Rect{row + 1, col - stride, other.rows, other.cols}};
}

void subtract(std::vector<Rect>& rects, const Rect& hole) {
  for (const Rect& rect : std::exchange(rects, {})) {
    const Rect cut = intersection(rect, hole);
    if (cut.empty()) {
      rects.push_back(rect);
      continue;
    }
    const int64_t below = cut.row + cut.rows;
    const int64_t right = cut.col + cut.cols;
    for (const Rect& rest : {Rect{rect.row, rect.col, cut.row - rect.row, rect.cols},
                             Rect{below, rect.col, rect.row + rect.rows - below, rect.cols},
                             Rect{cut.row, rect.col, cut.rows, cut.col - rect.col},
                             Rect{cut.row, right, cut.rows, rect.col + rect.cols - right}}) {
      if (!rest.empty()) rects.push_back(rest);
    }
  }
}

void subtract(std::vector<Span>& spans, const Span& hole) {
  for (const Span& span : std::exchange(spans, {})) {
    if (span.begin < hole.begin) spans.push_back({span.begin, std::min(span.end, hole.begin)});
    if (hole.end < span.end) spans.push_back({std::max(span.begin, hole.end), span.end});
  }
}

}  // namespace ferrule::mlx
