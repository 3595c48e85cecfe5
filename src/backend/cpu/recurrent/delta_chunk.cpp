#include "backend/cpu/recurrent/delta_chunk.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/recurrent/delta_chunk.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// Also sets scales[i] = factor / |source[i]|.
void copy_and_measure(const Tensor source, const Tensor target, float factor, float* scales) {
  for (int64_t row = 0; row < source.rows; ++row) {
    const Row from(source, row);
    const Row to(target, row);
    Floats squares = zeros();
    for (int64_t col = 0; col < from.size(); col += kLanes) {
      const Floats values = from.load(col);
      squares = hn::MulAdd(values, values, squares);
      to.store(col, values);
    }
    scales[row] = factor / std::sqrt(sum_of(squares) + kernel::kDeltaNormEps);
  }
}

void weigh_grams(DeltaChunk& chunk) {
  const int64_t size = chunk.size();
  const bool with_queries = chunk.x.rows > size;
  const auto weigh = [&](int64_t row, int64_t col, Floats decays) HWY_ATTR {
    const Floats weights = hn::Mul(decays, splat(chunk.scales[row]));
    hn::Store(weights, kFloats, chunk.weights.as<float>(row) + col);
    hn::Store(hn::Mul(weights, hn::Load(kFloats, chunk.grams.as<float>(row) + col)), kFloats,
              chunk.mix.as<float>(row) + col);
  };
  // While token i is at hand, these are the decays from the earlier tokens to it.
  chunk.to_end.fill(0);
  float from_start = 1;
  for (int64_t i = 0; i < size; ++i) {
    const float decay = std::exp(chunk.gates[i].log_decay);
    from_start = from_start * decay < kLeastDecay ? 0 : from_start * decay;
    chunk.read_scales[i] = chunk.scales[i] * from_start;
    chunk.read_scales[size + i] = chunk.scales[size + i] * from_start;
    chunk.strengths[i] = -chunk.scales[i] * chunk.gates[i].beta;
    for (int64_t col = 0; col < size; col += kLanes) {
      Floats decays = hn::Mul(hn::LoadU(kFloats, &chunk.to_end[col]), splat(decay));
      decays = hn::IfThenZeroElse(hn::Lt(decays, splat(kLeastDecay)), decays);
      weigh(i, col, decays);
      decays = hn::IfThenElse(hn::Eq(hn::Iota(kFloats, col), splat(static_cast<float>(i))), splat(1), decays);
      if (with_queries) weigh(size + i, col, decays);
      hn::StoreU(decays, kFloats, &chunk.to_end[col]);
    }
  }
  chunk.whole_decay = from_start;
}

void substitute_rows(const DeltaChunk& chunk, const Tensor totals, const Tensor solved, bool transposed) {
  constexpr int kVectors = 4;
  static_assert(kPanelStep % (kVectors * kLanes) == 0);
  const int64_t size = chunk.size();
  const int64_t mix_step = transposed ? -chunk.mix.stride : 1;
  const int64_t solved_step = transposed ? -solved.stride : solved.stride;
  const int64_t first = transposed ? size - 1 : 0;
  for (int64_t done = 0; done < size; ++done) {
    const int64_t row = transposed ? first - done : done;
    const float* factors = transposed ? chunk.mix.as<float>(first) + row : chunk.mix.as<float>(row);
    for (int64_t col = 0; col < totals.cols; col += kVectors * kLanes) {
      float* total = totals.as<float>() + row * totals.stride + col;
      float* earlier = solved.as<float>() + first * solved.stride + col;
      Floats sums[kVectors];
      HWY_UNROLL(4)
      for (int i = 0; i < kVectors; ++i) sums[i] = hn::Load(kFloats, total + i * kLanes);
      for (int64_t j = 0; j < done; ++j, earlier += solved_step) {
        const Floats factor = splat(factors[j * mix_step]);
        HWY_UNROLL(4)
        for (int i = 0; i < kVectors; ++i)
          sums[i] = hn::MulAdd(factor, hn::Load(kFloats, earlier + i * kLanes), sums[i]);
      }
      HWY_UNROLL(4)
      for (int i = 0; i < kVectors; ++i) {
        hn::Store(sums[i], kFloats, total + i * kLanes);
        hn::Store(hn::Mul(sums[i], splat(chunk.strengths[row])), kFloats, earlier + i * kLanes);
      }
    }
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(copy_and_measure);
HWY_EXPORT(weigh_grams);
HWY_EXPORT(substitute_rows);

}  // namespace

DeltaGates::DeltaGates(const kernel::GatedDelta& call, int64_t row, int64_t head, float rate)
    : beta(1 / (1 + std::exp(-element_of(call.b, row, head)))),
      step_input(element_of(call.a, row, head) + call.dt_bias.as<float>()[head]) {
  log_decay = -rate * softplus(step_input);
}

DeltaChunk::DeltaChunk(Carver& carver, const kernel::GatedDelta& call)
    : pairs(multiplies_pairs(call.q.dtype)),
      gemm(carver, std::max({call.key_dim, call.value_dim(), 2 * kDeltaChunk})),
      x(as_operand(take_matrix(carver, 2 * kDeltaChunk, call.key_dim), pairs)),
      grams(carver.take(DType::F32, 2 * kDeltaChunk, kDeltaChunk)),
      weights(carver.take(DType::F32, 2 * kDeltaChunk, kDeltaChunk)),
      mix(carver.take(DType::F32, 2 * kDeltaChunk, kDeltaChunk)),
      reads(take_matrix(carver, 2 * kDeltaChunk, call.value_dim())),
      writes(take_matrix(carver, kDeltaChunk, call.value_dim())),
      mixed(take_matrix(carver, kDeltaChunk, call.value_dim())),
      square_operand(as_operand(carver.take(DType::F32, 2 * kDeltaChunk, kDeltaChunk), pairs)),
      value_operand(as_operand(take_matrix(carver, kDeltaChunk, call.value_dim()), pairs)) {}

void DeltaChunk::load_keys(const kernel::GatedDelta& call, Range chunk_rows, int64_t key_head, bool with_queries) {
  rows = chunk_rows;
  for (Tensor* stacked : {&x, &grams, &weights, &mix, &reads, &square_operand}) {
    stacked->rows = with_queries ? 2 * size() : size();
  }
  for (Tensor* square : {&grams, &weights, &mix, &square_operand}) square->cols = size();
  writes.rows = mixed.rows = value_operand.rows = size();
  const auto load = [&](const Tensor& source, int64_t first, float factor) {
    HWY_DYNAMIC_DISPATCH(copy_and_measure)(source.row_range(rows.first, size()).col_range(key_head * x.cols, x.cols),
                                           x.row_range(first, size()), factor, &scales[first]);
  };
  load(call.k, 0, -1);
  if (with_queries) load(call.q, size(), 1 / std::sqrt(static_cast<float>(call.key_dim)));
  gemm(x, Transposed{keys()}, grams);
}

void DeltaChunk::load_gates(const kernel::GatedDelta& call, int64_t head) {
  value_head = head;
  const float rate = decay_rate(call, head);
  for (int64_t i = 0; i < size(); ++i) gates[i] = DeltaGates(call, rows.first + i, head, rate);
  HWY_DYNAMIC_DISPATCH(weigh_grams)(*this);
}

void DeltaChunk::substitute(const Tensor& totals, const Tensor& solved, bool transposed) const {
  HWY_DYNAMIC_DISPATCH(substitute_rows)(*this, totals, solved, transposed);
}

void DeltaChunk::solve(const kernel::GatedDelta& call, const Tensor& state, const Tensor& snapshot,
                       const Tensor& residuals, const Lookahead& ahead) const {
  snapshot_and_scale(state, snapshot, whole_decay);
  gemm(x, snapshot, reads, false, ahead);
  add_reads(head_of(call.v), read_scales.data(), reads, residuals.row_range(0, size()));
  substitute(residuals, writes, /*transposed=*/false);
}

void DeltaChunk::store_output(const kernel::GatedDelta& call) const {
  const Tensor query_mix = square_operand.row_range(0, size());
  scale_rows(mix.row_range(size(), size()), nullptr, query_mix);
  scale_rows(writes, nullptr, value_operand);
  gemm(query_mix, value_operand, mixed);
  add_reads(mixed, &read_scales[size()], reads.row_range(size(), size()), head_of(call.out));
}

void DeltaChunk::add_writes(const Tensor& state, const Lookahead& ahead) const {
  scale_rows(writes, to_end.data(), value_operand);
  gemm(Transposed{keys()}, value_operand, state, true, ahead);
}

}  // namespace ferrule::cpu
#endif
