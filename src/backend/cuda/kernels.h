#pragma once

#include <optional>

#include "backend/cuda/context.h"

// enqueue() puts a call on the context's stream. scratch_bytes() is declared for the calls that need any.
namespace ferrule::cuda {

// Empty where the build has no code for the current GPU.
std::optional<Gpu> probe_gpu(const cudaDeviceProp& properties);

// An unquantized product uses only this much of scratch, from its start.
constexpr size_t kProductScratchBytes = size_t{40} << 20;

void enqueue(Context& context, const kernel::Matmul& call);
void enqueue(Context& context, const kernel::Lora& call);
void enqueue(Context& context, const kernel::LoraBackward& call);
size_t scratch_bytes(const kernel::Matmul& call);
size_t scratch_bytes(const kernel::Lora& call);
size_t scratch_bytes(const kernel::LoraBackward& call);

void enqueue(Context& context, const kernel::Zero& call);
void enqueue(Context& context, const kernel::Copy& call);
void enqueue(Context& context, const kernel::Add& call);
void enqueue(Context& context, const kernel::Dropout& call);
void enqueue(Context& context, const kernel::Activate& call);
void enqueue(Context& context, const kernel::ActivateBackward& call);

void enqueue(Context& context, const kernel::GatherRows& call);
void enqueue(Context& context, const kernel::ScatterAddRows& call);
void enqueue(Context& context, const kernel::SumRows& call);
void enqueue(Context& context, const kernel::MoveRows& call);
size_t scratch_bytes(const kernel::SumRows& call);

void enqueue(Context& context, const kernel::AddRmsNorm& call);
void enqueue(Context& context, const kernel::AddRmsNormBackward& call);
void enqueue(Context& context, const kernel::AddNormed& call);
size_t scratch_bytes(const kernel::AddRmsNormBackward& call);

void enqueue(Context& context, const kernel::RopeTable& call);
void enqueue(Context& context, const kernel::NormRope& call);
void enqueue(Context& context, const kernel::NormRopeBackward& call);
size_t scratch_bytes(const kernel::NormRopeBackward& call);

void enqueue(Context& context, const kernel::Attention& call);
void enqueue(Context& context, const kernel::AttentionBackward& call);
void enqueue(Context& context, const kernel::PagedAttention& call);
size_t scratch_bytes(const kernel::AttentionBackward& call);
size_t scratch_bytes(const kernel::PagedAttention& call);

void enqueue(Context& context, const kernel::RotateHeads& call);
void enqueue(Context& context, const kernel::LayerNorm& call);
void enqueue(Context& context, const kernel::HeadMatmul& call);
void enqueue(Context& context, const kernel::StoreKeyRows& call);
void enqueue(Context& context, const kernel::ChooseKeys& call);
void enqueue(Context& context, const kernel::LatentAttention& call);
void enqueue(Context& context, const kernel::LatentAttentionBackward& call);
size_t scratch_bytes(const kernel::HeadMatmul& call);
size_t scratch_bytes(const kernel::ChooseKeys& call);
size_t scratch_bytes(const kernel::LatentAttention& call);
size_t scratch_bytes(const kernel::LatentAttentionBackward& call);

void enqueue(Context& context, const kernel::Route& call);
void enqueue(Context& context, const kernel::RouteBackward& call);
void enqueue(Context& context, const kernel::SortChoices& call);
void enqueue(Context& context, const kernel::GroupedMatmul& call);
void enqueue(Context& context, const kernel::GroupedOuterProduct& call);
void enqueue(Context& context, const kernel::CombineChoices& call);
void enqueue(Context& context, const kernel::CombineChoicesBackward& call);
size_t scratch_bytes(const kernel::GroupedMatmul& call);

void enqueue(Context& context, const kernel::Map& call);
void enqueue(Context& context, const kernel::SumColumns& call);
void enqueue(Context& context, const kernel::Softmax& call);
void enqueue(Context& context, const kernel::MarkColumns& call);
void enqueue(Context& context, const kernel::NumberUnits& call);

void enqueue(Context& context, const kernel::DistilledScores& call);
void enqueue(Context& context, const kernel::TokenLogProbs& call);
void enqueue(Context& context, const kernel::SampleTokens& call);
size_t scratch_bytes(const kernel::SampleTokens& call);

void enqueue(Context& context, const kernel::SumSquares& call);
void enqueue(Context& context, const kernel::AdamW& call);
size_t scratch_bytes(const kernel::SumSquares& call);

void enqueue(Context& context, const kernel::PackColumns& call);
void enqueue(Context& context, const kernel::GatedRmsNorm& call);
void enqueue(Context& context, const kernel::GatedRmsNormBackward& call);
void enqueue(Context& context, const kernel::CausalConv& call);
void enqueue(Context& context, const kernel::CausalConvBackward& call);
void enqueue(Context& context, const kernel::GatedDelta& call);
void enqueue(Context& context, const kernel::GatedDeltaBackward& call);
size_t scratch_bytes(const kernel::GatedRmsNormBackward& call);
size_t scratch_bytes(const kernel::CausalConvBackward& call);
size_t scratch_bytes(const kernel::GatedDelta& call);
size_t scratch_bytes(const kernel::GatedDeltaBackward& call);

void enqueue(Context& context, const kernel::GatedGroupNorm& call);
void enqueue(Context& context, const kernel::GatedGroupNormBackward& call);
void enqueue(Context& context, const kernel::SelectiveScan& call);
void enqueue(Context& context, const kernel::SelectiveScanBackward& call);
size_t scratch_bytes(const kernel::GatedGroupNormBackward& call);
size_t scratch_bytes(const kernel::SelectiveScan& call);
size_t scratch_bytes(const kernel::SelectiveScanBackward& call);

// These do the work of neighbouring calls in fewer passes, or return false and do nothing.
bool enqueue_fused(Context& context, const kernel::AddRmsNorm& first, const kernel::Matmul& second);
bool enqueue_fused(Context& context, const kernel::Activate& first, const kernel::Matmul& second);
bool enqueue_fused(Context& context, const kernel::Route& first, const kernel::SortChoices& second);
bool enqueue_fused(Context& context, const kernel::GroupedMatmul& first, const kernel::GroupedMatmul& second);
bool enqueue_fused(Context& context, const kernel::NormRope& first, const kernel::PagedAttention& second);
bool enqueue_fused(Context& context, const kernel::Matmul& first, const kernel::Lora& second);
bool enqueue_fused(Context& context, const kernel::Matmul& first, const kernel::Lora& second,
                   const kernel::Activate& third);
bool enqueue_fused(Context& context, const kernel::Matmul& first, const kernel::LoraBackward& second);
bool enqueue_fused(Context& context, const kernel::ActivateBackward& first, const kernel::Matmul& second,
                   const kernel::LoraBackward& third);

// The last two of those leave work in Context::postponed, which this puts on the stream.
void enqueue_postponed(Context& context);

}  // namespace ferrule::cuda
