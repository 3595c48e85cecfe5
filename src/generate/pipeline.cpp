#include "generate/pipeline.h"

#include <cstring>

#include "generate/stage_commands.h"
#include "ranks/group.h"

namespace ferrule {

Pipeline::Pipeline(Context& context, const Model& model, DType dtype, const GenerationPlan& plan, Stages stages)
    : model_(model),
      stages_(std::move(stages)),
      runner_(context, model, dtype, plan),
      groups_(plan.groups(model.states(), dtype)),
      block_offsets_(groups_.size(), {0}) {
  for (int rank = 0; rank <= last(); ++rank) {
    const auto parts =
        plan.stage_groups(model.states(), model.states_of(rank == 0 ? model.kept() : stages_.layers[rank]), dtype);
    for (size_t group = 0; group < parts.size(); ++group)
      block_offsets_[group].push_back(block_offsets_[group].back() + parts[group].block_bytes);
  }
  // Keys and values that layers of several stages share are cached by each, so a block can be larger than the model's.
  for (size_t group = 0; group < groups_.size(); ++group) groups_[group].block_bytes = block_offsets_[group].back();
  runner_.adapters().on_fill = [this](int64_t slot, const auto& shapes, const auto& values) {
    drain();
    for (int rank = 1; rank <= last(); ++rank) fill_adapter(rank, slot, shapes, values);
  };
}

size_t Pipeline::message_bytes(const Model& model, DType dtype, const GenerationPlan& plan, size_t stages) {
  size_t widest = 0;
  for (size_t layer = 1; layer < model.layer_count(); ++layer) {
    size_t bytes = 0;
    for (const BorderPart& part : model.border_before(layer, dtype)) bytes += part.cols * size_of(part.dtype);
    widest = std::max(widest, bytes);
  }
  const size_t score = sizeof(PromptScore) + GenerationRequest::kMaxAlternatives * sizeof(ScoredToken);
  const size_t step =
      (widest + (plan.scores_prompts ? score : 0)) * plan.step_tokens + plan.sequences * model.vocab_size() / 8;
  size_t moved = 0;
  for (const StateGroup& group : plan.groups(model.states(), dtype))
    moved = std::max(moved, stage::blocks_at_once(group.block_bytes) * group.block_bytes);
  // All steps may wait at one stage, and a message is copied as it is made and read.
  return (stages + 3) * step + 3 * moved;
}

void Pipeline::launch(std::span<const StepRunner::Piece> pieces, const Draws& draws) {
  if (last() == 0) return runner_.launch(pieces, draws);
  stage::Step step;
  for (const auto& [tokens, position, tables, adapter_slot, wanted, scored, recurrence] : pieces)
    step.pieces.push_back({{tokens.begin(), tokens.end()},
                           position,
                           {tables.begin(), tables.end()},
                           adapter_slot,
                           wanted,
                           scored,
                           recurrence});
  for (int rank = 1; rank <= last(); ++rank) {
    if (rank == last()) step.draws = draws;
    stages_.group->send(rank, stage::Command(step));
  }
  runner_.launch(pieces, {});
  runner_.hand_on(*stages_.group);
  ++under_way_;
}

bool Pipeline::has_results() { return last() == 0 || !arrived_.empty() || stages_.group->has_message(last()); }

void Pipeline::receive_results() {
  arrived_.push_back(stages_.group->receive<StepRunner::Results>(last()));
  --under_way_;
}

StepRunner::Results Pipeline::collect() {
  if (last() == 0) return runner_.collect();
  if (arrived_.empty()) receive_results();
  StepRunner::Results results = std::move(arrived_.front());
  arrived_.pop_front();
  return results;
}

// Results come before the answer to any later command.
void Pipeline::drain() {
  while (under_way_ > 0) receive_results();
}

void Pipeline::fill_adapter(int rank, int64_t slot, const AdapterSlots::Shapes& shapes,
                            const AdapterSlots::Values& values) {
  Group& group = *stages_.group;
  group.send(rank, stage::Command(stage::FillAdapter{slot, shapes}));
  try {
    for (const Linear& linear : model_.linears()) {
      for (const auto& [module, outputs] : linear.projections()) {
        if (!model_.belongs_to(stages_.layers[rank], linear) || !shapes.contains(module)) continue;
        group.send(rank, values(module, AdapterSlots::Factor::A));
        group.send(rank, values(module, AdapterSlots::Factor::B));
        group.finish_sending();
      }
    }
  } catch (const InputError&) {
    group.send(rank, std::vector<float>());
    throw;
  }
}

void Pipeline::copy(size_t group, Move move) {
  for (int rank = 1; rank <= last(); ++rank) stages_.group->send(rank, stage::Command(stage::Copy{group, move}));
  runner_.cache().copy(group, move);
}

template <class Ask, class Take>
void Pipeline::move_blocks(size_t group, std::span<const Move> moves, Ask ask, Take take) {
  std::vector<int> ranks;  // the later ones that have a part of the group
  for (int rank = 1; rank <= last(); ++rank) {
    if (block_offsets_[group][rank + 1] > block_offsets_[group][rank]) ranks.push_back(rank);
  }
  while (!ranks.empty() && !moves.empty()) {
    drain();
    const auto some = moves.first(std::min(moves.size(), stage::blocks_at_once(groups_[group].block_bytes)));
    for (const int rank : ranks) stages_.group->send(rank, stage::Command(ask(rank, some)));
    for (const int rank : ranks) take(rank, some, stages_.group->receive<std::string>(rank));
    moves = moves.subspan(some.size());
  }
}

void Pipeline::store(size_t group, std::span<const Move> moves, const Tensor& host) {
  runner_.cache().store(group, moves, host);
  const auto ask = [group](int, std::span<const Move> some) {
    stage::Store command{group};
    for (const Move& move : some) command.blocks.push_back(move.from);
    return command;
  };
  const std::vector<size_t>& offsets = block_offsets_[group];
  move_blocks(group, moves, ask, [&](int rank, std::span<const Move> some, const std::string& bytes) {
    const size_t each = offsets[rank + 1] - offsets[rank];
    for (size_t i = 0; i < some.size(); ++i)
      std::memcpy(host.address(some[i].to) + offsets[rank], bytes.data() + i * each, each);
  });
}

void Pipeline::restore(size_t group, std::span<const Move> moves, const Tensor& host) {
  runner_.cache().restore(group, moves, host);
  const std::vector<size_t>& offsets = block_offsets_[group];
  const auto ask = [&](int rank, std::span<const Move> some) {
    stage::Restore command{group};
    for (const Move& move : some) {
      const char* block = host.as<const char>(move.from);
      command.blocks.push_back(move.to);
      command.bytes.append(block + offsets[rank], block + offsets[rank + 1]);
    }
    return command;
  };
  move_blocks(group, moves, ask, [](auto&&...) {});
}

}  // namespace ferrule
