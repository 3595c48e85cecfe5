#pragma once

#include <algorithm>
#include <initializer_list>

#include "backend/cpu/kernels.h"
#include "backend/cpu/recurrent/chunk_matrices.h"
#include "backend/cpu/recurrent/recurrence.h"

// How the delta rule and the selective scan divide a call among threads.
namespace ferrule::cpu {

// A sequence that decodes gets step(sequence, heads). Any other is cut into `parts` ranges of heads, which each get
// chunks(sequence, heads, the workers, thread). The workers' scratch follows a SequenceList.
template <class Step, class Chunks>
void run_forward_tasks(const kernel::Recurrence& recurrence, int64_t heads, int64_t parts, const Team& team,
                       const Step& step, const Chunks& chunks) {
  auto sequences = team.buffers<SequenceList>(0, recurrence);
  sequences.fill(recurrence);
  const Team workers = team.after(bytes_of<SequenceList>(recurrence));
  const auto decodes = [](const Sequence& sequence) { return sequence.rows.size() == 1 && sequence.target != nullptr; };
  if (recurrence.states) {
    const int64_t shares = std::min<int64_t>(team.threads, heads);
    workers.for_each(sequences.size() * shares, [&](int64_t task, int) {
      if (const Sequence& own = sequences[task / shares]; decodes(own)) step(own, share(heads, shares, task % shares));
    });
    if (sequences.size() == recurrence.positions.cols) return;
  }
  workers.for_each(sequences.size() * parts, [&](int64_t task, int thread) {
    if (const Sequence& own = sequences[task / parts]; !decodes(own))
      chunks(own, share(heads, parts, task % parts), workers, thread);
  });
}

// What a backward call's tasks share. Each sequence has a row for the gradients of the heads' own parameters, so that
// they are added up in a fixed order.
struct BackwardBuffers {
  BackwardBuffers(Carver& carver, const kernel::Recurrence& recurrence, int64_t width)
      : sequences(carver, recurrence), sums(carver.take(DType::F32, recurrence.positions.cols, width)) {}

  SequenceList sequences;
  Tensor sums;
};

// Runs a Task for each group of heads of each sequence. `gradients` are [1, heads], or all absent.
template <class Task, class Call>
void run_backward_tasks(const Call& call, int64_t heads, int64_t groups, std::initializer_list<Tensor> gradients,
                        const Team& team) {
  const kernel::Recurrence& recurrence = call.forward.sequences;
  const int64_t width = heads * static_cast<int64_t>(gradients.size());
  auto shared = team.buffers<BackwardBuffers>(0, recurrence, width);
  shared.sequences.fill(recurrence);
  const Tensor sums = shared.sums.row_range(0, shared.sequences.size());
  clear(sums);
  const Team workers = team.after(bytes_of<BackwardBuffers>(recurrence, width));
  workers.for_each(sums.rows * groups, [&](int64_t task, int thread) {
    const int64_t sequence = task / groups;
    workers.buffers<Task>(thread, call).run(shared.sequences[sequence].rows, task % groups, sums.as<float>(sequence));
  });
  int64_t first = 0;
  for (const Tensor& gradient : gradients) {
    if (gradient) run(kernel::SumRows{sums.col_range(first, heads), gradient}, team);
    first += heads;
  }
}

}  // namespace ferrule::cpu
