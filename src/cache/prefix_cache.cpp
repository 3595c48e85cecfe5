#include "cache/prefix_cache.h"

#include <algorithm>
#include <iterator>
#include <ranges>

namespace ferrule {
namespace {

using Worth = BlockPool::Worth;

constexpr int64_t kBlock = CachedTokens::kBlock;
constexpr size_t kSeenKeys = 1 << 14;
// A prompt ends with the opening of the answer, such as "<think>", which a template may render differently in the next
// turn. So its resume point lies at least this many tokens before its end.
constexpr int64_t kRewrittenTail = 32;
// A resume point that no request announced must spare this many tokens.
constexpr int64_t kWorthAResumePoint = 2 * kBlock;

int64_t whole_blocks(int64_t tokens) { return std::max<int64_t>(tokens, 0) / kBlock * kBlock; }

// The deepest resume point that is of use to the sequence and to those like it.
int64_t last_resume_point(const CachedTokens& sequence) {
  return whole_blocks(sequence.prompt_length > 0 ? sequence.prompt_length - kRewrittenTail
                                                 : std::ssize(sequence.tokens) - 1);
}

void add_resume_point(CachedTokens& sequence, int64_t position) {
  std::vector<int64_t>& points = sequence.resume_points;
  const auto place = std::ranges::lower_bound(points, position);
  if (position > 0 && (place == points.end() || *place != position)) points.insert(place, position);
}

}  // namespace

PrefixCache::PrefixCache(Device& device, CacheBlocks& cache, const std::optional<TierOptions>& tiers)
    : store_(device, cache, tiers), slots_(store_), seen_(store_.reuses() && !store_.only_paged() ? kSeenKeys : 0) {}

void PrefixCache::extend_keys(CachedTokens& sequence) const {
  const int64_t length = store_.reuses() ? std::ssize(sequence.tokens) : 0;
  for (int64_t index = std::ssize(sequence.keys) - 1; index < length / kBlock; ++index)
    sequence.keys.push_back(sequence.keys.back().then(sequence.tokens_in(index, length)));
}

// The size that its table needs to go on from this position.
int64_t PrefixCache::blocks_wanted(size_t group, const CachedTokens& sequence, int64_t position) const {
  const StateGroup& own = store_.groups()[group];
  if (own.is_recurrent()) return 0;
  const auto all = ceil_div<int64_t>(std::ssize(sequence.tokens), kBlock);
  return own.is_paged() ? all : std::min(all, std::max(position / kBlock, own.blocks_behind()) + 1);
}

// For a sequence that holds only what it shares of the paged group.
bool PrefixCache::has_room(const CachedTokens& sequence, int64_t spare) const {
  for (size_t group = 0; group < store_.groups().size(); ++group) {
    const StateGroup& own = store_.groups()[group];
    int64_t needed = 1;
    if (!own.is_recurrent())
      needed = blocks_wanted(group, sequence, 0) - std::ssize(sequence.tables[group].blocks) + (group == 0 ? spare : 0);
    if (needed > store_.pool(group).available()) return false;
  }
  return true;
}

bool PrefixCache::admit(CachedTokens& sequence, int64_t spare) {
  extend_keys(sequence);
  sequence.started = DiskCache::Time::clock::now();
  sequence.tables.resize(store_.groups().size());
  if (store_.reuses()) {
    find_hit(sequence);
    share_paged_blocks(sequence);
  }
  // The hit stays noted, so that the disk is not searched again at each step while the sequence waits.
  if (!has_room(sequence, spare)) {
    release_blocks(sequence);
    return false;
  }
  if (store_.reuses()) {
    const int64_t shared = sequence.hit.paged_blocks * kBlock;
    for (int64_t position = kBlock; position <= shared; position += kBlock) store_.want_saved(0, sequence, position);
    choose_resume_points(sequence);
    touch_resume_points(sequence);
    if (store_.only_paged()) {
      skip_to(sequence, shared, Tier::Device);
    } else if (!store_.has_paged() || shared == whole_blocks(sequence.hit.position)) {
      resume_at_hit(sequence);
    }
  }
  if (grow(sequence)) return true;
  release(sequence);
  return false;
}

void PrefixCache::choose_resume_points(CachedTokens& sequence) const {
  if (store_.only_paged()) return;
  const int64_t last = last_resume_point(sequence);
  const int64_t shared = std::min(last, whole_blocks(sequence.shared_length));
  add_resume_point(sequence, shared);
  add_resume_point(sequence, sequence.prompt_length > 0 ? last : 0);

  // Where it parts from earlier sequences, later ones are likely to part from it.
  const auto was_seen = [&](const BlockKey& key) { return seen_[key.low % seen_.size()] == key.high; };
  int64_t fork = last;
  while (fork > sequence.hit.known && !was_seen(sequence.key_at(fork))) fork -= kBlock;
  if (fork >= std::max(sequence.hit.position, fork >= shared ? shared : 0) + kWorthAResumePoint)
    add_resume_point(sequence, fork);
}

// The shallowest point serves the most sequences, so it counts as used last.
void PrefixCache::touch_resume_points(const CachedTokens& sequence) {
  for (const int64_t point : std::views::reverse(sequence.resume_points)) {
    for (size_t group = 0; group < store_.groups().size(); ++group) {
      const auto [first, end] = blocks_to_resume(group, point);
      for (int64_t index = first; index < end; ++index) {
        const auto block = store_.pool(group).find(sequence.keys[index + 1]);
        if (!block) continue;
        store_.pool(group).touch(*block);
        store_.want_saved(group, sequence, (index + 1) * kBlock);
      }
    }
  }
}

bool PrefixCache::await(const CachedTokens& follower, CachedTokens& leader) const {
  const int64_t next = leader.computed / kBlock + 1;
  const auto most = std::min<int64_t>(follower.skippable() / kBlock, std::ssize(leader.keys) - 1);
  const auto agree = [&](int64_t blocks) { return follower.keys[blocks] == leader.keys[blocks]; };
  if (!store_.reuses() || next > most || next <= follower.computed / kBlock || !agree(next)) return false;
  if (store_.only_paged()) return true;

  const auto counts = std::views::iota(next, most + 1);
  const int64_t common = next - 1 + (std::ranges::partition_point(counts, agree) - counts.begin());
  const int64_t point = std::min({common * kBlock, last_resume_point(follower), follower.hit.ceiling});
  if (point <= leader.computed || point % kBlock != 0) return false;
  if (point >= follower.computed + kWorthAResumePoint) add_resume_point(leader, point);
  return std::ranges::binary_search(leader.resume_points, point);
}

// As far as blocks are available.
void PrefixCache::extend_table(size_t group, CachedTokens& sequence, int64_t size) {
  std::vector<int32_t>& blocks = sequence.tables[group].blocks;
  const auto count = std::min<int64_t>(size - std::ssize(blocks), store_.pool(group).available());
  if (count <= 0) return;
  const auto needed = std::span(sequence.keys).subspan(store_.reuses() ? sequence.committed / kBlock + 1 : 1);
  std::ranges::copy(store_.take(group, count, needed), std::back_inserter(blocks));
}

bool PrefixCache::grow(CachedTokens& sequence) {
  for (size_t group = 0; group < store_.groups().size(); ++group) {
    const int64_t size = blocks_wanted(group, sequence, sequence.computed);
    if (size - std::ssize(sequence.tables[group].blocks) > store_.pool(group).available()) return false;
    extend_table(group, sequence, size);
  }
  return slots_.reserve(sequence);
}

std::vector<Segment> PrefixCache::prepare(CachedTokens& sequence, int64_t count) {
  for (size_t group = 0; group < store_.groups().size(); ++group) {
    if (store_.groups()[group].is_recurrent()) continue;
    extend_table(group, sequence, ceil_div(sequence.computed + count, kBlock));
    count = std::min<int64_t>(count, std::ssize(sequence.tables[group].blocks) * kBlock - sequence.computed);
  }
  return count > 0 ? slots_.prepare(sequence, count) : std::vector<Segment>();
}

void PrefixCache::advance(CachedTokens& sequence, int64_t count) {
  sequence.computed += count;
  slots_.advance(sequence);
}

void PrefixCache::commit(CachedTokens& sequence, int64_t position) {
  const int64_t first = std::exchange(sequence.committed, position) / kBlock;
  const int64_t end = position / kBlock;
  if (first < end && store_.reuses()) {
    extend_keys(sequence);
    sequence.hit.paged_blocks = end;
    for (int64_t index = first; index < end; ++index) {
      if (!seen_.empty()) seen_[sequence.keys[index + 1].low % seen_.size()] = sequence.keys[index + 1].high;
      for (size_t group = 0; group < store_.groups().size(); ++group) {
        std::vector<int32_t>& blocks = sequence.tables[group].blocks;
        if (!blocks.empty()) blocks[index] = store_.name_block(group, sequence, index, blocks[index]);
      }
    }
  }
  for (size_t group = 0; group < store_.groups().size(); ++group) {
    if (store_.groups()[group].is_window()) slide_window(group, sequence);
  }
  slots_.commit(sequence);
}

// Blocks that leave the window stay findable, but are the first to be dropped unless a resume point sees them.
void PrefixCache::slide_window(size_t group, CachedTokens& sequence) {
  BlockTable& table = sequence.tables[group];
  const int64_t behind = store_.groups()[group].blocks_behind();
  for (; table.first < sequence.committed / kBlock - behind; ++table.first) {
    const auto next_point = std::ranges::upper_bound(sequence.resume_points, table.first * kBlock);
    const bool seen = next_point != sequence.resume_points.end() && *next_point / kBlock - behind <= table.first;
    store_.pool(group).release(table.blocks[table.first], seen ? Worth::Full : Worth::Little);
  }
  // What it took for a chunk that was then cut short is for others again.
  store_.release(group, table, std::max<int64_t>(table.first, blocks_wanted(group, sequence, sequence.computed)));
}

void PrefixCache::pause(CachedTokens& sequence) {
  const int64_t position = sequence.computed;
  if (!store_.reuses() || !store_.has_recurrent() || position == 0 || position != sequence.committed) return;
  sequence.paused_at = position;
  slots_.pause(sequence);
  for (size_t group = 0; group + 1 < store_.groups().size() && position % kBlock != 0; ++group)
    store_.pool(group).name(sequence.tables[group].blocks[position / kBlock], sequence.key_at(position));
}

void PrefixCache::release_blocks(CachedTokens& sequence) {
  for (size_t group = 0; group < sequence.tables.size(); ++group) store_.release(group, sequence.tables[group]);
  slots_.release(sequence);
  sequence.computed = sequence.committed = sequence.hit.paged_blocks = 0;
}

void PrefixCache::release(CachedTokens& sequence) {
  const int64_t last = sequence.committed / kBlock;
  if (store_.reuses() && !store_.has_recurrent() && sequence.committed % kBlock >= kWorthCopying) {
    for (size_t group = 0; group < sequence.tables.size(); ++group) {
      store_.pool(group).describe(sequence.tables[group].blocks[last], sequence.keys[last],
                                  sequence.tokens_in(last, sequence.committed));
    }
  }
  release_blocks(sequence);
  touch_resume_points(sequence);
  sequence.resume_points.clear();
  sequence.hit = {};
}

void PrefixCache::forget() {
  for (size_t group = 0; group < store_.groups().size(); ++group) store_.pool(group).forget_all();
  std::ranges::fill(seen_, 0);
}

void PrefixCache::report(CacheStats& stats) const {
  stats.device_hits = hits_[static_cast<size_t>(Tier::Device)];
  stats.memory_hits = hits_[static_cast<size_t>(Tier::Memory)];
  stats.disk_hits = hits_[static_cast<size_t>(Tier::Disk)];
  if (store_.groups().empty()) return;
  stats.blocks = store_.pool(0).count();
  stats.used_blocks = stats.blocks - store_.pool(0).available();
}

}  // namespace ferrule
