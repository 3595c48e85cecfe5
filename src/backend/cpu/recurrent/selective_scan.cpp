// The selective scan's forward pass. A sequence with one new token takes a step on its state where that lies. Longer
// ones go in chunks, which start at fixed positions: a prompt cut at a cache block's edge gives the same bits as uncut.
#include "backend/cpu/kernels.h"
#include "backend/cpu/recurrent/ssd_chunk.h"
#include "backend/cpu/recurrent/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/recurrent/selective_scan.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

void weigh_chunk(SsdChunk& chunk, float rate, float skip) {
  const int64_t size = chunk.size();
  // While token i is at hand, these are the decays from the earlier tokens to it.
  chunk.to_end.fill(0);
  float from_start = 1;
  for (int64_t i = 0; i < size; ++i) {
    const float decay = std::exp(-rate * chunk.steps[i]);
    from_start = from_start * decay < kLeastDecay ? 0 : from_start * decay;
    chunk.from_start[i] = from_start;
    for (int64_t col = 0; col < size; col += kLanes) {
      const auto is_own = hn::Eq(hn::Iota(kFloats, col), splat(static_cast<float>(i)));
      Floats decays = hn::Mul(hn::LoadU(kFloats, &chunk.to_end[col]), splat(decay));
      decays = hn::IfThenElse(is_own, splat(1), hn::IfThenZeroElse(hn::Lt(decays, splat(kLeastDecay)), decays));
      hn::StoreU(decays, kFloats, &chunk.to_end[col]);
      if (!chunk.has_reads) continue;
      hn::Store(decays, kFloats, chunk.decays.as<float>(i) + col);
      const Floats mix =
          hn::MulAdd(hn::Mul(decays, hn::LoadU(kFloats, &chunk.steps[col])),
                     hn::Load(kFloats, chunk.grams.as<float>(i) + col), hn::IfThenElseZero(is_own, splat(skip)));
      store_vector(mix, chunk.mix.address(i, col), chunk.mix.dtype);
    }
  }
  for (int64_t i = 0; i < size; ++i) chunk.writes[i] = chunk.steps[i] * chunk.to_end[i];
  chunk.whole_decay = from_start;
}

struct Step {
  const float* b;  // times the step
  const float* c;
  Row x;
  Row out;
  float decay;
  float skip;
  int64_t state_dim;
  const float* source;
  int64_t source_step;
  float* target;
};

// Takes some columns of the state through the step. Only a single vector may reach past their end.
template <int kVectors>
HWY_INLINE void step_columns(const Step step, int64_t col) {
  constexpr int64_t kRowsAhead = 16;
  const int64_t width = step.x.size();
  const Floats decay = splat(step.decay);
  Floats x[kVectors];
  Floats outs[kVectors];
  HWY_UNROLL(4)
  for (int i = 0; i < kVectors; ++i) {
    x[i] = step.x.load(col + i * kLanes);
    outs[i] = hn::Mul(x[i], splat(step.skip));
  }
  for (int64_t row = 0; row < step.state_dim; ++row) {
    const Floats b = splat(step.b[row]);
    const Floats c = splat(step.c[row]);
    const float* source = step.source + row * step.source_step + col;
    float* target = step.target + row * width + col;
    HWY_UNROLL(4)
    for (size_t byte = 0; byte < kVectors * sizeof(Floats); byte += Carver::kCacheLineBytes)
      prefetch(reinterpret_cast<const std::byte*>(source + kRowsAhead * step.source_step) + byte);
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) {
      const Floats past =
          kVectors == 1 ? hn::LoadN(kFloats, source, width - col) : hn::LoadU(kFloats, source + i * kLanes);
      const Floats next = hn::MulAdd(b, x[i], hn::Mul(past, decay));
      outs[i] = hn::MulAdd(c, next, outs[i]);
      if constexpr (kVectors == 1) {
        hn::StoreN(next, kFloats, target, width - col);
      } else {
        hn::StoreU(next, kFloats, target + i * kLanes);
      }
    }
  }
  HWY_UNROLL(4)
  for (int i = 0; i < kVectors; ++i) step.out.store(col + i * kLanes, outs[i]);
}

void step_head(const kernel::SelectiveScan& call, const Sequence& sequence, int64_t head) {
  static constexpr std::array<float, kernel::kMaxScanHeadDim> kZeros{};
  const int64_t row = sequence.rows.first;
  const int64_t width = call.head_dim();
  const int64_t key_col = head / (call.heads() / call.groups()) * call.state_dim;
  const float size = softplus(step_input(call, row, head));
  HWY_ALIGN std::array<float, kernel::kMaxScanStateDim> b;
  HWY_ALIGN std::array<float, kernel::kMaxScanStateDim> c;
  for (int64_t i = 0; i < call.state_dim; i += kLanes) {
    hn::Store(hn::Mul(Row(call.b, row, key_col, call.state_dim).load(i), splat(size)), kFloats, &b[i]);
    hn::Store(Row(call.c, row, key_col, call.state_dim).load(i), kFloats, &c[i]);
  }
  const int64_t offset = head * call.state_dim * width;
  const bool fresh = sequence.source == nullptr;
  const Step step = {b.data(),
                     c.data(),
                     Row(call.x, row, head * width, width),
                     Row(call.out, row, head * width, width),
                     hn::GetLane(exp_or_nan(splat(-decay_rate(call, head) * size))),
                     call.skip.as<float>()[head],
                     call.state_dim,
                     fresh ? kZeros.data() : sequence.source + offset,
                     fresh ? 0 : width,
                     sequence.target + offset};
  constexpr int kWidest = 4;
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

HWY_EXPORT(weigh_chunk);
HWY_EXPORT(step_head);

static_assert(kernel::kCacheBlockTokens % kSsdChunk == 0);

// The heads of a group share some work, so a task takes several: as many as keep their states in the cache.
constexpr int64_t kMostHeads = 8;

struct ForwardBuffers {
  ForwardBuffers(Carver& carver, const kernel::SelectiveScan& call)
      : chunk(carver, call),
        states(take_matrix(carver, kMostHeads * call.state_dim, call.head_dim())),
        snapshot(as_operand(take_matrix(carver, call.state_dim, call.head_dim()), chunk.pairs)) {}

  SsdChunk chunk;
  Tensor states;
  Tensor snapshot;
};

// `heads` are of one group.
void run_chunks(const kernel::SelectiveScan& call, const Sequence& sequence, Range heads, ForwardBuffers buffers) {
  const int64_t group = heads.first / (call.heads() / call.groups());
  const Tensor states = buffers.states.row_range(0, heads.size() * call.state_dim);
  const int64_t offset = heads.first * call.state_dim * call.head_dim();
  read_state(sequence.source != nullptr ? sequence.source + offset : nullptr, states);
  SsdChunk& chunk = buffers.chunk;
  const int64_t last = sequence.rows.end;
  for (int64_t first = sequence.rows.first, end = first - sequence.position % kSsdChunk; first < last; first = end) {
    end = std::min(last, end + kSsdChunk);
    chunk.load_group(call, {first, end}, group, /*is_read=*/true);
    for (int64_t head = heads.first; head < heads.end; ++head) {
      const Tensor state = states.row_range((head - heads.first) * call.state_dim, call.state_dim);
      chunk.load_head(call, head);
      snapshot_and_scale(state, buffers.snapshot, chunk.whole_decay);
      Lookahead now(chunk.head_of(call.x));
      now.add(chunk.head_of(call.out));
      chunk.gemm(chunk.c, buffers.snapshot, chunk.recalled, false, now);
      scale_rows(chunk.head_of(call.x), nullptr, chunk.operand);
      chunk.gemm(chunk.mix, chunk.operand, chunk.mixed);
      add_reads(chunk.mixed, chunk.from_start.data(), chunk.recalled, chunk.head_of(call.out));
      Lookahead next;
      for (const Tensor& keys : {call.b, call.c}) {
        if (head + 1 == heads.end)
          next.add(keys.row_range(end, std::min(kSsdChunk, last - end)).col_range(group * chunk.b.cols, chunk.b.cols));
      }
      if (end < last || sequence.target != nullptr) chunk.add_writes(call, state, next);
    }
  }
  if (sequence.target != nullptr) write_state(states, sequence.target + offset);
}

}  // namespace

SsdChunk::SsdChunk(Carver& carver, const kernel::SelectiveScan& call)
    : pairs(multiplies_pairs(call.x.dtype)),
      gemm(carver, std::max({call.state_dim, call.head_dim(), kSsdChunk})),
      b(as_operand(take_matrix(carver, kSsdChunk, call.state_dim), pairs)),
      c(as_operand(take_matrix(carver, kSsdChunk, call.state_dim), pairs)),
      grams(carver.take(DType::F32, kSsdChunk, kSsdChunk)),
      decays(carver.take(DType::F32, kSsdChunk, kSsdChunk)),
      mix(as_operand(carver.take(DType::F32, kSsdChunk, kSsdChunk), pairs)),
      operand(as_operand(take_matrix(carver, kSsdChunk, call.head_dim()), pairs)),
      recalled(take_matrix(carver, kSsdChunk, call.head_dim())),
      mixed(take_matrix(carver, kSsdChunk, call.head_dim())) {}

void SsdChunk::load_group(const kernel::SelectiveScan& call, Range chunk_rows, int64_t group_index, bool is_read) {
  rows = chunk_rows;
  group = group_index;
  has_reads = is_read;
  for (Tensor* matrix : {&b, &c, &grams, &decays, &mix, &operand, &recalled, &mixed}) matrix->rows = size();
  grams.cols = decays.cols = mix.cols = size();
  scale_rows(group_of(call.b), nullptr, b);
  if (!is_read) return;
  scale_rows(group_of(call.c), nullptr, c);
  gemm(c, Transposed{b}, grams);
}

void SsdChunk::load_head(const kernel::SelectiveScan& call, int64_t head_index) {
  head = head_index;
  steps.fill(0);
  for (int64_t i = 0; i < size(); ++i) steps[i] = softplus(step_input(call, rows.first + i, head));
  HWY_DYNAMIC_DISPATCH(weigh_chunk)(*this, decay_rate(call, head), call.skip.as<float>()[head]);
}

void SsdChunk::add_writes(const kernel::SelectiveScan& call, const Tensor& state, const Lookahead& ahead) const {
  scale_rows(head_of(call.x), writes.data(), operand);
  gemm(Transposed{b}, operand, state, true, ahead);
}

size_t scratch_bytes(const kernel::SelectiveScan& call, int threads) {
  return bytes_of<SequenceList>(call.sequences) + threads * bytes_of<ForwardBuffers>(call);
}

void run(const kernel::SelectiveScan& call, const Team& team) {
  const int64_t group_size = call.heads() / call.groups();
  const int64_t cuts =
      std::clamp(ceil_div(int64_t{2} * team.threads, call.groups()), ceil_div(group_size, kMostHeads), group_size);
  run_forward_tasks(
      call.sequences, call.heads(), call.groups() * cuts, team,
      [&](const Sequence& sequence, Range heads) {
        for (int64_t head = heads.first; head < heads.end; ++head)
          HWY_DYNAMIC_DISPATCH(step_head)(call, sequence, head);
      },
      [&](const Sequence& sequence, Range heads, const Team& workers, int thread) {
        run_chunks(call, sequence, heads, workers.buffers<ForwardBuffers>(thread, call));
      });
}

}  // namespace ferrule::cpu
#endif
