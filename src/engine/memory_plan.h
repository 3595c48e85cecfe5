#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferrule {

// What a job needs of one kind of memory, and what it may have.
struct PoolPlan {
  std::string name;  // "cpu", "cuda:N" or "disk"
  std::vector<std::pair<std::string, size_t>> parts;
  size_t budget = 0;
  bool limited_by_flag = false;

  void add(const std::string& part, size_t bytes);
  size_t peak() const;
  bool fits() const { return peak() <= budget; }
};

struct PlacedBlocks {
  std::string name;  // such as "layers 3 to 27"
  std::string home;  // a pool's name
  size_t bytes = 0;
};

struct MemoryPlan {
  std::vector<PoolPlan> pools;  // the computing device's first
  std::vector<PlacedBlocks> placement;
  std::string choices;  // such as "micro-batches of up to 1536 tokens"
  std::string advice;   // the flags that would make the job smaller

  bool fits() const;
  // Whether some weights are not on the computing device.
  bool spreads() const;
  // Throws MemoryError with the figures unless it fits, and else says what it moved.
  void require_fit() const;
  std::string summary() const;
};

}  // namespace ferrule
