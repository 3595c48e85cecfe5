// The backward pass of the chunked form in delta_chunk.h. A task takes one key head of one sequence, with its value
// heads. It computes each chunk's state again and then goes through the chunks in reverse. To bound the scratch memory
// it does so a segment at a time, from a checkpoint of the state at each segment's start.
//
// With G = [dV; dout], and D the gradient of the state after the chunk:
//
//   dW     = mix' G + the decay to the end * K D, which back substitution solves together with dV = (beta / |k|) * dW
//   dmix   = G W'
//   dX     = (read_scales * G) S' + dgrams K, and dK gains dgrams' X + (the decay to the end * W) D'
//   next D = (the whole decay) D + X' (read_scales * G)
#include "backend/cpu/kernels.h"
#include "backend/cpu/recurrent/delta_chunk.h"
#include "backend/cpu/recurrent/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/recurrent/gated_delta_backward.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// Adds to dgrams. Token t's decay is a factor of mix[i][j] for j < t <= i, so dlog_decays[t] sums over that block. The
// usual difference of row sums and column sums would leave only rounding errors where the decay is strong.
void mix_backward(const DeltaChunk& chunk, const Tensor dmix, const Tensor dgrams, float* dlog_decays) {
  const int64_t size = chunk.size();
  std::fill_n(dlog_decays, size, 0.0F);
  for (int64_t col = 0; col < size; col += kLanes) {
    Floats below = zeros();
    for (int64_t t = size - 1; t >= col; --t) {
      for (const int64_t row : {t, size + t}) {
        const Floats gradient = hn::Load(kFloats, dmix.as<float>(row) + col);
        below = hn::MulAdd(gradient, hn::Load(kFloats, chunk.mix.as<float>(row) + col), below);
        float* total = dgrams.as<float>(row) + col;
        const Floats weights = hn::Load(kFloats, chunk.weights.as<float>(row) + col);
        hn::Store(hn::MulAdd(gradient, weights, hn::Load(kFloats, total)), kFloats, total);
      }
      dlog_decays[t] += sum_of(hn::IfThenElseZero(hn::FirstN(kFloats, std::min(kLanes, t - col)), below));
    }
  }
}

// dx treats the norms as constants. Their own gradient takes away its part along x.
void store_through_norm(const Tensor x, const Tensor dx, const Tensor out) {
  for (int64_t row = 0; row < x.rows; ++row) {
    const Row input(x, row);
    const Row gradient(dx, row);
    const Row target(out, row);
    const Floats along = splat(dot(input, gradient) / (dot(input, input) + kernel::kDeltaNormEps));
    for (int64_t col = 0; col < x.cols; col += kLanes) {
      target.store(col, hn::NegMulAdd(input.load(col), along, gradient.load(col)));
    }
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {
namespace {

HWY_EXPORT(mix_backward);
HWY_EXPORT(store_through_norm);

constexpr int64_t kSegmentTokens = 16 * kDeltaChunk;

class BackwardTask {
 public:
  BackwardTask(Carver& carver, const kernel::GatedDeltaBackward& call)
      : call_(call),
        forward_(call.forward),
        group_(forward_.value_heads() / forward_.key_heads()),
        chunk_(carver, forward_) {
    const int64_t key_dim = forward_.key_dim;
    const int64_t width = forward_.value_dim();
    const int64_t chunks = ceil_div(std::min(forward_.q.rows, kSegmentTokens), kDeltaChunk);
    checkpoints_ = take_matrix(carver, ceil_div(forward_.q.rows, kSegmentTokens) * group_ * key_dim, width);
    snapshots_ = as_operand(take_matrix(carver, chunks * group_ * key_dim, width), chunk_.pairs);
    residuals_ = take_matrix(carver, chunks * group_ * kDeltaChunk, width);
    dstates_ = take_matrix(carver, group_ * key_dim, width);
    dsnapshot_ = as_operand(take_matrix(carver, key_dim, width), chunk_.pairs);
    dwrites_ = take_matrix(carver, kDeltaChunk, width);
    g_ = as_operand(take_matrix(carver, 2 * kDeltaChunk, width), chunk_.pairs);
    dmix_ = carver.take(DType::F32, 2 * kDeltaChunk, kDeltaChunk);
    dgrams_ = carver.take(DType::F32, 2 * kDeltaChunk, kDeltaChunk);
    dx_ = take_matrix(carver, 2 * kDeltaChunk, key_dim);
    dx_part_ = take_matrix(carver, 2 * kDeltaChunk, key_dim);
  }

  void run(Range rows, int64_t key_head, float* dgates) {
    key_head_ = key_head;
    dgates_ = dgates;
    const int64_t segments = ceil_div(rows.size(), kSegmentTokens);
    const auto segment_rows = [&](int64_t segment) {
      const int64_t first = rows.first + segment * kSegmentTokens;
      return Range{first, std::min(rows.end, first + kSegmentTokens)};
    };
    const auto checkpoint = [&](int64_t segment) {
      return checkpoints_.row_range(segment * dstates_.rows, dstates_.rows);
    };
    clear(checkpoint(0));
    for (int64_t segment = 1; segment < segments; ++segment) {
      std::copy_n(checkpoint(segment - 1).as<float>(), dstates_.rows * dstates_.stride,
                  checkpoint(segment).as<float>());
      recompute(segment_rows(segment - 1), checkpoint(segment), /*to_the_end=*/true);
    }
    clear(dstates_);
    for (int64_t segment = segments - 1; segment >= 0; --segment) {
      const Range own = segment_rows(segment);
      recompute(own, checkpoint(segment), /*to_the_end=*/false);
      for (int64_t index = ceil_div(own.size(), kDeltaChunk) - 1; index >= 0; --index) chunk_backward(own, index);
    }
  }

 private:
  static Range chunk_rows(Range segment, int64_t index) {
    return {segment.first + index * kDeltaChunk, std::min(segment.end, segment.first + (index + 1) * kDeltaChunk)};
  }
  Tensor state_at(const Tensor& states, int64_t slot) const {
    return states.row_range(slot * forward_.key_dim, forward_.key_dim);
  }
  Tensor residuals_at(int64_t slot) const { return residuals_.row_range(slot * kDeltaChunk, chunk_.size()); }
  Tensor key_head_of(const Tensor& tensor, Range rows) const {
    return tensor.row_range(rows.first, rows.size()).col_range(key_head_ * forward_.key_dim, forward_.key_dim);
  }

  // Takes the states through a segment, and keeps each chunk's S and R.
  void recompute(Range segment, const Tensor& states, bool to_the_end) {
    for (int64_t index = 0; index * kDeltaChunk < segment.size(); ++index) {
      chunk_.load_keys(forward_, chunk_rows(segment, index), key_head_, /*with_queries=*/false);
      for (int64_t member = 0; member < group_; ++member) {
        const int64_t slot = index * group_ + member;
        chunk_.load_gates(forward_, key_head_ * group_ + member);
        chunk_.solve(forward_, state_at(states, member), state_at(snapshots_, slot), residuals_at(slot),
                     Lookahead(chunk_.head_of(forward_.v)));
        if (!to_the_end && chunk_.rows.end == segment.end) continue;
        chunk_.add_writes(state_at(states, member), Lookahead(key_head_of(forward_.k, chunk_rows(segment, index + 1))));
      }
    }
  }

  void chunk_backward(Range segment, int64_t index) {
    chunk_.load_keys(forward_, chunk_rows(segment, index), key_head_, /*with_queries=*/true);
    const int64_t size = chunk_.size();
    g_.rows = dmix_.rows = dgrams_.rows = dx_.rows = dx_part_.rows = 2 * size;
    dwrites_.rows = dmix_.cols = dgrams_.cols = size;
    clear(dgrams_);
    clear(dx_);
    Lookahead next;
    for (const Tensor& x : {forward_.q, forward_.k}) {
      if (index > 0) next.add(key_head_of(x, chunk_rows(segment, index - 1)));
    }
    for (const Tensor& dx : {call_.dq, call_.dk}) next.add(key_head_of(dx, chunk_.rows));
    for (int64_t member = 0; member < group_; ++member) {
      chunk_.load_gates(forward_, key_head_ * group_ + member);
      head_backward(index * group_ + member, state_at(dstates_, member), next);
    }
    const Tensor dkeys = dx_.row_range(0, size);
    scale_rows(dgrams_, nullptr, chunk_.square_operand);
    chunk_.gemm(chunk_.square_operand, chunk_.keys(), dx_, true);
    chunk_.gemm(Transposed{chunk_.square_operand}, chunk_.x, dkeys, true);
    HWY_DYNAMIC_DISPATCH(store_through_norm)(chunk_.keys(), dkeys, key_head_of(call_.dk, chunk_.rows));
    HWY_DYNAMIC_DISPATCH(store_through_norm)(chunk_.x.row_range(size, size), dx_.row_range(size, size),
                                             key_head_of(call_.dq, chunk_.rows));
  }

  // What the gates' gradients are made of, by token.
  struct GateTerms {
    std::array<float, kDeltaChunk> dstrengths;
    std::array<float, kDeltaChunk> through_mix;
    std::array<float, 2 * kDeltaChunk> through_reads;
    std::array<float, kDeltaChunk> through_writes;
    float through_state;
  };

  void head_backward(int64_t slot, const Tensor& dstate, const Lookahead& next) const {
    const DeltaChunk& chunk = chunk_;
    const int64_t size = chunk.size();
    const Tensor snapshot = state_at(snapshots_, slot);
    const Tensor residuals = residuals_at(slot);
    const Tensor dout = g_.row_range(size, size);
    const Tensor dv = chunk.mixed;
    GateTerms terms{};

    snapshot_and_scale(dstate, dsnapshot_, chunk.whole_decay);
    Lookahead now(chunk.head_of(call_.dout));
    now.add(chunk.head_of(call_.dv));
    now.add(residuals);
    now.add(snapshot);
    chunk.gemm(chunk.keys(), dsnapshot_, dwrites_, false, now);
    terms.through_state = dot_matrices(dstate, snapshot);
    scale_rows(dwrites_, chunk.to_end.data(), dwrites_);
    const Tensor query_mix = chunk.square_operand.row_range(0, size);
    scale_rows(chunk.mix.row_range(size, size), nullptr, query_mix);
    scale_rows(chunk.head_of(call_.dout), nullptr, dout);
    chunk.gemm(Transposed{query_mix}, dout, dwrites_, true);
    chunk.substitute(dwrites_, dv, /*transposed=*/true);
    scale_rows(dv, nullptr, chunk.head_of(call_.dv));
    dot_rows(dwrites_, residuals, terms.dstrengths.data());

    scale_rows(dv, nullptr, g_);
    scale_rows(residuals, chunk.strengths.data(), chunk.value_operand);
    chunk.gemm(g_, Transposed{chunk.value_operand}, dmix_);
    HWY_DYNAMIC_DISPATCH(mix_backward)(chunk, dmix_, dgrams_, terms.through_mix.data());

    std::array<float, kDeltaChunk> lasting{};
    for (int64_t i = 0; i < size; ++i) lasting[i] = chunk.strengths[i] * chunk.to_end[i];
    scale_rows(residuals, lasting.data(), chunk.value_operand);
    chunk.gemm(chunk.value_operand, Transposed{dsnapshot_}, dx_part_.row_range(0, size));
    dot_rows(chunk.keys(), dx_part_, terms.through_writes.data(), dx_);

    scale_rows(dv, chunk.read_scales.data(), g_);
    scale_rows(dout, &chunk.read_scales[size], dout);
    chunk.gemm(g_, Transposed{snapshot}, dx_part_);
    dot_rows(chunk.x, dx_part_, terms.through_reads.data(), dx_);
    chunk.gemm(Transposed{chunk.x}, g_, dstate, true, next);
    store_gates(terms);
  }

  // A token's decay scales the state, the earlier tokens' writes, and the reads from it on.
  void store_gates(const GateTerms& terms) const {
    const int64_t size = chunk_.size();
    const int64_t head = chunk_.value_head;
    const float rate = decay_rate(forward_, head);
    std::array<float, kDeltaChunk + 1> later_reads{};
    for (int64_t i = size - 1; i >= 0; --i) {
      later_reads[i] = later_reads[i + 1] + terms.through_reads[i] + terms.through_reads[size + i];
    }
    float earlier = terms.through_state;
    std::array<float, kDeltaChunk> da{};
    std::array<float, kDeltaChunk> db{};
    float da_log = 0;
    float ddt_bias = 0;
    for (int64_t i = 0; i < size; ++i) {
      const DeltaGates& gates = chunk_.gates[i];
      const float dlog_decay = earlier + terms.through_mix[i] + later_reads[i];
      earlier += terms.through_writes[i];
      da[i] = -rate * dlog_decay / (1 + std::exp(-gates.step_input));
      db[i] = terms.dstrengths[i] * chunk_.strengths[i] * (1 - gates.beta);
      da_log += dlog_decay * gates.log_decay;
      ddt_bias += da[i];
    }
    store_column(da.data(), call_.da.row_range(chunk_.rows.first, size).col_range(head, 1));
    store_column(db.data(), call_.db.row_range(chunk_.rows.first, size).col_range(head, 1));
    dgates_[head] += da_log;
    dgates_[forward_.value_heads() + head] += ddt_bias;
  }

  const kernel::GatedDeltaBackward& call_;
  const kernel::GatedDelta& forward_;
  int64_t group_;  // value heads to a key head
  DeltaChunk chunk_;
  int64_t key_head_ = 0;
  float* dgates_ = nullptr;
  Tensor checkpoints_;
  Tensor snapshots_;  // S as an operand, for each chunk of a segment and each value head
  Tensor residuals_;  // R, likewise
  Tensor dstates_;
  Tensor dsnapshot_;
  Tensor dwrites_;
  Tensor g_;
  Tensor dmix_;
  Tensor dgrams_;  // summed over the value heads, as is dx_
  Tensor dx_;
  Tensor dx_part_;
};

}  // namespace

size_t scratch_bytes(const kernel::GatedDeltaBackward& call, int threads) {
  return bytes_of<BackwardBuffers>(call.forward.sequences, 2 * call.forward.value_heads()) +
         threads * bytes_of<BackwardTask>(call);
}

void run(const kernel::GatedDeltaBackward& call, const Team& team) {
  run_backward_tasks<BackwardTask>(call, call.forward.value_heads(), call.forward.key_heads(),
                                   {call.da_log, call.ddt_bias}, team);
}

}  // namespace ferrule::cpu
#endif
