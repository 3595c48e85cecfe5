#pragma once

#include <array>

#include "backend/cpu/team.h"

namespace ferrule::cpu {

[[gnu::always_inline]] inline void prefetch(const std::byte* line) {
  __builtin_prefetch(line, /*for writing=*/0, /*into the second-level cache=*/2);
}

// Memory that a thread will need next. A product fetches it bit by bit between its multiplications, since the
// hardware does not foresee short runs of many rows, and fetching them in one go would stall.
class Lookahead {
 public:
  Lookahead() = default;
  explicit Lookahead(const Tensor& region) { add(region); }

  // At most four.
  void add(const Tensor& region) {
    if (region.count() <= 0) return;
    const auto element = static_cast<int64_t>(size_of(region.dtype));
    regions_[count_++] = {region.data, region.rows, region.cols * element, region.stride * element};
    pieces_ += region.rows * ceil_div(region.cols * element, kPieceBytes);
  }

  // Spreads what is left over this many calls of fetch().
  void spread_over(int64_t fetches) { pace_ = ceil_div(pieces_, fetches); }

  [[gnu::always_inline]] void fetch() {
    for (int64_t i = 0; i < pace_ && pieces_ > 0; ++i) {
      Region& region = regions_[current_];
      const std::byte* piece = region.row + offset_;
#pragma GCC unroll 4
      for (int64_t line = 0; line < kPieceBytes; line += Carver::kCacheLineBytes) {
        prefetch(piece + line);
      }
      --pieces_;
      offset_ += kPieceBytes;
      if (offset_ < region.row_bytes) continue;
      offset_ = 0;
      region.row += region.step;
      if (--region.rows == 0) ++current_;
    }
  }

 private:
  static constexpr int64_t kPieceBytes = 4 * Carver::kCacheLineBytes;

  struct Region {
    const std::byte* row;
    int64_t rows;
    int64_t row_bytes;
    int64_t step;
  };

  std::array<Region, 4> regions_{};
  size_t count_ = 0;
  size_t current_ = 0;
  int64_t offset_ = 0;
  int64_t pieces_ = 0;
  int64_t pace_ = 0;
};

}  // namespace ferrule::cpu
