// Channels are independent, so a task takes a strip of them through every row. It keeps their weights and their last
// inputs in float32 on its stack.
#include "backend/cpu/kernels.h"
#include "backend/cpu/matmul/lookahead.h"
#include "backend/cpu/recurrent/recurrence.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/recurrent/causal_conv.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kStripChannels = 256;

// A row of the strip's channels for each tap, oldest first.
class Taps {
 public:
  explicit Taps(int64_t taps) : taps_(taps) {
    for (int64_t tap = 0; tap < taps; ++tap) rows_[tap] = &values_[tap * kStripChannels];
    clear();
  }
  Taps(const Taps&) = delete;
  Taps& operator=(const Taps&) = delete;

  HWY_INLINE float* operator[](int64_t tap) const { return rows_[tap]; }
  HWY_INLINE Floats load(int64_t tap, int64_t col) const { return hn::Load(kFloats, rows_[tap] + col); }
  HWY_INLINE void store(int64_t tap, int64_t col, Floats values) const { hn::Store(values, kFloats, rows_[tap] + col); }

  void clear() { std::fill_n(values_.data(), taps_ * kStripChannels, 0.0F); }
  // The oldest row becomes the newest.
  HWY_INLINE void rotate() {
    float* carried = rows_[0];
    for (int64_t tap = taps_ - 1; tap >= 0; --tap) std::swap(carried, rows_[tap]);
  }

 private:
  HWY_ALIGN std::array<float, kernel::kMaxConvTaps * kStripChannels> values_;
  std::array<float*, kernel::kMaxConvTaps> rows_{};
  int64_t taps_;
};

// A checkpoint has each channel's taps side by side.
void load_weights(const kernel::CausalConv& call, Range channels, const Taps& weights) {
  const int64_t taps = call.taps();
  for (int64_t col = 0; col < channels.size(); col += kLanes) {
    HWY_ALIGN std::array<float, kernel::kMaxConvTaps * kLanes> stored;
    const Row source(call.weight, 0, (channels.first + col) * taps, std::min(kLanes, channels.size() - col) * taps);
    for (int64_t i = 0; i < taps * kLanes; i += kLanes) {
      hn::Store(i < source.size() ? source.load(i) : zeros(), kFloats, &stored[i]);
    }
    if (taps == 4) {
      Floats four[4];
      hn::LoadInterleaved4(kFloats, stored.data(), four[0], four[1], four[2], four[3]);
      for (int64_t tap = 0; tap < 4; ++tap) weights.store(tap, col, four[tap]);
    } else {
      for (int64_t i = 0; i < taps * kLanes; ++i) weights[i % taps][col + i / taps] = stored[i];
    }
  }
}

// Hardware prefetchers do not follow short pieces of rows that lie far apart.
HWY_INLINE void prefetch_range(const void* first, const void* end) {
  for (const auto* line = static_cast<const std::byte*>(first); line < end; line += Carver::kCacheLineBytes)
    prefetch(line);
}

HWY_INLINE Row strip_row(const Tensor& tensor, int64_t row, Range channels) {
  constexpr int64_t kRowsAhead = 6;
  if (row + kRowsAhead < tensor.rows) {
    prefetch_range(tensor.address(row + kRowsAhead, channels.first), tensor.address(row + kRowsAhead, channels.end));
  }
  return {tensor, row, channels.first, channels.size()};
}

// The strip's bias, as a single tap. It stays zero if the call has none.
void load_bias(const kernel::CausalConv& call, Range channels, const Taps& bias) {
  const Row source(call.bias, 0, channels.first, channels.size());
  for (int64_t col = 0; source && col < source.size(); col += kLanes) bias.store(0, col, source.load(col));
}

// Makes x the newest input, and returns the weighted sum.
HWY_INLINE Floats convolve(const Taps& weights, const Taps& bias, const Taps& inputs, int64_t taps, int64_t col,
                           Floats x) {
  Floats sum = hn::MulAdd(weights.load(taps - 1, col), x, bias.load(0, col));
  for (int64_t tap = 0; tap < taps - 1; ++tap) sum = hn::MulAdd(weights.load(tap, col), inputs.load(tap, col), sum);
  inputs.store(taps - 1, col, x);
  return sum;
}

void convolve_strip(const kernel::CausalConv& call, Range channels) {
  const int64_t taps = call.taps();
  const Taps weights(taps);
  load_weights(call, channels, weights);
  const Taps bias(1);
  load_bias(call, channels, bias);
  Taps inputs(taps);
  for_each_sequence(call.sequences, [&](const Sequence& sequence) HWY_ATTR {
    if (sequence.source == nullptr) inputs.clear();
    for (int64_t tap = 0; sequence.source != nullptr && tap < taps - 1; ++tap) {
      std::copy_n(sequence.source + tap * call.x.cols + channels.first, channels.size(), inputs[tap]);
    }
    for (int64_t row = sequence.rows.first; row < sequence.rows.end; ++row) {
      const Row x = strip_row(call.x, row, channels);
      const Row y = strip_row(call.y, row, channels);
      for (int64_t col = 0; col < x.size(); col += kLanes) {
        const Floats sum = convolve(weights, bias, inputs, taps, col, x.load(col));
        y.store(col, call.silu ? hn::Mul(sum, sigmoid(sum)) : sum);
      }
      inputs.rotate();
    }
    for (int64_t tap = 0; sequence.target != nullptr && tap < taps - 1; ++tap) {
      std::copy_n(inputs[tap], channels.size(), sequence.target + tap * call.x.cols + channels.first);
    }
  });
}

void convolve_strip_backward(const kernel::CausalConvBackward& call, Range channels) {
  const kernel::CausalConv& forward = call.forward;
  const int64_t taps = forward.taps();
  const Taps weights(taps);
  load_weights(forward, channels, weights);
  const Taps bias(1);
  load_bias(forward, channels, bias);
  const Taps dweights(taps);
  const Taps dbias(1);
  Taps inputs(taps);
  Taps dinputs(taps);
  for_each_sequence(forward.sequences, [&](const Sequence& sequence) HWY_ATTR {
    inputs.clear();
    dinputs.clear();
    // An input's gradient is complete taps - 1 rows later.
    for (int64_t row = sequence.rows.first; row < sequence.rows.end + taps - 1; ++row) {
      if (row < sequence.rows.end) {
        const Row x = strip_row(forward.x, row, channels);
        const Row dy = strip_row(call.dy, row, channels);
        for (int64_t col = 0; col < x.size(); col += kLanes) {
          const Floats sum = convolve(weights, bias, inputs, taps, col, x.load(col));
          const Floats dsum = forward.silu ? hn::Mul(dy.load(col), silu_slope(sum, sigmoid(sum))) : dy.load(col);
          if (call.dbias) dbias.store(0, col, hn::Add(dbias.load(0, col), dsum));
          dinputs.store(taps - 1, col, hn::Mul(dsum, weights.load(taps - 1, col)));
          for (int64_t tap = 0; tap < taps - 1; ++tap) {
            dinputs.store(tap, col, hn::MulAdd(dsum, weights.load(tap, col), dinputs.load(tap, col)));
          }
          for (int64_t tap = 0; call.dweight && tap < taps; ++tap) {
            dweights.store(tap, col, hn::MulAdd(dsum, inputs.load(tap, col), dweights.load(tap, col)));
          }
        }
      }
      if (const int64_t oldest = row - (taps - 1); oldest >= sequence.rows.first) {
        const Row dx = strip_row(call.dx, oldest, channels);
        for (int64_t col = 0; col < dx.size(); col += kLanes) dx.store(col, dinputs.load(0, col));
      }
      inputs.rotate();
      dinputs.rotate();
    }
  });
  for (int64_t col = 0; call.dweight && col < channels.size(); ++col) {
    float* total = call.dweight.as<float>() + (channels.first + col) * taps;
    for (int64_t tap = 0; tap < taps; ++tap) total[tap] += dweights[tap][col];
    if (call.dbias) call.dbias.as<float>()[channels.first + col] += dbias[0][col];
  }
}

// Calls work(a strip, the strip that the same thread takes next, perhaps empty).
template <class Work>
void for_each_strip(const Tensor& x, const Team& team, const Work& work) {
  constexpr int64_t kLongTaskElements = 32768;
  constexpr int64_t kChannelStep = 64;
  const int64_t tasks =
      std::min(ceil_div(x.cols, kChannelStep), balanced_tasks(x.count(), kLongTaskElements, team.threads, 4));
  team.for_each(tasks, [&](int64_t task, int) {
    const Range own = share(x.cols, tasks, task, kChannelStep);
    const auto strip_at = [&](int64_t first) { return Range{first, std::min(own.end, first + kStripChannels)}; };
    for (Range strip = strip_at(own.first); strip.size() > 0; strip = strip_at(strip.end))
      work(strip, strip_at(strip.end));
  });
}

// When decoding, waiting for weights and states to come from memory is most of the work.
void prefetch_strip(const kernel::CausalConv& call, Range channels) {
  const int64_t taps = call.taps();
  prefetch_range(call.weight.address(0, channels.first * taps), call.weight.address(0, channels.end * taps));
  for_each_sequence(call.sequences, [&](const Sequence& sequence) HWY_ATTR {
    for (int64_t tap = 0; sequence.source != nullptr && tap < taps - 1; ++tap) {
      const float* row = sequence.source + tap * call.x.cols;
      prefetch_range(row + channels.first, row + channels.end);
    }
  });
}

void convolve_all(const kernel::CausalConv& call, const Team& team) {
  for_each_strip(call.x, team, [&](Range channels, Range next) {
    prefetch_strip(call, next);
    convolve_strip(call, channels);
  });
}

void convolve_all_backward(const kernel::CausalConvBackward& call, const Team& team) {
  for_each_strip(call.dx, team, [&](Range channels, Range) { convolve_strip_backward(call, channels); });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(convolve_all);
HWY_EXPORT(convolve_all_backward);

void run(const kernel::CausalConv& call, const Team& team) { HWY_DYNAMIC_DISPATCH(convolve_all)(call, team); }

void run(const kernel::CausalConvBackward& call, const Team& team) {
  HWY_DYNAMIC_DISPATCH(convolve_all_backward)(call, team);
}

}  // namespace ferrule::cpu
#endif
