#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace ferrule {

struct Schedule {
  std::string shape = "cosine";  // constant, linear, cosine, cosine_with_restarts, polynomial or wsd
  double peak = 2e-4;
  std::optional<double> floor;  // 0, and for polynomial 1e-7 as in transformers
  int64_t warmup_steps = 0;
  double warmup_ratio = 0;  // of all steps; used where warmup_steps is 0
  int64_t cycles = 1;
  double power = 1;
  double stable_ratio = 0.7;  // the share of wsd's steps after warm-up that stay at the peak

  // The rate of update `index`, from 0, in a run of `total`.
  double rate(int64_t index, int64_t total) const;
  bool depends_on_total() const { return shape != "constant" || (warmup_steps == 0 && warmup_ratio > 0); }
};

}  // namespace ferrule
