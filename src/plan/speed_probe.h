#pragma once

#include "nn/model.h"

namespace ferrule {

struct PeakSpeeds {
  double flops = 0;
  double bytes_per_s = 0;
};

// Of a large matrix product, and of reading weights as decoding does. It takes at most half of `room` bytes,
// and gives them back.
PeakSpeeds measure_peak_speeds(Device& device, DType dtype, int threads, size_t room);
// In bytes a second, reading a matrix of about that size as decoding does. The memory is given back.
double measure_bandwidth(Device& device, DType dtype, size_t bytes);
// How much of a parameter a decoded token is multiplied by: all of a matrix, the chosen experts, and nothing else.
double share_read_for_a_token(const Model& model, const Parameter& parameter);

}  // namespace ferrule
