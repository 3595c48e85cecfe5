#include "cache/lower_tiers.h"

#include <algorithm>

#include "core/error.h"
#include "core/parallel.h"

namespace ferrule {
namespace {

using Worth = BlockPool::Worth;

// Bounds what is remembered when blocks are computed faster than the disk takes them.
constexpr size_t kMostUnsaved = 1 << 15;
constexpr int64_t kMostReads = 16;
constexpr int64_t kMostWrites = 4;

// The blocks that a conversation of a few thousand tokens leaves, with two points at which it can be resumed.
size_t usual_blocks(const StateGroup& group) {
  constexpr int64_t kBlocks = 64;
  if (group.is_recurrent()) return 2;
  return group.is_window() ? std::min(kBlocks, 2 * group.blocks_behind() + 1) : kBlocks;
}

// Divides the RAM so that all groups have room for equally many conversations. Where that is less than one, the later
// groups still get what one needs, up to half of what is left: without them the first group's blocks are useless.
std::vector<int64_t> kept_counts(size_t bytes, std::span<const StateGroup> groups) {
  size_t conversation = 0;
  for (const StateGroup& group : groups) conversation += usual_blocks(group) * group.block_bytes;
  std::vector<int64_t> counts(groups.size());
  size_t left = bytes;
  for (size_t index = groups.size(); index-- > 0;) {
    const size_t usual = usual_blocks(groups[index]);
    const size_t fitting = left / groups[index].block_bytes;
    const size_t share = std::max(bytes / ceil_div(conversation, usual), std::min(usual, fitting / 2));
    counts[index] = static_cast<int64_t>(index == 0 ? fitting : std::min(fitting, share));
    left -= counts[index] * groups[index].block_bytes;
  }
  return counts;
}

int64_t slot_count(const TierOptions& options, int64_t kept, size_t block_bytes) {
  if (options.disk_folder.empty()) return kept;
  constexpr size_t kPassageBytes = size_t{64} << 20;
  return std::max(kept, std::clamp<int64_t>(static_cast<int64_t>(kPassageBytes / block_bytes), 2, 2 * kMostWrites));
}

}  // namespace

LowerTiers::LowerTiers(Device& device, CacheBlocks& cache, const TierOptions& options)
    : device_(device), cache_(cache), threads_(options.threads) {
  const std::vector<int64_t> kept = kept_counts(options.memory_bytes, cache.groups());
  parts_.reserve(kept.size());
  for (size_t group = 0; group < kept.size(); ++group) {
    const auto bytes = static_cast<int64_t>(cache.groups()[group].block_bytes);
    const int64_t count = slot_count(options, kept[group], bytes);
    parts_.push_back({BlockPool(count), kept[group] > 0});
    if (count == 0) continue;
    parts_.back().owner = device.allocate_shared(count * bytes);
    parts_.back().memory = {parts_.back().owner.get(), DType::U8, count, bytes, bytes};
  }
  if (!options.disk_folder.empty()) disk_.emplace(options.disk_folder, options.disk_bytes);
}

size_t LowerTiers::host_bytes(const TierOptions& options, std::span<const StateGroup> groups) {
  const std::vector<int64_t> kept = kept_counts(options.memory_bytes, groups);
  size_t bytes = 0;
  for (size_t group = 0; group < groups.size(); ++group)
    bytes += slot_count(options, kept[group], groups[group].block_bytes) * groups[group].block_bytes;
  return bytes;
}

// All groups name their blocks by one chain of keys, but share one folder.
BlockKey LowerTiers::disk_key(size_t group, const BlockKey& key) const {
  return cache_.groups()[group].is_paged() ? key : key.then_text(format_text("group {}", group));
}

std::optional<int32_t> LowerTiers::find_in_memory(size_t group, const BlockKey& key) const {
  return parts_[group].keeps ? parts_[group].slots.find(key) : std::nullopt;
}

void LowerTiers::keep(size_t group, std::span<const Placed> evicted, std::span<const BlockKey> needed) {
  Part& part = parts_[group];
  if (!part.keeps) return;
  std::vector<std::pair<int32_t, Worth>> held;
  const auto hold_if_kept = [&](const BlockKey& key, Worth worth) {
    const auto slot = part.slots.find(key);
    if (slot) part.slots.hold(held.emplace_back(*slot, worth).first);
    return slot.has_value();
  };
  for (const BlockKey& key : needed) hold_if_kept(key, Worth::Little);
  // The device drops a sequence from its end, so the last of these are the ones that the others depend on.
  evicted = evicted.last(std::min(evicted.size(), static_cast<size_t>(part.slots.available())));
  std::vector<CacheBlocks::Move> moves;
  for (const auto& [key, block, worth] : evicted) {
    if (hold_if_kept(key, worth) || (worth != Worth::Full && part.slots.only_full_worth_left())) continue;
    const int32_t slot = held.emplace_back(part.slots.take().block, worth).first;
    part.slots.name(slot, key);
    moves.push_back({block, slot});
  }
  cache_.store(group, moves, part.memory);
  for (const auto& [slot, worth] : held) part.slots.release(slot, worth);
}

LowerTiers::Restored LowerTiers::restore(size_t group, std::span<const Placed> wanted) {
  Part& part = parts_[group];
  std::vector<CacheBlocks::Move> moves;
  for (const Placed& placed : wanted) {
    const auto slot = find_in_memory(group, placed.key);
    if (!slot) break;
    part.slots.hold(*slot);
    moves.push_back({*slot, placed.block});
  }
  const bool from_disk = moves.empty();
  if (from_disk) moves = read_from_disk(group, wanted);
  if (moves.empty()) return {};
  cache_.restore(group, moves, part.memory);
  for (auto move = moves.rbegin(); move != moves.rend(); ++move) part.slots.release(move->from);
  return {std::ssize(moves), from_disk};
}

std::vector<CacheBlocks::Move> LowerTiers::read_from_disk(size_t group, std::span<const Placed> wanted) {
  Part& part = parts_[group];
  const auto most = std::min<int64_t>({std::ssize(wanted), part.slots.available(), kMostReads});
  int64_t found = 0;
  while (found < most && !in_memory(group, wanted[found].key) && on_disk(group, wanted[found].key)) ++found;
  std::vector<CacheBlocks::Move> moves;
  for (int64_t i = 0; i < found; ++i) moves.push_back({part.slots.take().block, wanted[i].block});
  if (moves.empty()) return moves;

  device_.synchronize();  // it may still be using the slots
  std::vector<uint8_t> whole(moves.size());
  // More threads than cores, since they mostly wait.
  parallel_tasks(moves.size(), 2 * threads_, [&](size_t i) {
    whole[i] = disk_->read(disk_key(group, wanted[i].key), part.bytes_of(moves[i].from)) ? 1 : 0;
  });
  const int64_t count = std::ranges::find(whole, 0) - whole.begin();
  for (; std::ssize(moves) > count; moves.pop_back()) part.slots.release(moves.back().from);
  for (int64_t i = 0; i < count && part.keeps; ++i) part.slots.name(moves[i].from, wanted[i].key);
  return moves;
}

void LowerTiers::want_saved(size_t group, const BlockKey& key, DiskCache::Time used) {
  if (!disk_ || unsaved_.size() == kMostUnsaved) return;
  if (unsaved_times_.insert_or_assign({group, key}, used).second) unsaved_.emplace_back(group, key);
}

bool LowerTiers::saving() const {
  return !unsaved_.empty() || std::ranges::any_of(parts_, [](const Part& part) { return part.writing > 0; });
}

// Writes leave half of a group's slots to reads.
bool LowerTiers::can_start_write() const {
  if (unsaved_.empty()) return false;
  const Part& part = parts_[unsaved_.front().first];
  return part.writing < std::min(kMostWrites, part.slots.count() / 2);
}

void LowerTiers::save_some(std::span<const BlockPool> on_device, bool idle) {
  if (!saving()) return;
  const auto groups = static_cast<int32_t>(parts_.size());
  for (const int32_t tag : disk_->finished_writes(idle && !can_start_write())) {
    parts_[tag % groups].slots.release(tag / groups, Worth::Little);
    --parts_[tag % groups].writing;
  }
  for (int looks = idle ? 256 : 16; looks > 0 && can_start_write(); --looks) {
    const auto [group, key] = unsaved_.front();
    unsaved_.pop_front();
    Part& part = parts_[group];
    const DiskCache::Time used = unsaved_times_.extract({group, key}).mapped();
    std::optional<int32_t> slot = find_in_memory(group, key);
    const std::optional<int32_t> block = on_device[group].find(key);
    if ((!slot && !block) || disk_->touch(disk_key(group, key), used)) continue;
    if (slot) {
      part.slots.hold(*slot);
    } else {
      slot = part.slots.take().block;
      if (part.keeps) part.slots.name(*slot, key);
      const CacheBlocks::Move move{*block, *slot};
      cache_.store(group, std::span(&move, 1), part.memory);
    }
    device_.synchronize();
    disk_->write(disk_key(group, key), used, part.bytes_of(*slot), *slot * groups + static_cast<int32_t>(group));
    ++part.writing;
    if (!idle) return;
  }
}

}  // namespace ferrule
