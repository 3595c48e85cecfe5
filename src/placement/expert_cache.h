#pragma once

#include <cstdint>
#include <functional>
#include <ranges>
#include <span>
#include <vector>

#include "nn/parameters.h"
#include "ops/expert_store.h"

namespace ferrule {

// A layer's gate, up and down; null where it has none.
struct ExpertParameters {
  std::array<Parameter*, 3> matrices{};
  std::array<const Parameter*, 3> biases{};  // all of these are on the computing device

  // The indices of the matrices that it has.
  auto present() const { return std::views::iota(size_t{matrices.front() == nullptr ? 1U : 0U}, matrices.size()); }
  int64_t count() const { return matrices.back()->experts; }
  int64_t rows_each(size_t index) const { return matrices[index]->rows() / count(); }
  size_t bytes_each() const;
  ExpertMatrices take(Arena& arena, int64_t experts) const;
};

// Some of a layer's experts in one device's memory. The others pass through a slot that all layers share.
class ExpertCache {
 public:
  struct Fill {
    int32_t expert = 0;
    ExpertMatrices target;
  };
  using Filler = std::function<void(std::span<const Fill>)>;

  ExpertCache(Context& context, const ExpertParameters& parameters, int64_t slots);

  Context& context() const { return context_; }
  int64_t slots() const { return std::ssize(expert_in_); }
  bool holds(int32_t expert) const { return slot_of_[expert] >= 0; }
  ExpertMatrices matrices_of(int32_t expert) const { return part(held_, slot_of_[expert]); }

  // Gives its slots to the experts from `first` on, and says what to load.
  std::vector<Fill> start_with(int32_t first);
  // Candidates, best first, take the slots of experts that score less than theirs / `margin`, and are not `busy`.
  void admit(std::span<const int32_t> candidates, std::span<const float> scores, float margin,
             std::span<const int32_t> busy, const Filler& fill);
  // `experts` rise, and `offsets` are the pass's on the host. Without either it shows the largest waves, for planning.
  void for_each_wave(const ExpertPass& pass, std::span<const int32_t> experts, std::span<const int32_t> offsets,
                     const Filler& fill, const ExpertStore::Visit& visit);

 private:
  ExpertMatrices part(const ExpertMatrices& all, int64_t slot) const;

  Context& context_;
  ExpertParameters parameters_;
  ExpertMatrices held_;
  std::vector<int32_t> slot_of_;    // -1 for none
  std::vector<int32_t> expert_in_;  // likewise
  int64_t passing_slots_;
  ExpertMatrices passing_;
};

}  // namespace ferrule
