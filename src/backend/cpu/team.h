#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "core/tensor.h"

namespace ferrule::cpu {

// Hands out pieces of scratch memory. Without memory it only counts, so one constructor can both size a kernel's
// buffers and place them.
class Carver {
 public:
  Carver() = default;
  explicit Carver(std::byte* memory) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* piece = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(static_cast<size_t>(count) * sizeof(T), kCacheLineBytes);
    return reinterpret_cast<T*>(piece);
  }
  Tensor take(DType dtype, int64_t rows, int64_t cols) {
    return {take<std::byte>(rows * cols * static_cast<int64_t>(size_of(dtype))), dtype, rows, cols, cols};
  }
  size_t used() const { return used_; }

  static constexpr size_t kCacheLineBytes = 64;

 private:
  std::byte* memory_ = nullptr;
  size_t used_ = 0;
};

template <class Buffers, class... Sizes>
size_t bytes_of(const Sizes&... sizes) {
  Carver counter;
  [[maybe_unused]] const Buffers buffers(counter, sizes...);
  return counter.used();
}

class Board;

// Instructions for integer products that Highway does not choose by itself.
enum class IntegerUnit : uint8_t {
  None,
  Amx,      // Intel's matrix unit
  DotProd,  // Arm's sdot
  I8mm,     // Arm's smmla, and sdot
};

// The threads and scratch memory that a call runs with.
struct Team {
  using Call = void (*)(const void* work, int64_t task, int thread);

  int threads;
  std::byte* scratch;
  Board* board;
  IntegerUnit integer_unit = IntegerUnit::None;

  // Runs work(task, thread) for every task below `count`. Whichever thread is free takes the next task, so for
  // results to repeat, `thread` may choose nothing but a buffer.
  template <class Work>
  void for_each(int64_t count, const Work& work) const {
    run(count, &work,
        [](const void* self, int64_t task, int thread) { (*static_cast<const Work*>(self))(task, thread); });
  }

  // Runs work(row) for every row, in tasks large enough to be worth a thread.
  template <class Work>
  void for_each_row(int64_t rows, int64_t cols, const Work& work) const {
    const int64_t step = ceil_div(kTaskElements, cols);
    for_each(ceil_div(rows, step), [&](int64_t task, int) {
      for (int64_t row = task * step; row < std::min(rows, (task + 1) * step); ++row) work(row);
    });
  }

  // Runs work(row, first, end) over a tensor, with long rows cut into ranges of columns.
  template <class Work>
  void for_each_range(const Tensor& tensor, const Work& work) const {
    const int64_t ranges = ceil_div(tensor.cols, kTaskElements);
    for_each_row(tensor.rows * ranges, std::min(tensor.cols, kTaskElements), [&](int64_t index) {
      const int64_t first = index % ranges * kTaskElements;
      work(index / ranges, first, std::min(tensor.cols, first + kTaskElements));
    });
  }

  // One thread's buffers, where the scratch holds a set for each.
  template <class Buffers, class... Sizes>
  Buffers buffers(int thread, const Sizes&... sizes) const {
    Carver carver(scratch + thread * bytes_of<Buffers>(sizes...));
    return Buffers(carver, sizes...);
  }

  // The same threads, with the scratch past `bytes`.
  Team after(size_t bytes) const { return {threads, scratch + bytes, board, integer_unit}; }
  // For a task to run kernels by itself, where the scratch holds `bytes` for each thread.
  Team alone(int thread, size_t bytes) const { return {1, scratch + thread * bytes, nullptr, integer_unit}; }

 private:
  static constexpr int64_t kTaskElements = 32768;

  void run(int64_t count, const void* work, Call call) const;
};

// Runs `lead` on this thread, while the others stand by for its tasks in one OpenMP region. Unlike a region for each
// kernel, this waits for tasks and not for threads, so a core that another program holds does not stall every kernel.
void with_team(int threads, std::byte* scratch, const std::function<void(const Team&)>& lead);

struct Range {
  int64_t first;
  int64_t end;

  int64_t size() const { return end - first; }
};

// One of `parts` nearly equal ranges of `total`, which start at multiples of `step`.
inline Range share(int64_t total, int64_t parts, int64_t part, int64_t step = 1) {
  const int64_t steps = ceil_div(total, step);
  return {steps * part / parts * step, std::min(total, steps * (part + 1) / parts * step)};
}

// A task for each thread, and more while each has `long_task` of the work, so that a slow thread holds up little.
inline int64_t balanced_tasks(int64_t work, int64_t long_task, int threads, int64_t most_each = 16) {
  return threads * std::clamp<int64_t>(work / long_task / threads, 1, most_each);
}

}  // namespace ferrule::cpu
