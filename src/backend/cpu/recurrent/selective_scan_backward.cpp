// The backward pass of the chunked form in ssd_chunk.h. A task takes one group of one sequence, with its heads. It
// computes each chunk's state again and then goes through the chunks in reverse. To bound the scratch memory it does so
// a segment at a time, from a checkpoint of the state at each segment's start.
//
// With D the gradient of the state after the chunk, and dB and dC summed over the heads:
//
//   dX     = writes * B D + mix' dout
//   dgrams = (the decay from token j to token i) (dout X')[i][j] step[j]
//   dC     = (from_start * dout) S' + dgrams B
//   dB     = (writes * X) D' + dgrams' C
//   next D = (the whole decay) D + C' (from_start * dout)
#include "backend/cpu/kernels.h"
#include "backend/cpu/recurrent/ssd_chunk.h"
#include "backend/cpu/recurrent/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/recurrent/selective_scan_backward.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// Adds to dgrams, and sets what mix gives to the gradients of the steps and of the log decays. Token t's decay is a
// factor of mix[i][j] for j < t <= i, so dlog_decays[t] sums over that block.
void mix_backward(const SsdChunk& chunk, const Tensor dmix, const Tensor dgrams, float* dsteps, float* dlog_decays) {
  const int64_t size = chunk.size();
  std::fill_n(dlog_decays, size, 0.0F);
  for (int64_t col = 0; col < size; col += kLanes) {
    const Floats steps = hn::LoadU(kFloats, &chunk.steps[col]);
    Floats below = zeros();
    for (int64_t t = size - 1; t >= col; --t) {
      const Floats decayed =
          hn::Mul(hn::Load(kFloats, dmix.as<float>(t) + col), hn::Load(kFloats, chunk.decays.as<float>(t) + col));
      below = hn::MulAdd(decayed, hn::Load(kFloats, chunk.grams.as<float>(t) + col), below);
      float* total = dgrams.as<float>(t) + col;
      hn::Store(hn::MulAdd(decayed, steps, hn::Load(kFloats, total)), kFloats, total);
      const auto is_earlier = hn::FirstN(kFloats, std::min(kLanes, t - col));
      dlog_decays[t] += sum_of(hn::IfThenElseZero(is_earlier, hn::Mul(below, steps)));
    }
    hn::StoreU(below, kFloats, dsteps + col);
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {
namespace {

HWY_EXPORT(mix_backward);

constexpr int64_t kSegmentTokens = 16 * kSsdChunk;

class BackwardTask {
 public:
  BackwardTask(Carver& carver, const kernel::SelectiveScanBackward& call)
      : call_(call), forward_(call.forward), members_(forward_.heads() / forward_.groups()), chunk_(carver, forward_) {
    const int64_t state_dim = forward_.state_dim;
    const int64_t width = forward_.head_dim();
    const int64_t chunks = ceil_div(std::min(forward_.x.rows, kSegmentTokens), kSsdChunk);
    checkpoints_ = take_matrix(carver, ceil_div(forward_.x.rows, kSegmentTokens) * members_ * state_dim, width);
    snapshots_ = as_operand(take_matrix(carver, chunks * members_ * state_dim, width), chunk_.pairs);
    dstates_ = take_matrix(carver, members_ * state_dim, width);
    dsnapshot_ = as_operand(take_matrix(carver, state_dim, width), chunk_.pairs);
    dout_ = as_operand(take_matrix(carver, kSsdChunk, width), chunk_.pairs);
    dmix_ = carver.take(DType::F32, kSsdChunk, kSsdChunk);
    dgrams_ = carver.take(DType::F32, kSsdChunk, kSsdChunk);
    for (Tensor* matrix : {&db_, &dc_, &dc_part_}) *matrix = take_matrix(carver, kSsdChunk, state_dim);
  }

  void run(Range rows, int64_t group, float* dvectors) {
    group_ = group;
    dvectors_ = dvectors;
    const int64_t segments = ceil_div(rows.size(), kSegmentTokens);
    const auto checkpoint = [&](int64_t segment) {
      return checkpoints_.row_range(segment * dstates_.rows, dstates_.rows);
    };
    clear(checkpoint(0));
    for (int64_t segment = 1; segment < segments; ++segment) {
      std::copy_n(checkpoint(segment - 1).as<float>(), dstates_.rows * dstates_.stride,
                  checkpoint(segment).as<float>());
      recompute(piece_of(rows, segment - 1, kSegmentTokens), checkpoint(segment), /*to_the_end=*/true);
    }
    clear(dstates_);
    for (int64_t segment = segments - 1; segment >= 0; --segment) {
      const Range own = piece_of(rows, segment, kSegmentTokens);
      recompute(own, checkpoint(segment), /*to_the_end=*/false);
      for (int64_t index = ceil_div(own.size(), kSsdChunk) - 1; index >= 0; --index) chunk_backward(own, index);
    }
  }

 private:
  static Range piece_of(Range rows, int64_t index, int64_t size) {
    return {rows.first + index * size, std::min(rows.end, rows.first + (index + 1) * size)};
  }
  Tensor state_at(const Tensor& states, int64_t slot) const {
    return states.row_range(slot * forward_.state_dim, forward_.state_dim);
  }

  // Takes the states through a segment, and keeps each chunk's S.
  void recompute(Range segment, const Tensor& states, bool to_the_end) {
    for (int64_t index = 0; index * kSsdChunk < segment.size(); ++index) {
      chunk_.load_group(forward_, piece_of(segment, index, kSsdChunk), group_, /*is_read=*/false);
      for (int64_t member = 0; member < members_; ++member) {
        chunk_.load_head(forward_, group_ * members_ + member);
        snapshot_and_scale(state_at(states, member), state_at(snapshots_, index * members_ + member),
                           chunk_.whole_decay);
        if (!to_the_end && chunk_.rows.end == segment.end) continue;
        const Range next = piece_of(segment, index + 1, kSsdChunk);
        const Tensor x = forward_.x.col_range(chunk_.head * forward_.head_dim(), forward_.head_dim());
        chunk_.add_writes(forward_, state_at(states, member), Lookahead(x.row_range(next.first, next.size())));
      }
    }
  }

  void chunk_backward(Range segment, int64_t index) {
    chunk_.load_group(forward_, piece_of(segment, index, kSsdChunk), group_, /*is_read=*/true);
    for (Tensor* matrix : {&dout_, &dmix_, &dgrams_, &db_, &dc_, &dc_part_}) matrix->rows = chunk_.size();
    dmix_.cols = dgrams_.cols = chunk_.size();
    for (const Tensor& total : {dgrams_, db_, dc_}) clear(total);
    for (int64_t member = 0; member < members_; ++member) {
      chunk_.load_head(forward_, group_ * members_ + member);
      head_backward(state_at(snapshots_, index * members_ + member), state_at(dstates_, member));
    }
    const Tensor dgrams = chunk_.mix;
    scale_rows(dgrams_, nullptr, dgrams);
    chunk_.gemm(dgrams, chunk_.b, dc_, true, Lookahead(chunk_.group_of(call_.dc)));
    chunk_.gemm(Transposed{dgrams}, chunk_.c, db_, true, Lookahead(chunk_.group_of(call_.db)));
    scale_rows(dc_, nullptr, chunk_.group_of(call_.dc));
    scale_rows(db_, nullptr, chunk_.group_of(call_.db));
  }

  // What the gradients of the steps and decays are made of, by token.
  struct StepTerms {
    std::array<float, kSsdChunk> dsteps;  // through mix
    std::array<float, kSsdChunk> through_mix;
    std::array<float, kSsdChunk> through_reads;
    std::array<float, kSsdChunk> dwrites;
    float through_state;
  };

  void head_backward(const Tensor& snapshot, const Tensor& dstate) const {
    const SsdChunk& chunk = chunk_;
    const Tensor x = chunk.head_of(forward_.x);
    StepTerms terms{};

    snapshot_and_scale(dstate, dsnapshot_, chunk.whole_decay);
    Lookahead now(chunk.head_of(call_.dout));
    for (const Tensor& region : {x, chunk.head_of(call_.dx), snapshot}) now.add(region);
    chunk.gemm(chunk.b, dsnapshot_, chunk.recalled, false, now);
    terms.through_state = dot_matrices(dstate, snapshot);
    dot_rows(x, chunk.recalled, terms.dwrites.data());
    scale_rows(chunk.head_of(call_.dout), nullptr, dout_);
    chunk.gemm(Transposed{chunk.mix}, dout_, chunk.mixed);
    add_reads(chunk.mixed, chunk.writes.data(), chunk.recalled, chunk.head_of(call_.dx));

    scale_rows(x, nullptr, chunk.operand);
    chunk.gemm(dout_, Transposed{chunk.operand}, dmix_);
    HWY_DYNAMIC_DISPATCH(mix_backward)(chunk, dmix_, dgrams_, terms.dsteps.data(), terms.through_mix.data());

    scale_rows(x, chunk.writes.data(), chunk.operand);
    chunk.gemm(chunk.operand, Transposed{dsnapshot_}, db_, true);
    scale_rows(dout_, chunk.from_start.data(), dout_);
    chunk.gemm(dout_, Transposed{snapshot}, dc_part_);
    dot_rows(chunk.c, dc_part_, terms.through_reads.data(), dc_);
    chunk.gemm(Transposed{chunk.c}, dout_, dstate, true);
    store_steps(terms);
  }

  // A token's decay scales the state, the earlier tokens' writes, and the reads from it on.
  void store_steps(const StepTerms& terms) const {
    const int64_t size = chunk_.size();
    const int64_t head = chunk_.head;
    const float rate = decay_rate(forward_, head);
    std::array<float, kSsdChunk + 1> later_reads{};
    for (int64_t i = size - 1; i >= 0; --i) later_reads[i] = later_reads[i + 1] + terms.through_reads[i];
    float earlier = terms.through_state;
    std::array<float, kSsdChunk> ddt{};
    float da_log = 0;
    float ddt_bias = 0;
    float dskip = 0;
    for (int64_t i = 0; i < size; ++i) {
      const float dlog_decay = earlier + terms.through_mix[i] + later_reads[i];
      earlier += terms.dwrites[i] * chunk_.writes[i];
      const float dstep = terms.dsteps[i] + terms.dwrites[i] * chunk_.to_end[i] - rate * dlog_decay;
      ddt[i] = dstep / (1 + std::exp(-step_input(forward_, chunk_.rows.first + i, head)));
      da_log -= dlog_decay * rate * chunk_.steps[i];
      ddt_bias += ddt[i];
      dskip += dmix_.as<float>(i)[i];
    }
    store_column(ddt.data(), call_.ddt.row_range(chunk_.rows.first, size).col_range(head, 1));
    dvectors_[head] += da_log;
    dvectors_[forward_.heads() + head] += ddt_bias;
    dvectors_[2 * forward_.heads() + head] += dskip;
  }

  const kernel::SelectiveScanBackward& call_;
  const kernel::SelectiveScan& forward_;
  int64_t members_;  // heads in a group
  SsdChunk chunk_;
  int64_t group_ = 0;
  float* dvectors_ = nullptr;
  Tensor checkpoints_;
  Tensor snapshots_;  // S as an operand, for each chunk of a segment and each head
  Tensor dstates_;
  Tensor dsnapshot_;
  Tensor dout_;  // an operand
  Tensor dmix_;
  Tensor dgrams_;  // summed over the heads, as are db_ and dc_
  Tensor db_;
  Tensor dc_;
  Tensor dc_part_;
};

}  // namespace

size_t scratch_bytes(const kernel::SelectiveScanBackward& call, int threads) {
  return bytes_of<BackwardBuffers>(call.forward.sequences, 3 * call.forward.heads()) +
         threads * bytes_of<BackwardTask>(call);
}

void run(const kernel::SelectiveScanBackward& call, const Team& team) {
  run_backward_tasks<BackwardTask>(call, call.forward.heads(), call.forward.groups(),
                                   {call.da_log, call.ddt_bias, call.dskip}, team);
}

}  // namespace ferrule::cpu
#endif
