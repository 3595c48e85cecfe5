#include "core/error.h"

#include <fmt/format.h>

namespace ferrule {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string format_bytes(size_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 0x1p30) return fmt::format("{:.2f} GiB", size / 0x1p30);
  if (size >= 0x1p20) return fmt::format("{:.1f} MiB", size / 0x1p20);
  if (size >= 0x1p10) return fmt::format("{:.1f} KiB", size / 0x1p10);
  return fmt::format("{} bytes", bytes);
}

MemoryError::MemoryError(const std::string& message, size_t needed, size_t available)
    : Error("{}", message), needed_bytes(needed), available_bytes(available) {}

}  // namespace ferrule
