#include "generate/pipeline.h"

#include <cstring>

#include "generate/stage_commands.h"
#include "ranks/group.h"

namespace ferrule {

Pipeline::Pipeline(Context& context, const Model& model, DType dtype, const GenerationPlan& plan, Stages stages)
    : model_(model), stages_(std::move(stages)), runner_(context, model, dtype, plan) {
  block_offsets_ = {0, runner_.cache().block_bytes()};
  for (int rank = 1; rank <= last(); ++rank) {
    block_offsets_.push_back(block_offsets_.back() +
                             KvCache::block_bytes(model.states_of(stages_.layers[rank]), plan.cache_type(dtype)));
  }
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
  const size_t block = KvCache::block_bytes(model.states(), plan.cache_type(dtype));
  // All steps may wait at one stage, and a message is copied as it is made and read.
  return (stages + 3) * step + 3 * stage::blocks_at_once(block) * block;
}

void Pipeline::launch(std::span<const StepRunner::Piece> pieces, const Draws& draws) {
  if (last() == 0) return runner_.launch(pieces, draws);
  stage::Step step;
  for (const auto& [tokens, position, blocks, adapter_slot, wanted, scored] : pieces)
    step.pieces.push_back(
        {{tokens.begin(), tokens.end()}, position, {blocks.begin(), blocks.end()}, adapter_slot, wanted, scored});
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

void Pipeline::copy(Move move) {
  for (int rank = 1; rank <= last(); ++rank) stages_.group->send(rank, stage::Command(move));
  runner_.cache().copy(move);
}

template <class Ask, class Take>
void Pipeline::move_blocks(std::span<const Move> moves, Ask ask, Take take) {
  while (last() > 0 && !moves.empty()) {
    drain();
    const auto some = moves.first(std::min(moves.size(), stage::blocks_at_once(block_bytes())));
    for (int rank = 1; rank <= last(); ++rank) stages_.group->send(rank, stage::Command(ask(rank, some)));
    for (int rank = 1; rank <= last(); ++rank) take(rank, some, stages_.group->receive<std::string>(rank));
    moves = moves.subspan(some.size());
  }
}

void Pipeline::store(std::span<const Move> moves, const Tensor& host) {
  runner_.cache().store(moves, host);
  const auto ask = [](int, std::span<const Move> some) {
    stage::Store command;
    for (const Move& move : some) command.blocks.push_back(move.from);
    return command;
  };
  move_blocks(moves, ask, [&](int rank, std::span<const Move> some, const std::string& bytes) {
    const size_t each = block_offsets_[rank + 1] - block_offsets_[rank];
    for (size_t i = 0; i < some.size(); ++i)
      std::memcpy(host.address(some[i].to) + block_offsets_[rank], bytes.data() + i * each, each);
  });
}

void Pipeline::restore(std::span<const Move> moves, const Tensor& host) {
  runner_.cache().restore(moves, host);
  const auto ask = [&](int rank, std::span<const Move> some) {
    stage::Restore command;
    for (const Move& move : some) {
      const char* block = host.as<const char>(move.from);
      command.blocks.push_back(move.to);
      command.bytes.append(block + block_offsets_[rank], block + block_offsets_[rank + 1]);
    }
    return command;
  };
  move_blocks(moves, ask, [](auto&&...) {});
}

}  // namespace ferrule
