#pragma once

#include <cstring>

#include "backend/cpu/sequences.h"
#include "backend/kernels/latent.h"

namespace ferrule::cpu {

// The keys that one token sees or was given, numbered from 0 in rising position.
class TokenKeys {
 public:
  TokenKeys(const kernel::KeyRows& keys, int64_t token, const Tensor& chosen = {})
      : rows_(keys.rows), size_(keys.positions.as<int32_t>()[token] + int64_t{1}), first_row_(token + 1 - size_) {
    if (keys.block_table) {
      const auto* ends = keys.offsets.as<int32_t>() + 1;
      blocks_ = keys.block_table.as<int32_t>(std::upper_bound(ends, ends + keys.block_table.rows, token) - ends);
    }
    if (chosen && size_ > chosen.cols) {
      chosen_ = chosen.as<int32_t>(token);
      size_ = chosen.cols;
    }
  }

  int64_t size() const { return size_; }

  int64_t row(int64_t key) const {
    const int64_t position = chosen_ == nullptr ? key : chosen_[key];
    return blocks_ == nullptr ? first_row_ + position : cache_row(blocks_, position);
  }

  // Without a block table: how many keys lie before a row.
  int64_t before(int64_t row) const {
    if (chosen_ == nullptr) return std::clamp<int64_t>(row - first_row_, 0, size_);
    return std::lower_bound(chosen_, chosen_ + size_, row - first_row_) - chosen_;
  }

  // Gives some keys' rows in place if they are neighbours, and otherwise copied to `room`.
  Tensor gather(Range keys, const Tensor& room) const {
    const int64_t first = row(keys.first);
    int64_t neighbours = 1;
    while (neighbours < keys.size() && row(keys.first + neighbours) == first + neighbours) ++neighbours;
    if (neighbours == keys.size()) return rows_.row_range(first, neighbours);
    for (int64_t i = 0; i < keys.size(); ++i) {
      std::memcpy(room.address(i), rows_.address(row(keys.first + i)), rows_.cols * size_of(rows_.dtype));
    }
    return room.row_range(0, keys.size());
  }

 private:
  Tensor rows_;
  int64_t size_;
  int64_t first_row_;
  const int32_t* blocks_ = nullptr;
  const int32_t* chosen_ = nullptr;
};

// One token's row, with a row for each head.
inline Tensor heads_of(const Tensor& tensor, int64_t token, int64_t size) {
  return tensor.row_range(token, 1).reshaped(tensor.cols / size, size);
}

}  // namespace ferrule::cpu
