#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/expert_names.h"

namespace ferrule {

// Where checkpoints hold one projection of a layer's experts, or its biases, unless they stack it by itself as MLX
// does. In memory it is such a stack, [experts * outputs, inputs].
struct ExpertLayout {
  ExpertMatrix matrix = ExpertMatrix::Gate;
  int64_t experts = 0;
  int64_t outputs = 0;
  int64_t inputs = 0;  // 1 for biases
  bool is_bias = false;

  // The parameter that transformers holds it in, [experts, parts * outputs, inputs], and which part of that it is.
  std::string fused;
  int64_t part = 0;
  int64_t parts = 1;
  bool interleaved = false;  // the parts' rows alternate, rather than follow each other
  bool transposed = false;   // it is [experts, inputs, parts * outputs], unless it is quantized
  // The tensor of that form in the makers' checkpoints. Empty if they have a tensor for each expert.
  std::string published_fused;
  bool may_be_mxfp4 = false;  // they also store it as the tensors mxfp4_blocks() and mxfp4_scales()
  // What stands before and after an expert's number in the name of its own tensor.
  std::string prefix;
  std::string suffix;

  bool empty() const { return fused.empty(); }
  std::string of_expert(int64_t index) const { return prefix + std::to_string(index) + suffix; }
  std::string mxfp4_blocks() const { return published_fused + "_blocks"; }
  std::string mxfp4_scales() const { return published_fused + "_scales"; }

  std::vector<int64_t> fused_shape() const;
  // The row of the fused tensor, before any transposition, that a row of the stack is.
  int64_t fused_row(int64_t row) const;
  // Whether an expert's share of the fused tensor is in another order than in the stack.
  bool is_reordered() const { return interleaved || transposed || is_bias; }
  // Copies whole rows of the stack to their places in a window on the fused tensor, which starts at its element
  // `first`. What belongs outside the window is passed over.
  void scatter(int64_t first_row, std::span<const std::byte> rows, size_t element_size, int64_t first,
               std::span<std::byte> window) const;
};

}  // namespace ferrule
