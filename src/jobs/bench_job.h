#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/runtime.h"

namespace ferrule {

struct BenchOptions {
  ModelOptions model;                 // without a model: Qwen3-0.6B's dimensions, with random weights
  std::vector<std::string> datasets;  // without any: generated records of the same lengths as the reference workload's
  int64_t batch_size = 8;
  int64_t steps = 0;  // 0 for 3 on a CPU and 300 on a GPU
  int64_t depth = 0;  // tokens before each prompt, which are in the cache already
  int64_t prompt_tokens = 128;
  int64_t decode_tokens = 128;
  int64_t sequences = 1;  // generated at once
  bool quantize_cache = false;
  bool training = true;
};

// A speed in tokens/s, beside the most that this machine's matrix products or memory allow.
struct Speed {
  double reached = 0;
  double limit = 0;
};

struct BenchResult {
  std::string device;
  DType dtype = DType::BF16;
  double flops = 0;
  double bytes_per_s = 0;
  Speed train, prefill, decode;
  double output_tokens_per_s = 0;  // of all sequences, with their prefill in the time
  double first_loss = 0;
  double last_loss = 0;
  size_t train_peak_bytes = 0;
};

BenchResult run_bench(const BenchOptions& options);

}  // namespace ferrule
