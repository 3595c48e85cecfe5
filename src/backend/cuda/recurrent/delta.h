#pragma once

#include "backend/cuda/recurrent/recurrent.h"

// The kernels of Gated DeltaNet, among which delta.cpp chooses.
namespace ferrule::cuda {

// Token by token in float32, for any type, size and alignment.
void enqueue_plain_delta(Context& context, const kernel::GatedDelta& call);
void enqueue_plain_delta(Context& context, const kernel::GatedDeltaBackward& call);
size_t plain_delta_bytes(const kernel::GatedDeltaBackward& call);

// The other kernels need 16-bit types, whole packs, and keys and values of this size.
constexpr int kTunedDeltaDim = 128;
constexpr float kTunedQueryScale = 0.088388348F;  // 1 / sqrt(kTunedDeltaDim)

// For all sequences but those that have a state and only one row.
void enqueue_chunked_delta(Context& context, const kernel::GatedDelta& call);
void enqueue_chunked_delta(Context& context, const kernel::GatedDeltaBackward& call);
size_t chunked_delta_bytes(const kernel::GatedDelta& call);
size_t chunked_delta_bytes(const kernel::GatedDeltaBackward& call);

// For the sequences that have a state and only one row. `conv` and `norm` may be empty, and need step_absorbs()
// otherwise.
void enqueue_delta_step(Context& context, const kernel::CausalConv& conv, const kernel::GatedDelta& delta,
                        const kernel::GatedRmsNorm& norm);
bool step_absorbs(const kernel::GatedDelta& delta, const kernel::GatedRmsNorm& norm);
bool step_absorbs(const Gpu& gpu, const kernel::CausalConv& conv, const kernel::GatedDelta& delta,
                  const kernel::GatedRmsNorm& norm);

// Value heads for each key head.
inline int group_of(const kernel::GatedDelta& call) { return static_cast<int>(call.value_heads() / call.key_heads()); }

}  // namespace ferrule::cuda
