// Nothing is sorted: top_k, top_p and min_p each come down to the lowest logit that they keep.
#include <cmath>
#include <limits>

#include "backend/cpu/kernels.h"
#include "backend/cpu/matmul/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/sampling.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/logits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using kernel::RowSampling;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargestFloat = std::numeric_limits<float>::max();

// Calls visit(token) for each lane that is set, in order.
template <class Visit>
HWY_INLINE void for_each_lane(hn::Mask<FloatTag> lanes, int64_t first, const Visit& visit) {
  for (uint64_t bits = hn::BitsFromMask(kFloats, lanes); bits != 0; bits &= bits - 1) {
    visit(first + static_cast<int64_t>(hwy::Num0BitsBelowLS1Bit_Nonzero64(bits)));
  }
}

void list_likeliest(const Tensor logits, int32_t count, int32_t* tokens) {
  const float* values = logits.as<float>();
  int32_t listed = 0;
  const auto offer = [&](int64_t token) {
    if (listed == count && values[token] <= values[tokens[count - 1]]) return;
    listed = std::min(listed + 1, count);
    int32_t place = listed - 1;
    for (; place > 0 && values[tokens[place - 1]] < values[token]; --place) tokens[place] = tokens[place - 1];
    tokens[place] = static_cast<int32_t>(token);
  };
  for (int32_t token = 0; token < count; ++token) offer(token);
  const Row row(logits, 0);
  for (int64_t i = count; i < row.size(); i += kLanes) {
    for_each_lane(hn::Gt(load_logits(row, i), splat(values[tokens[count - 1]])), i, offer);
  }
}

void adjust(const RowSampling& how, const kernel::LogitAdjustment& change, float* logits) {
  float logit = logits[change.token] + change.bias;
  if (change.times_generated >= 0) logit = logit < 0 ? logit * how.repetition_penalty : logit / how.repetition_penalty;
  if (change.times_generated > 0) {
    logit -= how.presence_penalty + how.frequency_penalty * static_cast<float>(change.times_generated);
  }
  logits[change.token] = std::fmin(std::fmax(logit, -kLargestFloat), kLargestFloat);
}

void drop_masked(const uint32_t* mask, const Row logits) {
  const hn::RebindToUnsigned<FloatTag> words;
  const auto lane_bits = hn::Shl(hn::Set(words, 1), hn::Iota(words, 0));
  for (int64_t i = 0; i < logits.size(); i += kLanes) {
    const auto allowed = hn::RebindMask(kFloats, hn::TestBit(hn::Set(words, mask[i / 32] >> (i % 32)), lane_bits));
    logits.store(i, hn::IfThenElse(allowed, logits.load(i), splat(-kInfinity)));
  }
}

// What a logit counts for: exp((logit - largest) / temperature), or 1 without a temperature.
struct Weighing {
  float largest = 0;
  float temperature = 0;

  // It divides, since the reciprocal of a tiny temperature is infinite.
  HWY_INLINE Floats exponents(Floats logits) const {
    return hn::Div(hn::Sub(logits, splat(largest)), splat(temperature));
  }
};

double weight_from(float floor, const Row logits, const Weighing weighing) {
  constexpr int64_t kBlock = 64 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < logits.size(); first += kBlock) {
    Floats sum = zeros();
    for (int64_t i = first; i < std::min(logits.size(), first + kBlock); i += kLanes) {
      const Floats values = load_logits(logits, i);
      const auto counted = hn::Ge(values, splat(floor));
      if (hn::AllFalse(kFloats, counted)) continue;
      const Floats weights = weighing.temperature == 0 ? splat(1) : exp_or_nan(weighing.exponents(values));
      sum = hn::Add(sum, hn::IfThenElseZero(counted, weights));
    }
    total += sum_of(sum);
  }
  return total;
}

// The logits among which a border lies.
struct Candidates {
  Tensor logits;
  float lowest;
  float highest;
};

// Those from `floor` up to but not including `ceiling`. They may already lie in `room`.
Candidates keep_between(float floor, float ceiling, const Row logits, Tensor room) {
  Floats lowest = splat(kInfinity);
  Floats highest = splat(-kInfinity);
  room.cols = 0;
  for (int64_t i = 0; i < logits.size(); i += kLanes) {
    const Floats values = load_logits(logits, i);
    const auto kept = hn::And(hn::Ge(values, splat(floor)), hn::Lt(values, splat(ceiling)));
    lowest = hn::IfThenElse(kept, hn::Min(lowest, values), lowest);
    highest = hn::IfThenElse(kept, hn::Max(highest, values), highest);
    hn::StoreU(hn::Compress(values, kept), kFloats, room.as<float>() + room.cols);
    room.cols += static_cast<int64_t>(hn::CountTrue(kFloats, kept));
  }
  return {room, hn::ReduceMin(kFloats, lowest), hn::ReduceMax(kFloats, highest)};
}

// The highest logit that, with all above it, has the wanted weight; else the lowest. Each round halves the range of
// values, and few logits lie in the upper half of the first.
float find_border(Candidates left, double wanted, const Weighing weighing) {
  while (left.lowest < left.highest) {
    const float middle = std::max(left.lowest / 2 + left.highest / 2, std::nextafter(left.lowest, kInfinity));
    const Row logits(left.logits, 0);
    const double upper = weight_from(middle, logits, weighing);
    if (upper >= wanted) {
      left = keep_between(middle, kInfinity, logits, left.logits);
    } else {
      wanted -= upper;
      left = keep_between(left.lowest, middle, logits, left.logits);
    }
  }
  return left.lowest;
}

float lowest_kept(const RowSampling& how, const Row logits, const Weighing weighing, const Tensor& room) {
  float floor = -kLargestFloat;
  if (how.top_k > 0 && how.top_k < logits.size()) {
    floor = find_border(keep_between(floor, kInfinity, logits, room), how.top_k, {});
  }
  if (how.top_p < 1) {
    const Candidates left = keep_between(floor, kInfinity, logits, room);
    floor = find_border(left, how.top_p * weight_from(floor, Row(left.logits, 0), weighing), weighing);
  }
  if (how.min_p > 0) floor = std::max(floor, weighing.largest + how.temperature * std::log(how.min_p));
  return std::min(floor, weighing.largest);
}

int64_t first_equal(float value, const Row logits) {
  for (int64_t i = 0; i < logits.size(); i += kLanes) {
    const intptr_t lane = hn::FindFirstTrue(kFloats, hn::Eq(load_logits(logits, i), splat(value)));
    if (lane >= 0) return i + lane;
  }
  return 0;
}

// `best` starts as the largest logit's token. Others get their noise only if they may beat the best so far.
int64_t draw(uint64_t key, const Tensor logits, const Weighing weighing, float floor, int64_t best) {
  constexpr float kLargestNoise = 16.7F;
  const auto score_of = [&](int64_t token) {
    const float uniform = kernel::draw_uniform(key, static_cast<int32_t>(token));
    return (logits.as<float>()[token] - weighing.largest) / weighing.temperature - std::log(-std::log(uniform));
  };
  float best_score = score_of(best);
  const auto offer = [&](int64_t token) {
    if (const float score = score_of(token); score > best_score) {
      best = token;
      best_score = score;
    }
  };
  const Row row(logits, 0);
  for (int64_t i = 0; i < row.size(); i += kLanes) {
    const Floats values = load_logits(row, i);
    const Floats lead = hn::Sub(weighing.exponents(values), splat(best_score));
    const auto in_reach = hn::And(hn::Ge(values, splat(floor)), hn::Gt(lead, splat(-kLargestNoise)));
    if (hn::AllFalse(kFloats, in_reach)) continue;
    HWY_ALIGN float uniforms[kLanes];
    for (int32_t lane = 0; lane < kLanes; ++lane) {
      uniforms[lane] = kernel::draw_uniform(key, static_cast<int32_t>(i) + lane);
    }
    // A winner has exp(lead) > -log(uniform) >= 1 - uniform. The factor covers rounding.
    const Floats bound = hn::Mul(hn::Exp(kFloats, lead), splat(1.01F));
    for_each_lane(hn::And(in_reach, hn::Ge(bound, hn::Sub(splat(1), hn::Load(kFloats, uniforms)))), i, offer);
  }
  return best;
}

// The logits after adjustments and the mask: the call's own where there are none, else a copy in `room`.
Tensor changed_logits(const kernel::SampleTokens& call, const RowSampling& how, const Tensor& own, const Tensor& room) {
  if (how.adjustments == 0 && how.mask < 0) return own;
  std::memcpy(room.data, own.data, own.bytes());
  for (int32_t i = 0; i < how.adjustments; ++i) {
    adjust(how, *call.adjustments.as<kernel::LogitAdjustment>(how.first_adjustment + i), room.as<float>());
  }
  if (how.mask >= 0) drop_masked(call.masks.as<uint32_t>(how.mask), Row(room, 0));
  return room;
}

// `room` has two rows like those of the logits, each with a vector to spare.
void sample_row(const kernel::SampleTokens& call, int64_t row, const Tensor& room) {
  const RowSampling how = *call.settings.as<RowSampling>(row);
  const Tensor own = call.logits.row_range(row, 1);
  const Softmax softmax = softmax_of(Row(own, 0));
  const auto log_prob_of = [&](int64_t token) {
    return own.as<float>()[token] - softmax.largest - std::log(softmax.divisor);
  };
  if (how.top_count > 0) {
    auto* likeliest = call.top_tokens.as<int32_t>(row);
    list_likeliest(own, how.top_count, likeliest);
    for (int32_t i = 0; i < how.top_count; ++i) call.top_log_probs.as<float>(row)[i] = log_prob_of(likeliest[i]);
  }
  int64_t token = 0;
  float log_prob = std::isnan(softmax.divisor) ? softmax.divisor : -kInfinity;
  const Tensor changed = changed_logits(call, how, own, room.row_range(0, 1));
  const Row logits(changed, 0);
  const Weighing weighing = {changed == own ? softmax.largest : largest_of(logits), how.temperature};
  if (!std::isnan(log_prob) && weighing.largest > -kInfinity) {
    token = first_equal(weighing.largest, logits);
    if (how.temperature > 0) {
      token = draw(how.key, changed, weighing, lowest_kept(how, logits, weighing, room.row_range(1, 1)), token);
    }
    log_prob = log_prob_of(token);
  }
  call.tokens.as<int32_t>()[row] = static_cast<int32_t>(token);
  call.log_probs.as<float>()[row] = log_prob;
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(sample_row);

struct Buffers {
  Buffers(Carver& carver, int64_t cols)
      : room(carver.take(DType::F32, 2, padded(cols) + kVectorStep).col_range(0, cols)) {}

  Tensor room;
};

// The buffers are large, so there is a set for each task and not for each thread.
int64_t task_count(const kernel::SampleTokens& call, int threads) {
  return std::min<int64_t>(call.logits.rows, threads);
}

}  // namespace

size_t scratch_bytes(const kernel::SampleTokens& call, int threads) {
  return task_count(call, threads) * bytes_of<Buffers>(call.logits.cols);
}

void run(const kernel::SampleTokens& call, const Team& team) {
  const int64_t tasks = task_count(call, team.threads);
  team.for_each(tasks, [&](int64_t task, int) {
    const auto buffers = team.buffers<Buffers>(static_cast<int>(task), call.logits.cols);
    for (int64_t row = task; row < call.logits.rows; row += tasks) {
      HWY_DYNAMIC_DISPATCH(sample_row)(call, row, buffers.room);
    }
  });
}

}  // namespace ferrule::cpu
#endif
