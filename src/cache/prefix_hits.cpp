// How a PrefixCache finds the deepest position at which a sequence can resume, and fetches what each group needs there.
#include <algorithm>

#include "cache/prefix_cache.h"

namespace ferrule {
namespace {

constexpr int64_t kBlock = CachedTokens::kBlock;
constexpr size_t kPaged = 0;  // the group, if there is one

BlockKey key_of_block(const CachedTokens& sequence, int64_t index, int64_t position) {
  return sequence.key_at(std::min((index + 1) * kBlock, position));
}

}  // namespace

// The first and the end, apart from the paged group's whole blocks. A snapshot counts as the block that it ends.
std::pair<int64_t, int64_t> PrefixCache::blocks_to_resume(size_t group, int64_t position) const {
  const StateGroup& own = store_.groups()[group];
  const int64_t end = ceil_div(position, kBlock);
  if (own.is_recurrent()) return {end - 1, end};
  return {std::max<int64_t>(0, position / kBlock - (own.is_window() ? own.blocks_behind() : 0)), end};
}

bool PrefixCache::can_resume(const CachedTokens& sequence, int64_t position, Tier slowest) const {
  for (size_t group = store_.groups().size(); group-- > 0;) {
    const auto [first, end] = blocks_to_resume(group, position);
    for (int64_t index = first; index < end; ++index) {
      if (!store_.has(group, key_of_block(sequence, index, position), slowest)) return false;
    }
  }
  return true;
}

void PrefixCache::find_hit(CachedTokens& sequence) const {
  CachedTokens::Hit& hit = sequence.hit;
  const int64_t limit = std::min(sequence.skippable(), hit.ceiling);
  // Any run of paged blocks is a hit, so it is simply fetched as far as it goes.
  if (store_.only_paged()) {
    hit.position = limit;
    return;
  }
  const Tier slowest = std::exchange(hit.searched_disk, true) ? Tier::Memory : Tier::Disk;
  int64_t blocks = limit / kBlock;
  if (store_.has_paged()) {
    int64_t run = std::min(blocks, hit.paged_blocks);
    while (run < blocks && store_.has(kPaged, sequence.keys[run + 1], slowest)) ++run;
    blocks = run;
    hit.known = std::max(hit.known, run * kBlock);
  }
  const int64_t reached = std::max(sequence.computed, hit.position);
  for (; blocks >= reached / kBlock; --blocks) {
    for (const int64_t position : {sequence.paused_at, blocks * kBlock}) {
      if (position / kBlock != blocks || position <= reached || position > limit) continue;
      if (!can_resume(sequence, position, slowest)) continue;
      hit.position = position;
      return;
    }
  }
}

void PrefixCache::share_paged_blocks(CachedTokens& sequence) {
  if (!store_.has_paged()) return;
  std::vector<int32_t>& blocks = sequence.tables[kPaged].blocks;
  for (int64_t& index = sequence.hit.paged_blocks; index < sequence.hit.position / kBlock; ++index) {
    const auto block = store_.pool(kPaged).find(sequence.keys[index + 1]);
    if (!block) return;
    store_.pool(kPaged).hold(*block);
    if (index < std::ssize(blocks)) {
      store_.pool(kPaged).release(std::exchange(blocks[index], *block));
    } else {
      blocks.push_back(*block);
    }
  }
}

// As far as the tiers have those of the hit. False if it stopped only so that other work gets a turn.
bool PrefixCache::fetch_paged_blocks(CachedTokens& sequence) {
  if (!store_.has_paged()) return true;
  CachedTokens::Hit& hit = sequence.hit;
  std::vector<int32_t>& blocks = sequence.tables[kPaged].blocks;
  for (;;) {
    share_paged_blocks(sequence);
    if (store_.only_paged()) skip_to(sequence, hit.paged_blocks * kBlock, Tier::Device);
    std::vector<LowerTiers::Placed> wanted;
    const auto end = std::min<int64_t>(hit.position / kBlock, std::ssize(blocks));
    for (int64_t index = hit.paged_blocks; index < end && !store_.pool(kPaged).find(sequence.keys[index + 1]); ++index)
      wanted.push_back({sequence.keys[index + 1], blocks[index]});
    const auto [count, from_disk] = store_.tiers().restore(kPaged, wanted);
    if (count == 0) return true;
    for (int64_t i = 0; i < count; ++i, ++hit.paged_blocks)
      blocks[hit.paged_blocks] = store_.name_block(kPaged, sequence, hit.paged_blocks, blocks[hit.paged_blocks]);
    const Tier tier = from_disk ? Tier::Disk : Tier::Memory;
    hit.slowest = std::max(hit.slowest, tier);
    if (store_.only_paged()) skip_to(sequence, hit.paged_blocks * kBlock, tier);
    if (from_disk && count < std::ssize(wanted)) return false;
  }
}

// Replaces what the sequence holds of the group by blocks_to_resume(). After a failure it may hold only some of them.
bool PrefixCache::fetch_group(size_t group, CachedTokens& sequence) {
  const StateGroup& own = store_.groups()[group];
  BlockPool& pool = store_.pool(group);
  const int64_t position = sequence.hit.position;
  const auto [first, end] = blocks_to_resume(group, position);
  if (own.is_paged() && first == end) return true;
  BlockTable& table = sequence.tables[group];
  store_.release(group, table, own.is_paged() ? first : 0);
  if (own.is_recurrent()) slots_.release(sequence);

  // Those on the device are held first, so that taking blocks for the others cannot drop them.
  std::vector<std::optional<int32_t>> found;
  std::vector<BlockKey> missing;
  for (int64_t index = first; index < end; ++index) {
    const BlockKey key = key_of_block(sequence, index, position);
    if (found.emplace_back(pool.find(key))) {
      pool.hold(*found.back());
    } else {
      missing.push_back(key);
    }
  }
  std::vector<LowerTiers::Placed> wanted;
  if (std::ssize(missing) <= pool.available()) {
    for (const int32_t block : store_.take(group, std::ssize(missing), missing))
      wanted.push_back({missing[wanted.size()], block});
  }
  size_t fetched = 0;
  while (fetched < wanted.size()) {
    const auto [count, from_disk] = store_.tiers().restore(group, std::span(wanted).subspan(fetched));
    if (count == 0) break;
    fetched += count;
    sequence.hit.slowest = std::max(sequence.hit.slowest, from_disk ? Tier::Disk : Tier::Memory);
  }
  if (fetched < missing.size()) {
    for (const auto& block : found) {
      if (block) pool.release(*block);
    }
    for (const LowerTiers::Placed& placed : wanted) pool.release(placed.block);
    return false;
  }

  if (own.is_window()) table = {std::vector<int32_t>(static_cast<size_t>(first)), first};
  auto next_fetched = wanted.begin();
  for (int64_t index = first; index < end; ++index) {
    const int32_t block = found[index - first] ? *found[index - first] : next_fetched++->block;
    // A preempted sequence left this one partly filled. It is taken back, to be written further.
    const bool whole = (index + 1) * kBlock <= position;
    if (whole) {
      pool.name(block, sequence.keys[index + 1]);
      store_.want_saved(group, sequence, (index + 1) * kBlock);
      // Where one sequence starts, others may: a window that was only left over there has full worth from now on.
      if (sequence.computed == 0) pool.touch(block);
    } else {
      pool.forget(block);
    }
    own.is_recurrent() ? slots_.resume(sequence, block, whole) : table.blocks.push_back(block);
  }
  return true;
}

// Once the paged group is fetched. If some group fails, the sequence is left without blocks, to seek a shallower hit.
bool PrefixCache::resume_at_hit(CachedTokens& sequence) {
  CachedTokens::Hit& hit = sequence.hit;
  if (hit.position <= sequence.computed) return true;
  bool whole = !store_.has_paged() || hit.paged_blocks == hit.position / kBlock;
  const int64_t ceiling = whole ? hit.position - 1 : hit.paged_blocks * kBlock;
  for (size_t group = 0; whole && group < store_.groups().size(); ++group) whole = fetch_group(group, sequence);
  if (whole) {
    skip_to(sequence, hit.position, std::exchange(hit.slowest, Tier::Device));
  } else {
    release_blocks(sequence);
    hit = {.ceiling = ceiling};
  }
  return whole;
}

void PrefixCache::skip_to(CachedTokens& sequence, int64_t position, Tier tier) {
  if (position <= sequence.computed) return;
  hits_[static_cast<size_t>(tier)] += position - sequence.computed;
  sequence.computed = sequence.committed = position;
  sequence.hit.paged_blocks = position / kBlock;
}

bool PrefixCache::reuse(CachedTokens& sequence) {
  if (!store_.reuses()) return true;
  if (store_.only_paged() || sequence.hit.position <= sequence.computed) find_hit(sequence);
  if (!fetch_paged_blocks(sequence)) return false;
  if (!store_.only_paged() && !resume_at_hit(sequence)) return false;
  if (!store_.has_recurrent()) copy_similar_blocks(sequence);
  return true;
}

void PrefixCache::copy_similar_blocks(CachedTokens& sequence) {
  const int64_t index = sequence.computed / kBlock;
  // A whole block that could not be resumed after is not copied whole either.
  int64_t end = std::min(sequence.skippable(), (index + 1) * kBlock - 1);
  std::vector<int32_t> sources;
  for (size_t group = 0; group < store_.groups().size(); ++group) {
    if (end - sequence.computed < kWorthCopying) return;
    extend_table(group, sequence, index + 1);
    if (index >= std::ssize(sequence.tables[group].blocks)) return;
    const auto [block, shared] = store_.pool(group).find_similar(sequence.keys[index], sequence.tokens_in(index, end));
    end = index * kBlock + shared;
    sources.push_back(block);
  }
  if (end - sequence.computed < kWorthCopying) return;
  for (size_t group = 0; group < sources.size(); ++group)
    store_.copy(group, {sources[group], sequence.tables[group].blocks[index]});
  skip_to(sequence, end, Tier::Device);
}

}  // namespace ferrule
