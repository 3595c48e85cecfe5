#pragma once

#include <atomic>

namespace ferrule {

// While it lives, os::stop_requested() is false: for work that a stopping job still has to do, or must not leave
// half done. The request is not lost.
class StopDeferral {
 public:
  StopDeferral() { ++depth_; }
  StopDeferral(const StopDeferral&) = delete;
  StopDeferral& operator=(const StopDeferral&) = delete;
  ~StopDeferral() { --depth_; }

  static bool active() { return depth_ > 0; }

 private:
  static inline std::atomic<int> depth_ = 0;
};

}  // namespace ferrule
