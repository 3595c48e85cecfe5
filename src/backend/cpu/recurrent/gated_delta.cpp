// The gated delta rule's forward pass. A sequence with one new token takes a step on its state where that lies. Longer
// ones go in chunks, which start at fixed positions: a prompt cut at a cache block's edge gives the same bits as uncut.
#include "backend/cpu/kernels.h"
#include "backend/cpu/recurrent/delta_chunk.h"
#include "backend/cpu/recurrent/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/recurrent/gated_delta.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/matmul/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using Head = std::array<float, kernel::kMaxDeltaHeadDim>;

HWY_INLINE void normalize(const Row x, float factor, Head& out) {
  const Floats scale = splat(factor / std::sqrt(dot(x, x) + kernel::kDeltaNormEps));
  for (int64_t i = 0; i < x.size(); i += kLanes) hn::Store(hn::Mul(x.load(i), scale), kFloats, &out[i]);
}

struct Step {
  const float* q;
  const float* k;
  Row v;
  Row out;
  float decay;
  float beta;
  int64_t key_dim;
  const float* source;
  int64_t source_step;
  float* target;
  int64_t next_head;  // from the source to the state that this thread reads next, or 0
};

// Takes some columns of the state through the step. Only a single vector may reach past their end.
template <int kVectors>
HWY_INLINE void step_columns(const Step step, int64_t col) {
  const int64_t width = step.v.size();
  const auto load = [&](int64_t row, int i) HWY_ATTR {
    const float* source = step.source + row * step.source_step + col + i * kLanes;
    return kVectors == 1 ? hn::LoadN(kFloats, source, width - col) : hn::LoadU(kFloats, source);
  };
  const Floats decay = splat(step.decay);
  Floats writes[kVectors];
  Floats outs[kVectors];
  HWY_UNROLL(8)
  for (int i = 0; i < kVectors; ++i) writes[i] = outs[i] = zeros();
  for (int64_t row = 0; row < step.key_dim; ++row) {
    const Floats k = splat(step.k[row]);
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors; ++i) writes[i] = hn::MulAdd(k, load(row, i), writes[i]);
  }
  HWY_UNROLL(8)
  for (int i = 0; i < kVectors; ++i) {
    writes[i] = hn::Mul(hn::NegMulAdd(writes[i], decay, step.v.load(col + i * kLanes)), splat(step.beta));
  }
  for (int64_t row = 0; row < step.key_dim; ++row) {
    const Floats k = splat(step.k[row]);
    const Floats q = splat(step.q[row]);
    float* target = step.target + row * width + col;
    // This pass finds the state in the cache, so the next one can come from memory meanwhile.
    const auto* next_head =
        reinterpret_cast<const std::byte*>(step.source + step.next_head + row * step.source_step + col);
    HWY_UNROLL(8)
    for (size_t byte = 0; byte < kVectors * sizeof(Floats); byte += Carver::kCacheLineBytes) prefetch(next_head + byte);
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors; ++i) {
      const Floats next = hn::MulAdd(k, writes[i], hn::Mul(load(row, i), decay));
      outs[i] = hn::MulAdd(q, next, outs[i]);
      if constexpr (kVectors == 1) {
        hn::StoreN(next, kFloats, target, width - col);
      } else {
        hn::StoreU(next, kFloats, target + i * kLanes);
      }
    }
  }
  HWY_UNROLL(8)
  for (int i = 0; i < kVectors; ++i) step.out.store(col + i * kLanes, outs[i]);
}

void step_head(const kernel::GatedDelta& call, const Sequence& sequence, int64_t head, bool is_last) {
  static constexpr Head kZeros{};
  const int64_t row = sequence.rows.first;
  const int64_t width = call.value_dim();
  const int64_t key_col = head / (call.value_heads() / call.key_heads()) * call.key_dim;
  HWY_ALIGN Head q;
  HWY_ALIGN Head k;
  normalize(Row(call.q, row, key_col, call.key_dim), 1 / std::sqrt(static_cast<float>(call.key_dim)), q);
  normalize(Row(call.k, row, key_col, call.key_dim), 1, k);
  const DeltaGates gates(call, row, head, decay_rate(call, head));
  const int64_t offset = head * call.key_dim * width;
  const bool fresh = sequence.source == nullptr;
  const Step step = {q.data(),
                     k.data(),
                     Row(call.v, row, head * width, width),
                     Row(call.out, row, head * width, width),
                     hn::GetLane(exp_or_nan(splat(gates.log_decay))),
                     gates.beta,
                     call.key_dim,
                     fresh ? kZeros.data() : sequence.source + offset,
                     fresh ? 0 : width,
                     sequence.target + offset,
                     fresh || is_last ? 0 : call.key_dim * width};
  constexpr int kWidest = kHas32Registers ? 8 : 4;
  int64_t col = 0;
  for (; col + kWidest * kLanes <= width; col += kWidest * kLanes) step_columns<kWidest>(step, col);
  for (; col < width; col += kLanes) step_columns<1>(step, col);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {
namespace {

HWY_EXPORT(step_head);

static_assert(kernel::kCacheBlockTokens % kDeltaChunk == 0);

struct ForwardBuffers {
  ForwardBuffers(Carver& carver, const kernel::GatedDelta& call)
      : chunk(carver, call),
        states(take_matrix(carver, call.value_heads() / call.key_heads() * call.key_dim, call.value_dim())),
        snapshot(as_operand(take_matrix(carver, call.key_dim, call.value_dim()), chunk.pairs)),
        residuals(take_matrix(carver, kDeltaChunk, call.value_dim())) {}

  DeltaChunk chunk;
  Tensor states;
  Tensor snapshot;
  Tensor residuals;
};

// `heads` are value heads of one key head.
void run_chunks(const kernel::GatedDelta& call, const Sequence& sequence, Range heads, ForwardBuffers buffers) {
  const int64_t key_head = heads.first / (call.value_heads() / call.key_heads());
  const int64_t width = call.value_dim();
  const Tensor states = buffers.states.row_range(0, heads.size() * call.key_dim);
  const int64_t offset = heads.first * call.key_dim * width;
  read_state(sequence.source != nullptr ? sequence.source + offset : nullptr, states);
  DeltaChunk& chunk = buffers.chunk;
  const int64_t last = sequence.rows.end;
  for (int64_t first = sequence.rows.first, end = first - sequence.position % kDeltaChunk; first < last; first = end) {
    end = std::min(last, end + kDeltaChunk);
    chunk.load_keys(call, {first, end}, key_head, /*with_queries=*/true);
    for (int64_t head = heads.first; head < heads.end; ++head) {
      const Tensor state = states.row_range((head - heads.first) * call.key_dim, call.key_dim);
      chunk.load_gates(call, head);
      Lookahead now(chunk.head_of(call.v));
      now.add(chunk.head_of(call.out));
      chunk.solve(call, state, buffers.snapshot, buffers.residuals, now);
      chunk.store_output(call);
      Lookahead next;
      for (const Tensor& x : {call.q, call.k}) {
        next.add(x.row_range(end, std::min(kDeltaChunk, last - end)).col_range(key_head * call.key_dim, call.key_dim));
      }
      if (end < last || sequence.target != nullptr) chunk.add_writes(state, next);
    }
  }
  if (sequence.target != nullptr) write_state(states, sequence.target + offset);
}

}  // namespace

size_t scratch_bytes(const kernel::GatedDelta& call, int threads) {
  return bytes_of<SequenceList>(call.sequences) + threads * bytes_of<ForwardBuffers>(call);
}

void run(const kernel::GatedDelta& call, const Team& team) {
  // The value heads of a key head share some work, so they go together unless threads would be idle.
  const int64_t parts = call.key_heads() >= 2 * team.threads ? call.key_heads() : call.value_heads();
  run_forward_tasks(
      call.sequences, call.value_heads(), parts, team,
      [&](const Sequence& sequence, Range heads) {
        for (int64_t head = heads.first; head < heads.end; ++head)
          HWY_DYNAMIC_DISPATCH(step_head)(call, sequence, head, head + 1 == heads.end);
      },
      [&](const Sequence& sequence, Range heads, const Team& workers, int thread) {
        run_chunks(call, sequence, heads, workers.buffers<ForwardBuffers>(thread, call));
      });
}

}  // namespace ferrule::cpu
#endif
