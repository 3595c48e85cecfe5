#pragma once

#include "backend/cuda/recurrent/recurrent.h"

// The kernels of Mamba-2's selective scan, among which ssd.cpp chooses. SSD (state space duality) is the name of its
// chunked form.
namespace ferrule::cuda {

// Token by token in float32, for any type, size and alignment.
void enqueue_plain_ssd(Context& context, const kernel::SelectiveScan& call);
void enqueue_plain_ssd(Context& context, const kernel::SelectiveScanBackward& call);
size_t plain_ssd_bytes(const kernel::SelectiveScanBackward& call);

// The other kernels need 16-bit types, whole packs, states of this size, and heads of one of these two.
constexpr int kTunedStateDim = 128;
constexpr int kNarrowSsdHead = 64;
constexpr int kWideSsdHead = 80;

// For all sequences but those that have a state and only one row.
void enqueue_chunked_ssd(Context& context, const kernel::SelectiveScan& call);
void enqueue_chunked_ssd(Context& context, const kernel::SelectiveScanBackward& call);
size_t chunked_ssd_bytes(const kernel::SelectiveScan& call);
size_t chunked_ssd_bytes(const kernel::SelectiveScanBackward& call);

// For the sequences that have a state and only one row.
void enqueue_ssd_step(Context& context, const kernel::SelectiveScan& call);

// Heads for each group of b and c.
inline int group_of(const kernel::SelectiveScan& call) { return static_cast<int>(call.heads() / call.groups()); }

}  // namespace ferrule::cuda
