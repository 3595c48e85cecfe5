#pragma once

#include <deque>
#include <vector>

#include "generate/step_runner.h"

namespace ferrule {

class Group;

// All stages of a model, as its scheduler sees them. This process runs the first, which is often the only one.
// A block of its cache is the stages' parts in their order, so the lower tiers of the prefix cache hold it whole.
class Pipeline final : public CacheBlocks {
 public:
  struct Stages {
    Group* group = nullptr;
    std::vector<LayerSpan> layers;  // of each rank; empty without a group
  };

  Pipeline(Context& context, const Model& model, DType dtype, const GenerationPlan& plan, Stages stages);
  // The host memory that messages take at most, on any one of that many stages.
  static size_t message_bytes(const Model& model, DType dtype, const GenerationPlan& plan, size_t stages);

  size_t stage_count() const { return std::max<size_t>(1, stages_.layers.size()); }
  StepRunner& own_stage() { return runner_; }

  // As StepRunner's. With several stages, several steps may be launched; they are collected in their order.
  void launch(std::span<const StepRunner::Piece> pieces, const Draws& draws);
  bool has_results();
  StepRunner::Results collect();

  std::span<const StateGroup> groups() const override { return groups_; }
  void copy(size_t group, Move move) override;
  void store(size_t group, std::span<const Move> moves, const Tensor& host) override;
  void restore(size_t group, std::span<const Move> moves, const Tensor& host) override;

 private:
  int last() const { return static_cast<int>(stage_count()) - 1; }
  void receive_results();
  void drain();
  void fill_adapter(int rank, int64_t slot, const AdapterSlots::Shapes& shapes, const AdapterSlots::Values& values);
  template <class Ask, class Take>
  void move_blocks(size_t group, std::span<const Move> moves, Ask ask, Take take);

  const Model& model_;
  Stages stages_;
  StepRunner runner_;
  std::vector<StateGroup> groups_;                  // of the whole model
  std::vector<std::vector<size_t>> block_offsets_;  // for each group: of each stage's part, and their end
  size_t under_way_ = 0;
  std::deque<StepRunner::Results> arrived_;
};

}  // namespace ferrule
