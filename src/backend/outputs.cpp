#include "backend/outputs.h"

namespace ferrule {
namespace {

using Tensors = std::vector<Tensor>;

Tensors written_by(const kernel::Matmul& call) { return {call.c}; }
Tensors written_by(const kernel::Lora& call) { return {call.low, call.y}; }
Tensors written_by(const kernel::LoraBackward& call) {
  Tensors outputs = {call.dx, call.weights.da};
  for (const kernel::LoraSlice& slice : call.weights.slices) outputs.push_back(slice.db);
  return outputs;
}
Tensors written_by(const kernel::Zero& call) { return {call.out}; }
Tensors written_by(const kernel::Copy& call) { return {call.out}; }
Tensors written_by(const kernel::Add& call) { return {call.out}; }
Tensors written_by(const kernel::Dropout& call) { return {call.out}; }
Tensors written_by(const kernel::Activate& call) { return {call.out}; }
Tensors written_by(const kernel::ActivateBackward& call) { return {call.dgate_up}; }
Tensors written_by(const kernel::GatherRows& call) { return {call.out}; }
Tensors written_by(const kernel::ScatterAddRows& call) { return {call.table}; }
Tensors written_by(const kernel::SumRows& call) { return {call.total}; }
Tensors written_by(const kernel::MoveRows& call) { return {call.target}; }
Tensors written_by(const kernel::AddRmsNorm& call) { return {call.sum, call.y}; }
Tensors written_by(const kernel::AddRmsNormBackward& call) { return {call.dx, call.dweight}; }
Tensors written_by(const kernel::AddNormed& call) { return {call.out}; }
Tensors written_by(const kernel::RopeTable& call) { return {call.rotation}; }
Tensors written_by(const kernel::NormRope& call) { return {call.out, call.v_out}; }
Tensors written_by(const kernel::NormRopeBackward& call) { return {call.dqk, call.dq_weight, call.dk_weight, call.dv}; }
Tensors written_by(const kernel::Attention& call) { return {call.out, call.log_sum_exp}; }
Tensors written_by(const kernel::AttentionBackward& call) { return {call.dq, call.dk, call.dv, call.dsinks}; }
Tensors written_by(const kernel::PagedAttention& call) { return {call.cache, call.out}; }
Tensors written_by(const kernel::RotateHeads& call) { return {call.x}; }
Tensors written_by(const kernel::LayerNorm& call) { return {call.y}; }
Tensors written_by(const kernel::HeadMatmul& call) { return {call.c}; }
Tensors written_by(const kernel::StoreKeyRows& call) { return {call.cache.rows}; }
Tensors written_by(const kernel::ChooseKeys& call) { return {call.chosen}; }
Tensors written_by(const kernel::LatentAttention& call) { return {call.out, call.log_sum_exp}; }
Tensors written_by(const kernel::LatentAttentionBackward& call) { return {call.dq, call.dkeys}; }
Tensors written_by(const kernel::Route& call) { return {call.experts, call.weights}; }
Tensors written_by(const kernel::RouteBackward& call) { return {call.dlogits}; }
Tensors written_by(const kernel::SortChoices& call) { return {call.offsets, call.tokens, call.places}; }
Tensors written_by(const kernel::GroupedMatmul& call) { return {call.c}; }
Tensors written_by(const kernel::GroupedOuterProduct& call) { return {call.dw}; }
Tensors written_by(const kernel::CombineChoices& call) { return {call.out}; }
Tensors written_by(const kernel::CombineChoicesBackward& call) { return {call.dsorted, call.dweights}; }
Tensors written_by(const kernel::TokenLogProbs& call) { return {call.logits, call.log_probs}; }
Tensors written_by(const kernel::Map& call) { return {call.out}; }
Tensors written_by(const kernel::SumColumns& call) { return {call.sums}; }
Tensors written_by(const kernel::Softmax& call) { return {call.out}; }
Tensors written_by(const kernel::MarkColumns& call) { return {call.out}; }
Tensors written_by(const kernel::NumberUnits& call) { return {call.units}; }
Tensors written_by(const kernel::DistilledScores& call) { return written_by(call.student); }
Tensors written_by(const kernel::SampleTokens& call) {
  return {call.tokens, call.log_probs, call.top_tokens, call.top_log_probs};
}
Tensors written_by(const kernel::SumSquares& call) { return {call.total}; }
Tensors written_by(const kernel::AdamW& call) { return {call.master, call.gradient, call.m, call.v, call.working}; }

Tensors written_by(const kernel::PackColumns& call) { return {call.inverse ? call.spread : call.packed}; }
Tensors written_by(const kernel::GatedRmsNorm& call) { return {call.y}; }
Tensors written_by(const kernel::GatedRmsNormBackward& call) { return {call.dx, call.dgate, call.dweight}; }
Tensors written_by(const kernel::CausalConv& call) { return {call.y, call.sequences.states}; }
Tensors written_by(const kernel::CausalConvBackward& call) { return {call.dx, call.dweight, call.dbias}; }
Tensors written_by(const kernel::GatedDelta& call) { return {call.out, call.sequences.states}; }
Tensors written_by(const kernel::GatedDeltaBackward& call) {
  return {call.dq, call.dk, call.dv, call.db, call.da, call.da_log, call.ddt_bias};
}
Tensors written_by(const kernel::GatedGroupNorm& call) { return {call.y}; }
Tensors written_by(const kernel::GatedGroupNormBackward& call) { return {call.dx, call.dgate, call.dweight}; }
Tensors written_by(const kernel::SelectiveScan& call) { return {call.out, call.sequences.states}; }
Tensors written_by(const kernel::SelectiveScanBackward& call) {
  return {call.dx, call.db, call.dc, call.ddt, call.da_log, call.ddt_bias, call.dskip};
}

}  // namespace

std::vector<Tensor> outputs_of(const Kernel& call) {
  return std::visit([](const auto& one) { return written_by(one); }, call);
}

}  // namespace ferrule
