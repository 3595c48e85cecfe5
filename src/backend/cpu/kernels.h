#pragma once

#include "backend/cpu/team.h"
#include "backend/kernel.h"

// The CPU's own kernels. Those without a scratch_bytes() need no scratch.
namespace ferrule::cpu {

void run(const kernel::Matmul& call, const Team& team);
size_t scratch_bytes(const kernel::Matmul& call, int threads);
void run(const kernel::Lora& call, const Team& team);
size_t scratch_bytes(const kernel::Lora& call, int threads);
void run(const kernel::LoraBackward& call, const Team& team);
size_t scratch_bytes(const kernel::LoraBackward& call, int threads);

void run(const kernel::Zero& call, const Team& team);
void run(const kernel::Copy& call, const Team& team);
void run(const kernel::PackColumns& call, const Team& team);
void run(const kernel::Add& call, const Team& team);
void run(const kernel::Dropout& call, const Team& team);
void run(const kernel::Activate& call, const Team& team);
void run(const kernel::ActivateBackward& call, const Team& team);

void run(const kernel::GatherRows& call, const Team& team);
void run(const kernel::ScatterAddRows& call, const Team& team);
void run(const kernel::SumRows& call, const Team& team);
void run(const kernel::MoveRows& call, const Team& team);

void run(const kernel::AddRmsNorm& call, const Team& team);
void run(const kernel::AddRmsNormBackward& call, const Team& team);
size_t scratch_bytes(const kernel::AddRmsNormBackward& call, int threads);
void run(const kernel::AddNormed& call, const Team& team);
void run(const kernel::GatedRmsNorm& call, const Team& team);
void run(const kernel::GatedRmsNormBackward& call, const Team& team);
size_t scratch_bytes(const kernel::GatedRmsNormBackward& call, int threads);

void run(const kernel::RopeTable& call, const Team& team);
void run(const kernel::NormRope& call, const Team& team);
void run(const kernel::NormRopeBackward& call, const Team& team);
size_t scratch_bytes(const kernel::NormRopeBackward& call, int threads);

void run(const kernel::Attention& call, const Team& team);
size_t scratch_bytes(const kernel::Attention& call, int threads);
void run(const kernel::AttentionBackward& call, const Team& team);
size_t scratch_bytes(const kernel::AttentionBackward& call, int threads);
void run(const kernel::PagedAttention& call, const Team& team);
size_t scratch_bytes(const kernel::PagedAttention& call, int threads);

void run(const kernel::CausalConv& call, const Team& team);
void run(const kernel::CausalConvBackward& call, const Team& team);
void run(const kernel::GatedDelta& call, const Team& team);
size_t scratch_bytes(const kernel::GatedDelta& call, int threads);
void run(const kernel::GatedDeltaBackward& call, const Team& team);
size_t scratch_bytes(const kernel::GatedDeltaBackward& call, int threads);

void run(const kernel::SelectiveScan& call, const Team& team);
size_t scratch_bytes(const kernel::SelectiveScan& call, int threads);
void run(const kernel::SelectiveScanBackward& call, const Team& team);
size_t scratch_bytes(const kernel::SelectiveScanBackward& call, int threads);
void run(const kernel::GatedGroupNorm& call, const Team& team);
void run(const kernel::GatedGroupNormBackward& call, const Team& team);
size_t scratch_bytes(const kernel::GatedGroupNormBackward& call, int threads);

void run(const kernel::RotateHeads& call, const Team& team);
void run(const kernel::LayerNorm& call, const Team& team);
void run(const kernel::HeadMatmul& call, const Team& team);
size_t scratch_bytes(const kernel::HeadMatmul& call, int threads);
void run(const kernel::StoreKeyRows& call, const Team& team);
void run(const kernel::ChooseKeys& call, const Team& team);
size_t scratch_bytes(const kernel::ChooseKeys& call, int threads);
void run(const kernel::LatentAttention& call, const Team& team);
size_t scratch_bytes(const kernel::LatentAttention& call, int threads);
void run(const kernel::LatentAttentionBackward& call, const Team& team);
size_t scratch_bytes(const kernel::LatentAttentionBackward& call, int threads);

void run(const kernel::Route& call, const Team& team);
void run(const kernel::RouteBackward& call, const Team& team);
void run(const kernel::SortChoices& call, const Team& team);
void run(const kernel::GroupedMatmul& call, const Team& team);
size_t scratch_bytes(const kernel::GroupedMatmul& call, int threads);
void run(const kernel::GroupedOuterProduct& call, const Team& team);
size_t scratch_bytes(const kernel::GroupedOuterProduct& call, int threads);
void run(const kernel::CombineChoices& call, const Team& team);
void run(const kernel::CombineChoicesBackward& call, const Team& team);

void run(const kernel::Map& call, const Team& team);
void run(const kernel::SumColumns& call, const Team& team);
void run(const kernel::Softmax& call, const Team& team);
void run(const kernel::MarkColumns& call, const Team& team);
void run(const kernel::NumberUnits& call, const Team& team);

void run(const kernel::DistilledScores& call, const Team& team);
void run(const kernel::TokenLogProbs& call, const Team& team);
void run(const kernel::SampleTokens& call, const Team& team);
size_t scratch_bytes(const kernel::SampleTokens& call, int threads);

void run(const kernel::SumSquares& call, const Team& team);
size_t scratch_bytes(const kernel::SumSquares& call, int threads);
void run(const kernel::AdamW& call, const Team& team);

}  // namespace ferrule::cpu
