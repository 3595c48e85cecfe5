#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferrule {

// The name of the prefix cache's share of host memory in a plan. Only rank 0 has one.
constexpr const char* kPrefixCachePart = "prefix cache";

// What a job needs of one kind of memory, and what it may have.
struct PoolPlan {
  std::string name;  // "cpu", "cuda:N" or "disk"
  std::vector<std::pair<std::string, size_t>> parts;
  size_t budget = 0;
  bool limited_by_flag = false;
  std::string sharer;     // the GPU that computes in this pool, if that is the RAM
  std::string oversized;  // why the budget is lower than the memory: a part is too large for one allocation

  void add(const std::string& part, size_t bytes);
  size_t peak() const;
  bool fits() const { return peak() <= budget; }
  // For messages: its name, or such as "mlx:0 with the CPU".
  std::string title() const { return sharer.empty() ? name : sharer + " with the CPU"; }
  const std::string& device() const { return sharer.empty() ? name : sharer; }
  void fields(auto& io) { io(name, parts, budget, limited_by_flag, sharer, oversized); }
};

// One stage of a model that is split over ranks.
struct RankPlan {
  std::string host;
  size_t first_layer = 0;
  size_t end_layer = 0;
  std::vector<PoolPlan> pools;  // the computing device's first
  size_t read_bytes = 0;        // of its weights, for each token
  double bytes_per_s = 0;       // as measured; 0 on a machine that is only described

  // "layers 3 to 27"
  std::string layers() const;
  void fields(auto& io) { io(host, first_layer, end_layer, pools, read_bytes, bytes_per_s); }
};

struct PlacedBlocks {
  std::string name;  // such as "layers 3 to 27"
  std::string home;  // a pool's name
  size_t bytes = 0;
};

struct MemoryPlan {
  std::vector<PoolPlan> pools;  // the computing device's first
  std::vector<PlacedBlocks> placement;
  std::string choices;          // such as "micro-batches of up to 1536 tokens"
  std::string advice;           // the flags that would make the job smaller
  std::vector<RankPlan> ranks;  // empty in one process; `pools` are those of the first

  bool fits() const { return missing_bytes() == 0; }
  size_t missing_bytes() const;
  // Whether some weights are not on the computing device.
  bool spreads() const;
  // Throws MemoryError with the figures unless it fits, and else says what it moved.
  void require_fit() const;
  std::string summary() const;
};

}  // namespace ferrule
