#include "generate/later_stage.h"

#include <cstring>

#include "ranks/group.h"

namespace ferrule {
namespace {

struct CalledOff {};

}  // namespace

LaterStage::LaterStage(Group& group, Context& context, const Model& model, DType dtype, const GenerationPlan& plan)
    : group_(group), device_(context.workspace().device()), runner_(context, model, dtype, plan) {
  const std::vector<StateGroup> whole = plan.groups(model.states(), dtype);
  size_t bytes = 1;
  for (size_t index = 0; index < whole.size(); ++index)
    bytes =
        std::max(bytes, stage::blocks_at_once(whole[index].block_bytes) * runner_.cache().groups()[index].block_bytes);
  passage_ = device_.allocate_shared(bytes);
}

Tensor LaterStage::passage_for(size_t group, size_t blocks) {
  const auto bytes = static_cast<int64_t>(runner_.cache().groups()[group].block_bytes);
  return {passage_.get(), DType::U8, static_cast<int64_t>(blocks), bytes, bytes};
}

void LaterStage::obey() {
  for (;;) {
    std::visit([this](const auto& command) { this->run(command); },
               group_.receive<stage::Command>(0, Group::Wait::Idle));
  }
}

void LaterStage::run(const stage::Step& step) {
  std::vector<StepRunner::Piece> pieces;
  for (const auto& [tokens, position, tables, adapter_slot, wanted, scored, recurrence] : step.pieces)
    pieces.push_back({tokens, position, tables, adapter_slot, wanted, scored, recurrence});
  const Border border = Border::await(group_);
  runner_.launch(pieces, step.draws, &border);
  if (group_.rank() + 1 < group_.size()) {
    runner_.hand_on(group_);
  } else {
    group_.send(0, runner_.collect());
  }
}

void LaterStage::run(const stage::Store& store) {
  std::vector<CacheBlocks::Move> moves;
  for (const int32_t block : store.blocks) moves.push_back({block, static_cast<int32_t>(moves.size())});
  const Tensor passage = passage_for(store.group, moves.size());
  runner_.cache().store(store.group, moves, passage);
  device_.synchronize();
  group_.send(0, std::string(passage.as<const char>(), passage.bytes()));
}

void LaterStage::run(const stage::Restore& restore) {
  std::vector<CacheBlocks::Move> moves;
  for (const int32_t block : restore.blocks) moves.push_back({static_cast<int32_t>(moves.size()), block});
  std::memcpy(passage_.get(), restore.bytes.data(), restore.bytes.size());
  runner_.cache().restore(restore.group, moves, passage_for(restore.group, moves.size()));
  device_.synchronize();
  group_.send(0, std::string());
}

void LaterStage::run(const stage::FillAdapter& adapter) {
  try {
    runner_.adapters().fill(adapter.slot, adapter.shapes, [this](const std::string&, AdapterSlots::Factor) {
      auto values = group_.receive<std::vector<float>>(0);
      if (values.empty()) throw CalledOff();
      return values;
    });
  } catch (const CalledOff&) {
    return;  // rank 0 refuses the request, and takes the slot for empty
  }
}

}  // namespace ferrule
