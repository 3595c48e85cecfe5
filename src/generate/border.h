#pragma once

#include <span>
#include <string>
#include <vector>

#include "ops/stream.h"

namespace ferrule {

class Group;

// What a stage of a pipeline hands to the next: the rows of each BorderPart that the step has. Between linked GPUs
// they go directly, and else through host memory.
class Border {
 public:
  // A part is absent if the step has no such.
  static void send(Group& group, Stream& stream, std::span<const Tensor> parts);
  // Waits as long as the ranks are alive: rank 0 waits for the same step, and keeps its deadline.
  static Border await(Group& group);

  bool has(size_t part) const { return present_.at(part) != 0; }
  // Once, with a target for each part that it has.
  void take(Stream& stream, std::span<const Tensor> present) const;

  void fields(auto& io) { io(present_, rows_); }

 private:
  Group* group_ = nullptr;
  std::vector<uint8_t> present_;
  std::vector<std::string> rows_;  // of the parts that are present, unless the link carries them
};

}  // namespace ferrule
