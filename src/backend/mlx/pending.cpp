#include "backend/mlx/pending.h"

#include <algorithm>

namespace ferrule::mlx {
namespace {

using Entry = PendingValues::Entry;

// A part of a read, and its place there.
struct Part {
  Rect rect;
  array value;
};

Rect whole(const Tensor& tensor) { return {0, 0, tensor.rows, tensor.cols}; }

bool same_elements(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.count() != b.count()) return false;
  return (a.contiguous() && b.contiguous()) || a == b;
}

void cover(Entry& entry, const Tensor& newer) {
  if (newer.contiguous()) subtract(entry.live_spans, span_of(newer));
  if (entry.live_spans.empty()) return;
  if (const auto places = place_in(entry.tensor, newer)) {
    for (const Rect& place : *places) subtract(entry.live_rects, place);
  }
}

array cut_out(const Entry& entry, const Rect& rect) {
  const array matrix = mx::reshape(entry.value, dims(entry.tensor.rows, entry.tensor.cols));
  return mx::slice(matrix, dims(rect.row, rect.col), dims(rect.row + rect.rows, rect.col + rect.cols));
}

// The tensor's elements in any shape, if they all lie in the entry.
std::optional<array> within(const Entry& entry, const Tensor& tensor) {
  if (same_elements(entry.tensor, tensor)) return entry.value;
  if (!span_of(entry.tensor).contains(span_of(tensor))) return std::nullopt;
  if (const auto places = place_in(entry.tensor, tensor)) {
    const Rect inside = intersection(places->front(), whole(entry.tensor));
    if (inside.rows == tensor.rows && inside.cols == tensor.cols) return cut_out(entry, inside);
  }
  const auto element = static_cast<int64_t>(size_of(tensor.dtype));
  const int64_t offset = tensor.data - entry.tensor.data;
  if (entry.tensor.dtype != tensor.dtype || !entry.tensor.contiguous() || !tensor.contiguous() || offset % element != 0)
    return std::nullopt;
  return part(mx::flatten(entry.value), 0, offset / element, tensor.count());
}

std::optional<array> read_within(Entry& entry, const Tensor& tensor, const mx::Shape& shape) {
  for (const auto& [read, value] : entry.earlier_reads) {
    if (read == tensor && value.shape() == shape) return value;
  }
  const std::optional<array> elements = within(entry, tensor);
  if (!elements) return std::nullopt;
  return entry.earlier_reads.emplace_back(tensor, mx::reshape(*elements, shape)).second;
}

std::optional<array> join(std::vector<Part>& parts, const Tensor& tensor) {
  const bool stacked = std::ranges::all_of(parts, [&](const Part& one) { return one.rect.cols == tensor.cols; });
  if (!stacked && !std::ranges::all_of(parts, [&](const Part& one) { return one.rect.rows == tensor.rows; }))
    return std::nullopt;
  std::ranges::sort(parts, {}, [](const Part& one) { return one.rect.row + one.rect.col; });
  Arrays values;
  for (const Part& one : parts) values.push_back(one.value);
  return mx::concatenate(std::move(values), stacked ? 0 : 1);
}

}  // namespace

void PendingValues::add(const Tensor& tensor, const array& value) {
  const Span span = span_of(tensor);
  for (Entry& entry : entries_) {
    if (span_of(entry.tensor).overlaps(span)) cover(entry, tensor);
  }
  std::erase_if(entries_, [](const Entry& entry) { return entry.live_rects.empty() || entry.live_spans.empty(); });
  entries_.push_back({tensor, value, false, {whole(tensor)}, {span}, {}});
}

bool PendingValues::overlap(const Tensor& tensor) const {
  const Span span = span_of(tensor);
  return std::ranges::any_of(entries_, [&](const Entry& entry) { return span_of(entry.tensor).overlaps(span); });
}

std::optional<array> PendingValues::read(const Tensor& tensor, const mx::Shape& shape, const Buffers& buffers,
                                         size_t& copied_bytes) {
  const Span span = span_of(tensor);
  std::vector<Rect> missing = {whole(tensor)};
  std::vector<Part> parts;
  for (auto entry = entries_.rbegin(); entry != entries_.rend() && !missing.empty(); ++entry) {
    if (!span_of(entry->tensor).overlaps(span)) continue;
    if (parts.empty()) {
      if (std::optional<array> value = read_within(*entry, tensor, shape)) return value;
    }
    const auto places = place_in(tensor, entry->tensor);
    if (!places) return std::nullopt;
    for (const Rect& place : *places) {
      for (const Rect& rect : missing) {
        const Rect found = intersection(rect, place);
        if (found.empty()) continue;
        parts.push_back(
            {found, cut_out(*entry, {found.row - place.row, found.col - place.col, found.rows, found.cols})});
      }
      subtract(missing, place);
    }
  }
  if (parts.empty()) return buffers.view(tensor, shape);
  for (const Rect& rect : missing)
    parts.push_back({rect, buffers.view(tensor.row_range(rect.row, rect.rows).col_range(rect.col, rect.cols))});
  const std::optional<array> joined = join(parts, tensor);
  if (!joined) return std::nullopt;
  copied_bytes += tensor.bytes();
  return mx::reshape(*joined, shape);
}

}  // namespace ferrule::mlx
