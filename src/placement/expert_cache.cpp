#include "placement/expert_cache.h"

#include <algorithm>
#include <utility>

#include "core/quantize.h"
#include "ops/stack_scope.h"
#include "placement/loader.h"

namespace ferrule {
namespace {

int64_t passing_slots(const ExpertParameters& parameters, int64_t held, bool on_host) {
  const size_t bytes = size_t{on_host ? 64U : 256U} << 20;
  const int64_t most = std::min(ceil_div<int64_t>(parameters.count(), 8), parameters.count() - held);
  return std::min(std::max<int64_t>(1, static_cast<int64_t>(bytes / parameters.bytes_each())), most);
}

}  // namespace

size_t ExpertParameters::bytes_each() const {
  size_t bytes = 0;
  for (const size_t i : present())
    bytes += rows_each(i) * row_bytes(matrices[i]->slices.front().format, matrices[i]->width);
  return bytes;
}

ExpertMatrices ExpertParameters::take(Arena& arena, int64_t experts) const {
  ExpertMatrices taken;
  for (const size_t i : present())
    taken[i] = take_matrix(arena, matrices[i]->slices.front().format, experts * rows_each(i), matrices[i]->width);
  return taken;
}

ExpertCache::ExpertCache(Context& context, const ExpertParameters& parameters, int64_t slots)
    : context_(context),
      parameters_(parameters),
      held_(parameters.take(context.workspace()[Region::Weights], slots)),
      slot_of_(static_cast<size_t>(parameters.count()), -1),
      expert_in_(static_cast<size_t>(slots), -1),
      passing_slots_(passing_slots(parameters, slots, context.workspace().device().info().host_addressable)) {
  Arena& shared = context.workspace()[Region::OffloadSlot];
  passing_ = parameters.take(shared, passing_slots_);
  shared.release_to(0);
}

ExpertMatrices ExpertCache::part(const ExpertMatrices& all, int64_t slot) const {
  ExpertMatrices own;
  for (const size_t i : parameters_.present())
    own[i] = all[i].row_range(slot * parameters_.rows_each(i), parameters_.rows_each(i));
  return own;
}

std::vector<ExpertCache::Fill> ExpertCache::start_with(int32_t first) {
  std::vector<Fill> fills;
  for (int32_t slot = 0; slot < slots(); ++slot) {
    const auto expert = static_cast<int32_t>((first + slot) % parameters_.count());
    expert_in_[slot] = expert;
    slot_of_[expert] = slot;
    fills.push_back({expert, part(held_, slot)});
  }
  return fills;
}

void ExpertCache::admit(std::span<const int32_t> candidates, std::span<const float> scores, float margin,
                        std::span<const int32_t> busy, const Filler& fill) {
  if (candidates.empty()) return;
  const auto score_in = [&](int32_t slot) { return expert_in_[slot] < 0 ? -1 : scores[expert_in_[slot]]; };
  std::vector<int32_t> coldest;
  for (int32_t slot = 0; slot < slots(); ++slot) {
    if (!std::ranges::binary_search(busy, expert_in_[slot])) coldest.push_back(slot);
  }
  const size_t most = std::min(coldest.size(), candidates.size());
  std::ranges::partial_sort(coldest, coldest.begin() + static_cast<ptrdiff_t>(most), {}, score_in);

  std::vector<Fill> fills;
  for (size_t i = 0; i < most && scores[candidates[i]] > margin * score_in(coldest[i]); ++i) {
    // The slot stays empty if filling it fails.
    if (const int32_t dropped = std::exchange(expert_in_[coldest[i]], -1); dropped >= 0) slot_of_[dropped] = -1;
    fills.push_back({candidates[i], part(held_, coldest[i])});
  }
  if (!fills.empty()) fill(fills);
  for (size_t i = 0; i < fills.size(); ++i) {
    expert_in_[coldest[i]] = fills[i].expert;
    slot_of_[fills[i].expert] = coldest[i];
  }
}

void ExpertCache::for_each_wave(const ExpertPass& pass, std::span<const int32_t> experts,
                                std::span<const int32_t> offsets, const Filler& fill, const ExpertStore::Visit& visit) {
  StackScope scope(context_);
  const Tensor slots = scope.take(DType::I32, 1, parameters_.count());
  if (offsets.empty()) {
    if (this->slots() > 0) visit({held_, slots, 0, pass.out.rows});
    if (passing_slots_ > 0) visit({passing_, slots, 0, pass.out.rows});
    return;
  }
  const auto show = [&](const ExpertMatrices& matrices, std::span<const int32_t> own,
                        const std::vector<int32_t>& places) {
    context_.stream().upload(slots, places.data());
    visit({matrices, slots, offsets[own.front()], offsets[own.back() + 1] - offsets[own.front()]});
    // The device can start while the host fetches the next wave.
    context_.stream().flush();
  };

  std::vector<int32_t> present;
  std::vector<int32_t> missing;
  std::vector<int32_t> places(slot_of_.size(), -1);
  for (const int32_t expert : experts) {
    (holds(expert) ? present : missing).push_back(expert);
    places[expert] = slot_of_[expert];
  }
  if (!present.empty()) show(held_, present, places);
  for (std::span<const int32_t> rest = missing; !rest.empty();) {
    const auto wave = rest.first(std::min(rest.size(), static_cast<size_t>(passing_slots_)));
    rest = rest.subspan(wave.size());
    std::ranges::fill(places, -1);
    std::vector<Fill> fills;
    for (const int32_t expert : wave) {
      places[expert] = static_cast<int32_t>(fills.size());
      fills.push_back({expert, part(passing_, places[expert])});
    }
    context_.stream().flush();
    fill(fills);
    show(passing_, wave, places);
  }
}

}  // namespace ferrule
