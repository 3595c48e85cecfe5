#pragma once

#include <string>
#include <vector>

#include "nn/config.h"

namespace ferrule {

struct Rope {
  Config scaling;  // the section that holds its settings
  std::string type;
  double theta = 0;
  double factor = 1;
  int64_t original_context = 0;

  std::vector<float> frequencies;  // one for each pair that is rotated
  float magnitude = 1;
  double score_gain = 1;  // what DeepSeek's attention multiplies its scale by
  int64_t context = 0;    // the positions that the model, with its scaling, is made for

  // 0 for a sliding window that is never filled.
  int64_t effective_window(int64_t window) const { return window < context ? window : 0; }
};

// From the old keys (rope_theta, rope_scaling) or the new (rope_parameters). Other scalings than linear,
// llama3 and yarn are refused.
Rope read_rope(const Config& config, int64_t rotated_dims);

// How many of a head's first elements are rotated.
int64_t read_rotated_dims(const Config& config, int64_t head_dim);
void refuse_partial_rotation(const Config& config);

}  // namespace ferrule
