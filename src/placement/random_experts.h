#pragma once

#include <cstdint>
#include <list>
#include <mutex>
#include <vector>

#include "ops/weight.h"

namespace ferrule {

// Random values for experts, at the speed of copying. Each run of 128 values in a row is drawn from a small stock,
// which is quantized once. Runs are whole groups of every format, so the result is what quantizing the rows would give.
class RandomExperts {
 public:
  static constexpr int64_t kRunValues = 128;
  static constexpr int64_t kRuns = 2048;

  // `stock` gives the kRuns rows of random values that experts are pieced together from.
  explicit RandomExperts(RowReader stock) : read_stock_(std::move(stock)) {}

  // Several threads may read at once.
  void read(uint64_t key, int64_t first_row, const WeightMatrix& target);

 private:
  struct Stock {
    std::list<std::vector<std::byte>> planes;
    WeightMatrix runs;
  };

  WeightMatrix stock_in(const WeightFormat& format);

  RowReader read_stock_;
  std::mutex mutex_;
  std::list<Stock> stocks_;
};

}  // namespace ferrule
