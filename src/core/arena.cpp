#include "core/arena.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace ferrule {
namespace {

// Counted tensors need an address that is aligned and not null. Nothing reads it.
constexpr uintptr_t kCountingBase = uintptr_t{1} << 60;
// Far above any machine's memory, and low enough that sums of sizes cannot wrap around.
constexpr size_t kCountingLimit = size_t{1} << 58;

}  // namespace

Arena::Arena(std::string name) : name_(std::move(name)) {}

void Arena::assign(std::span<std::byte> memory) {
  memory_ = memory;
  counting_ = false;
  used_ = peak_ = 0;
}

Tensor Arena::take(DType dtype, int64_t rows, int64_t cols) {
  const size_t capacity = counting_ ? kCountingLimit : memory_.size();
  const double exact = static_cast<double>(rows) * static_cast<double>(cols) * static_cast<double>(size_of(dtype));
  const auto bytes = round_up(static_cast<size_t>(std::min(exact, 0x1p59)), kAlignment);
  if (bytes > capacity - used_) {
    throw MemoryError(format_text("no room for a {} x {} {} tensor in the {}, which holds {} and has {} in use", rows,
                                  cols, name_of(dtype), name_, format_bytes(capacity), format_bytes(used_)),
                      used_ + bytes, capacity);
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  std::byte* data = counting_ ? reinterpret_cast<std::byte*>(kCountingBase + used_) : memory_.data() + used_;
  used_ += bytes;
  peak_ = std::max(peak_, used_);
  return {data, dtype, rows, cols, cols};
}

}  // namespace ferrule
