#pragma once

#include <cstddef>

// A template comes with a model, from anyone. These bounds make every one end soon, within the stack.
namespace ferrule::jinja {

// A fuzzer's sanitizers would take minutes to reach the real bounds. Smaller ones also make uncounted work stand out.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr size_t kMebibyte = size_t{1} << 11;
#else
constexpr size_t kMebibyte = size_t{1} << 20;
#endif

constexpr size_t kMaxSourceBytes = size_t{1} << 20;
constexpr size_t kMaxTextBytes = 64 * kMebibyte;
constexpr size_t kMaxRange = 100'000;
constexpr int kMaxSyntaxDepth = 200;
constexpr int kMaxValueDepth = 200;
constexpr int kMaxEvaluationDepth = 400;

// Work is counted in bytes made or read, so its bound also bounds memory.
constexpr size_t kMaxWork = 1024 * kMebibyte;
constexpr size_t kStepWork = 32;

// Starts this thread's count afresh.
void reset_work();
// Throws InputError past kMaxWork.
void spend(size_t work);
// Throws InputError past kMaxTextBytes.
void check_text_size(size_t bytes);

// Holds one level of a recursion while it lives, and throws InputError past the limit.
class Nesting {
 public:
  Nesting(int& depth, int limit);
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace ferrule::jinja
