#pragma once

#include <cstdint>
#include <string>

namespace ferrule {

// Where checkpoints hold one projection of a layer's experts, unless they stack it by itself as MLX does.
struct ExpertLayout {
  // The parameter that transformers holds it in, [experts, parts * outputs, inputs], and which part of that it is.
  std::string fused;
  int64_t part = 0;
  int64_t parts = 1;
  // The tensor of that shape in the makers' checkpoints. Empty if they have a tensor for each expert.
  std::string published_fused;
  // What stands before and after an expert's number in the name of its own tensor.
  std::string prefix;
  std::string suffix;

  std::string of_expert(int64_t index) const { return prefix + std::to_string(index) + suffix; }
};

}  // namespace ferrule
