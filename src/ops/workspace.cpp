#include "ops/workspace.h"

#include <algorithm>

#include "core/error.h"

namespace ferrule {
namespace {

const Arena& largest_arena(const Workspace& workspace) {
  return *std::ranges::max_element(workspace.arenas(), {}, &Arena::peak);
}

}  // namespace

Workspace::Workspace(Device& device)
    : device_(&device), arenas_{Arena("weights"),     Arena("offload slot"), Arena("optimizer"),   Arena("KV cache"),
                                Arena("activations"), Arena("temporaries"),  Arena("temporaries"), Arena("scratch")} {}

void Workspace::count_temporary_bytes(size_t bytes) { temporary_bytes_ = std::max(temporary_bytes_, bytes); }

std::optional<std::string> Workspace::oversized() const {
  const DeviceInfo& info = device_->info();
  const Arena& arena = largest_arena(*this);
  if (info.largest_allocation == 0 || arena.peak() <= info.largest_allocation) return std::nullopt;
  return format_text("the {} would take {} in one piece, but {} allocates at most {} at once", arena.name(),
                     format_bytes(arena.peak()), info.name, format_bytes(info.largest_allocation));
}

Workspace Workspace::reserve(const Workspace& counted) {
  if (const auto reason = counted.oversized())
    throw MemoryError(*reason, largest_arena(counted).peak(), counted.device().info().largest_allocation);
  Workspace reserved(counted.device());
  reserved.temporary_bytes_ = counted.temporary_bytes_;
  reserved.counting_ = false;
  for (size_t i = 0; i < counted.arenas_.size(); ++i) {
    const Arena& planned = counted.arenas_[i];
    try {
      const auto allocate = static_cast<Region>(i) == Region::Weights ? &Device::allocate_to_fill : &Device::allocate;
      reserved.memory_.push_back(planned.peak() > 0 ? (counted.device().*allocate)(planned.peak()) : DeviceMemory());
    } catch (const MemoryError& error) {
      throw MemoryError(format_text("memory for the {} was taken after the job was planned: {}. Try again, or set "
                                    "--max-memory lower",
                                    planned.name(), error.what()),
                        error.needed_bytes, error.available_bytes);
    }
    reserved.arenas_[i].assign({reserved.memory_.back().get(), planned.peak()});
  }
  return reserved;
}

}  // namespace ferrule
