#pragma once

#include "backend/kernel.h"
#include "backend/mlx/lazy_memory.h"

// The kernels that MLX runs. Any other call goes to the CPU device.
//
// A kernel cuts its work into pieces that fit a batch. Where part of a piece cannot be cut, such as the keys of a long
// sequence, fixed_bytes() bounds that part.
namespace ferrule::mlx {

// Sizes of temporary arrays are counted in float32 copies of a row.
constexpr size_t float_bytes(int64_t elements) { return static_cast<size_t>(elements) * sizeof(float); }

void run(const kernel::Matmul& call, LazyMemory& memory);
size_t fixed_bytes(const kernel::Matmul& call, const Options& options);
std::string slow_path(const kernel::Matmul& call, const Options& options);
void run(const kernel::Lora& call, LazyMemory& memory);
// `scratch` has room for a tensor like call.low.
void run(const kernel::LoraBackward& call, LazyMemory& memory, std::byte* scratch);

void run(const kernel::Zero& call, LazyMemory& memory);
void run(const kernel::Copy& call, LazyMemory& memory);
void run(const kernel::Add& call, LazyMemory& memory);
void run(const kernel::Map& call, LazyMemory& memory);
void run(const kernel::Dropout& call, LazyMemory& memory);
void run(const kernel::Activate& call, LazyMemory& memory);
void run(const kernel::ActivateBackward& call, LazyMemory& memory);

void run(const kernel::PackColumns& call, LazyMemory& memory);
void run(const kernel::GatherRows& call, LazyMemory& memory);
void run(const kernel::ScatterAddRows& call, LazyMemory& memory);
void run(const kernel::MoveRows& call, LazyMemory& memory);
void run(const kernel::SumRows& call, LazyMemory& memory);
void run(const kernel::SumColumns& call, LazyMemory& memory);
void run(const kernel::Softmax& call, LazyMemory& memory);
void run(const kernel::MarkColumns& call, LazyMemory& memory);

void run(const kernel::AddRmsNorm& call, LazyMemory& memory);
void run(const kernel::AddRmsNormBackward& call, LazyMemory& memory);
void run(const kernel::AddNormed& call, LazyMemory& memory);
void run(const kernel::GatedRmsNorm& call, LazyMemory& memory);
void run(const kernel::GatedRmsNormBackward& call, LazyMemory& memory);
void run(const kernel::GatedGroupNorm& call, LazyMemory& memory);
void run(const kernel::GatedGroupNormBackward& call, LazyMemory& memory);
void run(const kernel::LayerNorm& call, LazyMemory& memory);

void run(const kernel::RopeTable& call, LazyMemory& memory);
void run(const kernel::NormRope& call, LazyMemory& memory);
void run(const kernel::NormRopeBackward& call, LazyMemory& memory);
void run(const kernel::RotateHeads& call, LazyMemory& memory);

// It leaves log_sum_exp as it is: MLX gives none, and its backward step computes the softmax again.
void run(const kernel::Attention& call, LazyMemory& memory);
size_t fixed_bytes(const kernel::Attention& call, const Options& options);
void run(const kernel::AttentionBackward& call, LazyMemory& memory);
size_t fixed_bytes(const kernel::AttentionBackward& call, const Options& options);
void run(const kernel::PagedAttention& call, LazyMemory& memory);
size_t fixed_bytes(const kernel::PagedAttention& call, const Options& options);
std::string slow_path(const kernel::PagedAttention& call, const Options& options);

void run(const kernel::Route& call, LazyMemory& memory);
void run(const kernel::RouteBackward& call, LazyMemory& memory);
void run(const kernel::SortChoices& call, LazyMemory& memory);
size_t fixed_bytes(const kernel::SortChoices& call, const Options& options);
void run(const kernel::CombineChoices& call, LazyMemory& memory);
void run(const kernel::CombineChoicesBackward& call, LazyMemory& memory);
size_t fixed_bytes(const kernel::CombineChoicesBackward& call, const Options& options);
void run(const kernel::GroupedMatmul& call, LazyMemory& memory);
size_t fixed_bytes(const kernel::GroupedMatmul& call, const Options& options);
std::string slow_path(const kernel::GroupedMatmul& call, const Options& options);
void run(const kernel::GroupedOuterProduct& call, LazyMemory& memory);
size_t fixed_bytes(const kernel::GroupedOuterProduct& call, const Options& options);

void run(const kernel::CausalConv& call, LazyMemory& memory);
void run(const kernel::CausalConvBackward& call, LazyMemory& memory);
void run(const kernel::GatedDelta& call, LazyMemory& memory);
size_t fixed_bytes(const kernel::GatedDelta& call, const Options& options);
void run(const kernel::GatedDeltaBackward& call, LazyMemory& memory);
size_t fixed_bytes(const kernel::GatedDeltaBackward& call, const Options& options);
std::string slow_path(const kernel::GatedDeltaBackward& call, const Options& options);

void run(const kernel::TokenLogProbs& call, LazyMemory& memory);
void run(const kernel::DistilledScores& call, LazyMemory& memory);

}  // namespace ferrule::mlx
