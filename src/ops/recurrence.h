#pragma once

#include "ops/batch.h"
#include "ops/context.h"
#include "ops/shapes.h"

// What the ops of mixers with a recurrent state share.
namespace ferrule::ops {

// Calls visit(first row, sequences) for each run of rows that one kernel call takes. `state` is an index among the
// model's states.
template <class Visit>
void for_each_group(const Batch& batch, size_t state, int64_t state_size, const Visit& visit) {
  if (batch.paged == nullptr) {
    visit(0, kernel::Recurrence{batch.positions});
    return;
  }
  const Tensor& states = batch.paged->caches[state];
  check_shape("a layer's recurrent state", states, DType::F32, states.rows, state_size);
  for (const PagedLayout::Group& group : batch.paged->groups) {
    visit(group.first_row,
          kernel::Recurrence{batch.positions.col_range(group.first_row, group.rows), states, group.offsets,
                             group.state_sources, group.state_targets, group.max_queries});
  }
}

// Launches a convolution over all rows of the batch. The result is the call that a backward step repeats.
inline kernel::CausalConv convolve(Context& context, const kernel::CausalConv& whole, const Batch& batch,
                                   size_t state) {
  kernel::CausalConv call = whole;
  for_each_group(batch, state, (whole.taps() - 1) * whole.x.cols,
                 [&](int64_t first, const kernel::Recurrence& sequences) {
                   call.sequences = sequences;
                   call.x = whole.x.row_range(first, sequences.positions.cols);
                   call.y = whole.y.row_range(first, sequences.positions.cols);
                   context.launch(call);
                 });
  return call;
}

}  // namespace ferrule::ops
