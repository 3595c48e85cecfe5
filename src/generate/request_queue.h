#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "generate/sequence.h"

namespace ferrule {

// A scheduler's sequences, waiting and running, with max-min fairness among their groups: the group that runs the
// fewest starts the next one, and the group that runs the most is the first to give one up.
class RequestQueue {
 public:
  // Equal for the sequences of one group.
  using GroupKey = std::pair<uint64_t, uint64_t>;
  static GroupKey group_of(const LiveSequence& sequence);

  void add(std::unique_ptr<LiveSequence> sequence);
  void remove(const LiveSequence& sequence);
  LiveSequence* find(uint64_t id) const;
  size_t size() const { return sequences_.size(); }

  // The waiting sequence whose turn it is, or null.
  LiveSequence* next() const;
  void start(LiveSequence& sequence);
  void preempt(LiveSequence& sequence);

  // Every group's oldest, then every group's second oldest, and so on. The last is the first to be preempted.
  const std::vector<LiveSequence*>& running() const { return running_; }
  // Whether a running sequence has so much more than its group's share that it must make way for a waiting one.
  bool must_yield(const LiveSequence& running, const LiveSequence& waiting) const;

 private:
  // Orders groups that run equally many: the id of a request, and a count that puts a group just behind that request.
  using Turn = std::pair<uint64_t, uint64_t>;
  struct Group {
    Turn turn;
    std::set<uint64_t> waiting;
    std::map<uint64_t, uint64_t> running;  // with the newest id that was known when each started

    size_t size() const { return waiting.size() + running.size(); }
  };

  template <class Change>
  void change_group(const LiveSequence& member, const Change& change);
  void order_running();

  std::map<uint64_t, std::unique_ptr<LiveSequence>> sequences_;
  std::map<GroupKey, Group> groups_;
  std::set<std::tuple<size_t, Turn, GroupKey>> line_;  // the groups that have a waiting sequence, by how many they run
  std::vector<LiveSequence*> running_;
  uint64_t starts_ = 0;
};

}  // namespace ferrule
