#include "generate/request_queue.h"

#include <algorithm>

namespace ferrule {

RequestQueue::GroupKey RequestQueue::group_of(const LiveSequence& sequence) {
  return {sequence.request.group, sequence.request.group == 0 ? sequence.id : 0};
}

template <class Change>
void RequestQueue::change_group(const LiveSequence& member, const Change& change) {
  const GroupKey key = group_of(member);
  Group& group = groups_.try_emplace(key, Group{.turn = {member.id, 0}}).first->second;
  line_.erase({group.running.size(), group.turn, key});
  change(group);
  if (!group.waiting.empty()) line_.emplace(group.running.size(), group.turn, key);
  if (group.size() == 0) groups_.erase(key);
}

void RequestQueue::order_running() {
  std::ranges::sort(running_, {}, &LiveSequence::id);
  std::map<GroupKey, size_t> counts;
  std::vector<std::tuple<size_t, uint64_t, LiveSequence*>> ranked;
  ranked.reserve(running_.size());
  for (LiveSequence* sequence : running_)
    ranked.emplace_back(sequence->request.group == 0 ? 0 : counts[group_of(*sequence)]++, sequence->id, sequence);
  std::ranges::sort(ranked);
  for (size_t i = 0; i < ranked.size(); ++i) running_[i] = std::get<LiveSequence*>(ranked[i]);
}

void RequestQueue::add(std::unique_ptr<LiveSequence> sequence) {
  const uint64_t id = sequence->id;
  change_group(*sequence, [id](Group& group) { group.waiting.insert(id); });
  sequences_.emplace(id, std::move(sequence));
}

void RequestQueue::remove(const LiveSequence& sequence) {
  const uint64_t id = sequence.id;
  change_group(sequence, [id](Group& group) {
    group.waiting.erase(id);
    group.running.erase(id);
  });
  if (std::erase(running_, &sequence) > 0 && sequence.request.group != 0) order_running();
  sequences_.erase(id);
}

LiveSequence* RequestQueue::find(uint64_t id) const {
  const auto found = sequences_.find(id);
  return found != sequences_.end() ? found->second.get() : nullptr;
}

LiveSequence* RequestQueue::next() const {
  return line_.empty() ? nullptr : find(*groups_.at(std::get<2>(*line_.begin())).waiting.begin());
}

void RequestQueue::start(LiveSequence& sequence) {
  const uint64_t newest = sequences_.rbegin()->first;
  change_group(sequence, [&](Group& group) {
    group.waiting.erase(sequence.id);
    group.running.emplace(sequence.id, newest);
    if (!group.waiting.empty()) group.turn = {newest, ++starts_};
  });
  running_.push_back(&sequence);
  order_running();
}

void RequestQueue::preempt(LiveSequence& sequence) {
  change_group(sequence, [&](Group& group) {
    group.running.erase(sequence.id);
    group.waiting.insert(sequence.id);
  });
  sequence.preempted = true;
  std::erase(running_, &sequence);
  order_running();
}

bool RequestQueue::must_yield(const LiveSequence& running, const LiveSequence& waiting) const {
  const Group& holder = groups_.at(group_of(running));
  const Group& asker = groups_.at(group_of(waiting));
  if (holder.running.size() >= asker.running.size() + 2) return true;
  // A group even lends its only place to a smaller one that has none. So that it cannot starve, a sequence does so
  // again only for requests that came after it was restarted.
  return asker.running.empty() && !waiting.preempted && holder.size() > asker.size() &&
         (!running.preempted || waiting.id > holder.running.at(running.id));
}

}  // namespace ferrule
