#include "cache/lower_tiers.h"

#include <algorithm>

#include "core/parallel.h"

namespace ferrule {
namespace {

// Bounds what is remembered when blocks are computed faster than the disk takes them.
constexpr size_t kMostUnsaved = 1 << 15;
constexpr int64_t kMostReads = 16;
constexpr int64_t kMostWrites = 4;

int64_t slot_count(const TierOptions& options, size_t block_bytes) {
  const auto kept = static_cast<int64_t>(options.memory_bytes / block_bytes);
  if (options.disk_folder.empty()) return kept;
  constexpr size_t kPassageBytes = size_t{64} << 20;
  return std::max(kept, std::clamp<int64_t>(static_cast<int64_t>(kPassageBytes / block_bytes), 2, 2 * kMostWrites));
}

}  // namespace

LowerTiers::LowerTiers(Device& device, CacheBlocks& cache, const TierOptions& options)
    : device_(device),
      cache_(cache),
      threads_(options.threads),
      keeps_(options.memory_bytes >= cache.block_bytes()),
      slots_(slot_count(options, cache.block_bytes())) {
  if (slots_.count() == 0) return;
  const auto bytes = static_cast<int64_t>(cache.block_bytes());
  owner_ = device.allocate_shared(host_bytes(options, cache.block_bytes()));
  memory_ = {owner_.get(), DType::U8, slots_.count(), bytes, bytes};
  if (!options.disk_folder.empty()) disk_.emplace(options.disk_folder, options.disk_bytes);
}

size_t LowerTiers::host_bytes(const TierOptions& options, size_t block_bytes) {
  return slot_count(options, block_bytes) * block_bytes;
}

std::optional<int32_t> LowerTiers::find_in_memory(const BlockKey& key) const {
  return keeps_ ? slots_.find(key) : std::nullopt;
}

void LowerTiers::keep(std::span<const Placed> evicted, std::span<const BlockKey> needed) {
  if (!keeps_) return;
  std::vector<int32_t> held;
  for (const BlockKey& key : needed) {
    if (const auto slot = slots_.find(key)) slots_.hold(held.emplace_back(*slot));
  }
  // The device drops a sequence from its end, so the last of these are the ones that the others depend on.
  evicted = evicted.last(std::min(evicted.size(), static_cast<size_t>(slots_.available())));
  std::vector<CacheBlocks::Move> moves;
  for (const auto& [key, block] : evicted) {
    if (const auto slot = slots_.find(key)) {
      slots_.hold(held.emplace_back(*slot));
      continue;
    }
    slots_.name(held.emplace_back(slots_.take().block), key);
    moves.push_back({block, held.back()});
  }
  cache_.store(moves, memory_);
  for (const int32_t slot : held) slots_.release(slot);
}

LowerTiers::Restored LowerTiers::restore(std::span<const Placed> wanted) {
  std::vector<CacheBlocks::Move> moves;
  for (const auto& [key, block] : wanted) {
    const auto slot = find_in_memory(key);
    if (!slot) break;
    slots_.hold(*slot);
    moves.push_back({*slot, block});
  }
  Restored restored{.from_memory = std::ssize(moves)};
  if (moves.empty()) restored.from_disk = read_from_disk(wanted, moves);
  cache_.restore(moves, memory_);
  for (auto move = moves.rbegin(); move != moves.rend(); ++move) slots_.release(move->from);
  restored.more = !moves.empty() && moves.size() < wanted.size();
  return restored;
}

int64_t LowerTiers::read_from_disk(std::span<const Placed> wanted, std::vector<CacheBlocks::Move>& moves) {
  const int64_t most = disk_ ? std::min({std::ssize(wanted), slots_.available(), kMostReads}) : 0;
  for (int64_t i = 0; i < most && disk_->contains(wanted[i].key); ++i)
    moves.push_back({slots_.take().block, wanted[i].block});
  if (moves.empty()) return 0;

  device_.synchronize();  // it may still be using the slots
  std::vector<uint8_t> whole(moves.size());
  // More threads than cores, since they mostly wait.
  parallel_tasks(moves.size(), 2 * threads_,
                 [&](size_t i) { whole[i] = disk_->read(wanted[i].key, bytes_of(moves[i].from)) ? 1 : 0; });
  const int64_t count = std::ranges::find(whole, 0) - whole.begin();
  for (; std::ssize(moves) > count; moves.pop_back()) slots_.release(moves.back().from);
  for (int64_t i = 0; i < count && keeps_; ++i) slots_.name(moves[i].from, wanted[i].key);
  return count;
}

void LowerTiers::want_saved(const BlockKey& key, DiskCache::Time used) {
  if (!disk_ || unsaved_.size() == kMostUnsaved) return;
  if (unsaved_times_.insert_or_assign(key, used).second) unsaved_.push_back(key);
}

void LowerTiers::save_some(const BlockPool& on_device, bool idle) {
  if (!saving()) return;
  const int64_t most_writing = std::min(kMostWrites, slots_.count() / 2);
  for (const int32_t slot : disk_->finished_writes(idle && (unsaved_.empty() || writing_ == most_writing))) {
    slots_.release(slot);
    --writing_;
  }
  for (int looks = idle ? 256 : 16; looks > 0 && !unsaved_.empty() && writing_ < most_writing; --looks) {
    const BlockKey key = unsaved_.front();
    unsaved_.pop_front();
    const DiskCache::Time used = unsaved_times_.extract(key).mapped();
    std::optional<int32_t> slot = find_in_memory(key);
    const std::optional<int32_t> block = on_device.find(key);
    if ((!slot && !block) || disk_->touch(key, used)) continue;
    if (slot) {
      slots_.hold(*slot);
    } else {
      slot = slots_.take().block;
      if (keeps_) slots_.name(*slot, key);
      const CacheBlocks::Move move{*block, *slot};
      cache_.store(std::span(&move, 1), memory_);
    }
    device_.synchronize();
    disk_->write(key, used, bytes_of(*slot), *slot);
    ++writing_;
    if (!idle) return;
  }
}

}  // namespace ferrule
