#include "generate/later_stage.h"

#include <cstring>

#include "ranks/group.h"

namespace ferrule {
namespace {

struct CalledOff {};

}  // namespace

LaterStage::LaterStage(Group& group, Context& context, const Model& model, DType dtype, const GenerationPlan& plan)
    : group_(group), device_(context.workspace().device()), runner_(context, model, dtype, plan) {
  const auto rows =
      static_cast<int64_t>(stage::blocks_at_once(KvCache::block_bytes(model.states(), plan.cache_type(dtype))));
  const auto bytes = static_cast<int64_t>(runner_.cache().block_bytes());
  owner_ = device_.allocate_shared(rows * bytes);
  passage_ = {owner_.get(), DType::U8, rows, bytes, bytes};
}

void LaterStage::obey() {
  for (;;) {
    std::visit([this](const auto& command) { this->run(command); },
               group_.receive<stage::Command>(0, Group::Wait::Idle));
  }
}

void LaterStage::run(const stage::Step& step) {
  std::vector<StepRunner::Piece> pieces;
  for (const auto& [tokens, position, blocks, adapter_slot, wanted, scored] : step.pieces)
    pieces.push_back({tokens, position, blocks, adapter_slot, wanted, scored});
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
  runner_.cache().store(moves, passage_);
  device_.synchronize();
  group_.send(0, std::string(passage_.as<const char>(), moves.size() * passage_.cols));
}

void LaterStage::run(const stage::Restore& restore) {
  std::vector<CacheBlocks::Move> moves;
  for (const int32_t block : restore.blocks) moves.push_back({static_cast<int32_t>(moves.size()), block});
  std::memcpy(passage_.data, restore.bytes.data(), restore.bytes.size());
  runner_.cache().restore(moves, passage_);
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
