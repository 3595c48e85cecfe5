#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

// Telling models apart by a few of their weights, where a hash would also tell a model from its own conversions.
namespace ferrule {

struct WeightSamples {
  // By tensor. Those of a matrix are runs of neighbours in a row, each starting at a multiple of 16.
  std::map<std::string, std::vector<float>> norms, matrices;
  bool quantized = false;  // as the checkpoint's config says
};

// Estimates the relative error that rounding to a grid left in such runs. For a uniform grid that is the chance of two
// neighbours being equal, so it also shows in a copy that was dequantized.
double rounding_error(std::span<const float> runs);

struct WeightDifference {
  std::string tensor;
  double share = 0;  // the distance, relative to the tensor's size
};

// The largest difference that neither another float type nor quantization explains, among the tensors that both have.
std::optional<WeightDifference> find_difference(const WeightSamples& a, const WeightSamples& b);

}  // namespace ferrule
