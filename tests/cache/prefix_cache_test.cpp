// The cache's bookkeeping, on a model whose every row and state is a hash of all the tokens up to it. Each step checks
// all that real kernels would read.
#include "cache/prefix_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <list>
#include <set>

#include "backend/open_device.h"
#include "core/random.h"
#include "support/scratch_folder.h"

namespace ferrule {
namespace {

using Kind = MixerState::Kind;
using Tokens = std::vector<int32_t>;
constexpr int64_t kBlock = kernel::kCacheBlockTokens;

StateGroup paged(int64_t blocks) { return {Kind::Paged, 0, kBlock * sizeof(uint64_t), blocks}; }
StateGroup window(int64_t size, int64_t blocks) { return {Kind::Window, size, kBlock * sizeof(uint64_t), blocks}; }
StateGroup recurrent(int64_t slots) { return {Kind::Recurrent, 0, sizeof(uint64_t), slots}; }

Tokens text(uint64_t key, size_t length) {
  Tokens tokens;
  while (tokens.size() < length) tokens.push_back(static_cast<int32_t>(random_bits(key, tokens.size()) % 1000));
  return tokens;
}

Tokens operator+(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class HashModel final : public CacheBlocks {
 public:
  explicit HashModel(std::vector<StateGroup> groups) : groups_(std::move(groups)) {
    for (const StateGroup& group : groups_) values_.emplace_back(group.blocks * group.block_bytes / sizeof(uint64_t));
  }

  std::span<const StateGroup> groups() const override { return groups_; }
  void copy(size_t group, Move move) override { std::memcpy(at(group, move.to), at(group, move.from), bytes(group)); }
  void store(size_t group, std::span<const Move> moves, const Tensor& host) override {
    for (const Move& move : moves) std::memcpy(host.address(move.to), at(group, move.from), bytes(group));
  }
  void restore(size_t group, std::span<const Move> moves, const Tensor& host) override {
    for (const Move& move : moves) std::memcpy(at(group, move.to), host.address(move.from), bytes(group));
  }

  // `written` has the blocks that other sequences of this step wrote.
  void compute(const CachedTokens& sequence, int64_t position, const Segment& segment,
               std::set<std::pair<size_t, int32_t>>& written) {
    const int64_t end = position + segment.tokens;
    std::vector<uint64_t> hashes = {0};
    for (int64_t i = 0; i < end; ++i) hashes.push_back(random_bits(hashes.back(), sequence.tokens[i]));
    for (size_t group = 0; group < groups_.size(); ++group) {
      if (groups_[group].is_recurrent()) {
        ASSERT_TRUE(position == 0 || *at(group, segment.source) == hashes[position]) << "the state at " << position;
        ASSERT_TRUE(written.emplace(group, segment.target).second);
        ASSERT_TRUE(segment.source == segment.target || position == 0 || position != sequence.computed ||
                    !written.contains({group, segment.source}));
        *at(group, segment.target) = hashes[end];
        continue;
      }
      const BlockTable& table = sequence.tables[group];
      const auto row = [&](int64_t i) -> uint64_t& { return at(group, table.blocks.at(i / kBlock))[i % kBlock]; };
      const int64_t first = groups_[group].is_window() ? std::max<int64_t>(0, position + 1 - groups_[group].window) : 0;
      ASSERT_GE(first / kBlock, table.first);
      for (int64_t i = position; i < end; ++i) {
        if (i == position || i % kBlock == 0) {
          ASSERT_TRUE(written.emplace(group, table.blocks.at(i / kBlock)).second);
        }
        row(i) = hashes[i + 1];
      }
      for (int64_t i = first; i < position; ++i) {
        if (row(i) != hashes[i + 1]) FAIL() << "row " << i << " of group " << group << ", read at " << position;
      }
    }
  }

 private:
  size_t bytes(size_t group) const { return groups_[group].block_bytes; }
  uint64_t* at(size_t group, int32_t block) { return &values_[group].at(block * bytes(group) / sizeof(uint64_t)); }

  std::vector<StateGroup> groups_;
  std::vector<std::vector<uint64_t>> values_;
};

struct Rig {
  explicit Rig(std::vector<StateGroup> groups, const TierOptions& tiers = {})
      : model(std::move(groups)), cache(*device, model, tiers) {}

  static CachedTokens sequence_of(const Tokens& prompt, int64_t shared_length = 0) {
    return {.tokens = prompt, .keys = {{1, 2}}, .shared_length = shared_length, .prompt_length = std::ssize(prompt)};
  }

  // Returns how many it computed.
  int64_t compute(CachedTokens& sequence, int64_t most, std::set<std::pair<size_t, int32_t>> written = {}) {
    int64_t count = 0;
    for (const Segment& segment : cache.prepare(sequence, std::min(most, sequence.remaining()))) {
      model.compute(sequence, sequence.computed + count, segment, written);
      count += segment.tokens;
    }
    cache.advance(sequence, count);
    return count;
  }

  // Returns how many of the tokens that it had were computed.
  int64_t finish(CachedTokens& sequence, const Tokens& answer = {}) {
    EXPECT_TRUE(cache.admit(sequence, 0));
    int64_t computed = 0;
    while (sequence.remaining() > 0 && cache.grow(sequence) && !::testing::Test::HasFailure()) {
      if (cache.reuse(sequence)) computed += compute(sequence, 256);
      cache.commit(sequence, sequence.computed);
    }
    for (const int32_t token : answer) {
      sequence.tokens.push_back(token);
      EXPECT_EQ(compute(sequence, 1), 1);
      cache.commit(sequence, sequence.computed);
    }
    cache.release(sequence);
    while (cache.saving()) cache.save_some(true);
    return computed;
  }
  int64_t run(const Tokens& prompt, const Tokens& answer = {}, int64_t shared_length = 0) {
    CachedTokens sequence = sequence_of(prompt, shared_length);
    return finish(sequence, answer);
  }

  CacheStats stats() const {
    CacheStats stats;
    cache.report(stats);
    return stats;
  }

  std::unique_ptr<Device> device = open_device("cpu", 1);
  HashModel model;
  PrefixCache cache;
};

struct Layout {
  const char* name;
  std::vector<StateGroup> groups;
};

void PrintTo(const Layout& layout, std::ostream* out) { *out << layout.name; }

class PrefixCacheTest : public ::testing::TestWithParam<Layout> {
 protected:
  TierOptions with_disk() const { return {.disk_folder = folder_.path(), .disk_bytes = size_t{64} << 20}; }

  testing::ScratchFolder folder_;
};

// A scheduler in small: it admits, preempts, cancels and cuts chunks at random.
void run_random_traffic(Rig& rig, uint64_t seed, const std::function<void()>& damage) {
  uint64_t draws = 0;
  const auto below = [&](size_t bound) { return static_cast<int64_t>(random_bits(seed, draws++) % bound); };
  struct Live {
    CachedTokens cached;
    size_t final_length;
  };
  std::vector<Tokens> past = {text(1, 300), text(2, 500)};
  std::list<Live> waiting;
  std::list<Live> running;
  const auto preempt = [&] {
    rig.cache.pause(running.back().cached);
    rig.cache.release(running.back().cached);
    waiting.splice(waiting.begin(), running, std::prev(running.end()));
  };

  for (int step = 0, left = 50; left > 0 || !waiting.empty() || !running.empty(); ++step) {
    ASSERT_LT(step, 20000) << "it makes no progress";
    if (left > 0 && waiting.size() < 2) {
      Tokens prompt = past[below(past.size())];
      prompt.resize(std::min<size_t>(below(2) == 0 ? prompt.size() : below(prompt.size()), 700));
      prompt = prompt + text(below(3), 1 + below(150));
      waiting.push_back({Rig::sequence_of(prompt, below(2) * 200), prompt.size() + below(80)});
      if (below(8) == 0) waiting.back().cached.needed_from = below(prompt.size());
      --left;
    }
    if (!running.empty() && below(40) == 0) preempt();
    while (!std::ranges::all_of(running, [&](Live& live) { return rig.cache.grow(live.cached); })) {
      ASSERT_GT(running.size(), 1);
      preempt();
    }
    while (!waiting.empty() && running.size() < 4 && rig.cache.admit(waiting.front().cached, 0))
      running.splice(running.end(), waiting, waiting.begin());

    std::vector<CachedTokens*> ready;
    for (Live& live : running) {
      if (live.cached.remaining() > 1 && !rig.cache.reuse(live.cached)) continue;
      const auto leads = [&](CachedTokens* leader) { return rig.cache.await(live.cached, *leader); };
      if (std::ranges::none_of(ready, leads)) ready.push_back(&live.cached);
    }
    std::vector<std::vector<Segment>> segments;
    for (CachedTokens* sequence : ready) {
      ASSERT_GE(sequence->remaining(), 1);
      segments.push_back(rig.cache.prepare(*sequence, std::min(sequence->remaining(), 1 + below(400))));
    }
    std::set<std::pair<size_t, int32_t>> written;
    std::vector<int64_t> counts(ready.size());
    for (size_t i = 0; i < ready.size(); ++i) {
      for (const Segment& segment : segments[i]) {
        ASSERT_NO_FATAL_FAILURE(rig.model.compute(*ready[i], ready[i]->computed + counts[i], segment, written));
        counts[i] += segment.tokens;
      }
    }
    for (size_t i = 0; i < ready.size(); ++i) {
      if (counts[i] == 0) continue;
      rig.cache.advance(*ready[i], counts[i]);
      rig.cache.commit(*ready[i], ready[i]->computed);
    }
    running.remove_if([&](Live& live) {
      Tokens& tokens = live.cached.tokens;
      if (live.cached.remaining() == 0) tokens.push_back(static_cast<int32_t>(below(2)));
      if (tokens.size() <= live.final_length && below(300) > 0) return false;
      rig.cache.release(live.cached);
      past.push_back(tokens);
      return true;
    });
    rig.cache.save_some(false);
    if (below(100) == 0) damage();
  }
  for (size_t group = 0; group < rig.model.groups().size(); ++group)
    EXPECT_EQ(rig.cache.store().pool(group).available(), rig.model.groups()[group].blocks);
}

TEST_P(PrefixCacheTest, RandomTrafficReadsOnlyWhatItsTokensWrote) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    // Every other run has the least that is planned for four sequences.
    std::vector<StateGroup> groups = GetParam().groups;
    for (StateGroup& group : groups) {
      if (seed % 2 == 1) group.blocks = group.is_paged() ? 15 : group.is_window() ? group.blocks_behind() + 3 : 4;
    }
    TierOptions tiers = seed >= 4 ? with_disk() : TierOptions{};
    if (seed >= 2) tiers.memory_bytes = 20 * kBlock * sizeof(uint64_t);
    Rig rig(groups, tiers);
    ASSERT_NO_FATAL_FAILURE(run_random_traffic(rig, seed, [&, count = 0]() mutable {
      while (rig.cache.saving()) rig.cache.save_some(true);
      for (const auto& file : std::filesystem::directory_iterator(folder_.path())) {
        if (file.path().extension() == ".kv" && ++count % 40 == 0) std::filesystem::resize_file(file, 7);
      }
    }));
    EXPECT_GT(rig.stats().device_hits, 0);
  }
}

TEST_P(PrefixCacheTest, TheNextTurnComputesWhatIsNewAndAtMostTwoBlocks) {
  for (const bool rewritten : {false, true}) {
    for (size_t length = 500; length < 570; length += 5) {
      Rig rig(GetParam().groups);
      Tokens history = text(1, length);
      Tokens last;
      for (uint64_t turn = 0; turn < 3; ++turn) {
        const Tokens opening = text(2, 5);
        const Tokens answer = text(10 + turn, 20 + 90 * turn);
        const Tokens prompt = history + opening;
        const int64_t known = std::ranges::mismatch(prompt, last).in1 - prompt.begin();
        EXPECT_LE(rig.run(prompt, answer), std::ssize(prompt) - known + 2 * kBlock) << length << ", turn " << turn;
        last = prompt + answer;
        history = (rewritten ? history + text(3, 10) : last) + text(20 + turn, 40);
      }
    }
  }
}

TEST_P(PrefixCacheTest, ASystemPromptIsComputedOnceIfAnnouncedAndElseTwice) {
  for (const bool announced : {true, false}) {
    Rig rig(GetParam().groups);
    for (uint64_t use = 0; use < 8; ++use) {
      const int64_t computed = rig.run(text(1, 700) + text(2 + use, 300), text(0, 70), announced ? 700 : 0);
      if (use >= (announced ? 1 : 2)) {
        EXPECT_LE(computed, 300 + kBlock) << "use " << use;
      }
    }
  }
}

TEST_P(PrefixCacheTest, EachTierGivesTheSameHit) {
  const Tokens prompt = text(1, 12 * kBlock + 40);
  TierOptions tiers = with_disk();
  tiers.memory_bytes = size_t{1} << 20;
  {
    Rig rig(GetParam().groups, tiers);
    rig.run(prompt);
    for (uint64_t other = 2; other < 12; ++other) rig.run(text(other, 1000));
    EXPECT_EQ(rig.run(prompt), 40);
    EXPECT_EQ(rig.stats().memory_hits, 12 * kBlock);
  }
  Rig restarted(GetParam().groups, tiers);
  EXPECT_EQ(restarted.run(prompt), 40);
  EXPECT_EQ(restarted.stats().disk_hits, 12 * kBlock);
}

TEST_P(PrefixCacheTest, APreemptedSequenceGoesOnWhereItWas) {
  Rig rig(GetParam().groups);
  CachedTokens sequence = Rig::sequence_of(text(1, 1000));
  ASSERT_TRUE(rig.cache.admit(sequence, 0));
  for (const int64_t count : {256, 256, 20}) {
    ASSERT_EQ(rig.compute(sequence, count), count);
    rig.cache.commit(sequence, sequence.computed);
  }
  rig.cache.pause(sequence);
  rig.cache.release(sequence);
  EXPECT_EQ(rig.finish(sequence), 1000 - 532);
}

TEST_P(PrefixCacheTest, OnlyCommittedTokensAreFound) {
  Rig rig(GetParam().groups);
  const Tokens prompt = text(1, 3 * kBlock + 40);
  CachedTokens first = Rig::sequence_of(prompt, kBlock);
  ASSERT_TRUE(rig.cache.admit(first, 0));
  ASSERT_EQ(rig.compute(first, 256), std::ssize(prompt));
  for (const int64_t committed : {int64_t{0}, kBlock, 3 * kBlock}) {
    rig.cache.commit(first, committed);
    CachedTokens second = Rig::sequence_of(prompt);
    ASSERT_TRUE(rig.cache.admit(second, 0));
    EXPECT_TRUE(rig.cache.reuse(second));
    EXPECT_EQ(second.computed, committed);
    rig.cache.release(second);
  }
}

INSTANTIATE_TEST_SUITE_P(With, PrefixCacheTest,
                         ::testing::Values(Layout{"Paged", {paged(40)}}, Layout{"Window", {window(100, 16)}},
                                           Layout{"Recurrent", {recurrent(5)}},
                                           Layout{"PagedAndRecurrent", {paged(40), recurrent(5)}},
                                           Layout{"TwoWindows", {paged(40), window(1, 10), window(129, 16)}},
                                           Layout{"AllKinds", {paged(40), window(64, 12), recurrent(5)}}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace ferrule
