#include <numbers>

#include "backend/rig.h"
#include "core/error.h"

namespace ferrule::testing {
namespace {

using Kind = kernel::Activation::Kind;

// One output and its derivatives, each with its slack.
struct Activated {
  Activated(const kernel::Activation& activation, double gate, double up) {
    if (activation.kind == Kind::SquaredRelu) {
      const double positive = up < 0 ? 0 : up;
      value = positive * positive;
      by_up = 2 * positive;
      return;
    }
    // The value is g * sigmoid(argument) * factor. For GELU, (1 + tanh(y)) / 2 = sigmoid(2 * y).
    double g = gate;
    double argument = gate;
    double argument_slope = 1;
    double factor = up;
    bool gate_passes = true;
    bool up_passes = true;
    if (activation.kind == Kind::GeGlu) {
      const double scale = 2 * std::sqrt(2 / std::numbers::pi);
      argument = scale * (gate + 0.044715 * gate * gate * gate);
      argument_slope = scale * (1 + 3 * 0.044715 * gate * gate);
    } else if (activation.kind == Kind::ClampedSwiGlu) {
      const double limit = activation.limit;
      gate_passes = !(gate > limit);
      up_passes = !(std::abs(up) > limit);
      g = gate_passes ? gate : limit;
      argument_slope = activation.alpha;
      argument = argument_slope * g;
      factor = (up_passes ? up : std::copysign(limit, up)) + 1;
    }
    const double open = sigmoid(argument);
    value = g * open * factor;
    // GELU's argument has more roundings behind it.
    error = exp_error(activation.kind == Kind::GeGlu ? 2 * argument : argument);
    if (gate_passes) by_gate = factor * open * (1 + g * argument_slope * (1 - open));
    if (up_passes) by_up = g * open;
    // 1 - open cancels, so its error is absolute.
    const double gate_size = std::abs(factor) * (1 + std::abs(g * argument_slope));
    if (gate_passes) by_gate_slack = error * open * gate_size;
    if (activation.kind != Kind::SwiGlu) flushed = underflow(DType::F32) * (gate_size + std::abs(g));
  }

  double value = 0;
  double by_gate = 0;
  double by_up = 0;
  double error = kFormulaError;  // relative, of value and by_up
  double by_gate_slack = 0;
  double flushed = 0;  // what any of the three loses if a subnormal sigmoid becomes zero
};

}  // namespace

Outcomes twin(const kernel::Activate& call, const Reader& read) {
  const Matrix gate_up = read(call.gate_up);
  const int64_t first_up = call.activation.is_gated() ? call.out.cols : 0;
  Outcome out("out", call.out);
  for (int64_t row = 0; row < call.out.rows; ++row) {
    for (int64_t col = 0; col < call.out.cols; ++col) {
      const Activated y(call.activation, gate_up[row][col], gate_up[row][first_up + col]);
      out.set(row, col, y.value, y.error * std::abs(y.value) + y.flushed);
    }
  }
  return {out};
}

Outcomes twin(const kernel::ActivateBackward& call, const Reader& read) {
  const Matrix gate_up = read(call.gate_up);
  const Matrix dout = read(call.dout);
  const int64_t first_up = call.activation.is_gated() ? dout.cols : 0;
  Outcome result("dgate_up", call.dgate_up);
  for (int64_t row = 0; row < dout.rows; ++row) {
    for (int64_t col = 0; col < dout.cols; ++col) {
      const Activated y(call.activation, gate_up[row][col], gate_up[row][first_up + col]);
      const double d = dout[row][col];
      if (call.activation.is_gated()) result.set(row, col, d * y.by_gate, std::abs(d) * (y.by_gate_slack + y.flushed));
      result.set(row, first_up + col, d * y.by_up, std::abs(d) * (y.error * std::abs(y.by_up) + y.flushed));
    }
  }
  return {result};
}

namespace {

constexpr std::array<kernel::Activation, 4> kActivations = {
    {{Kind::SwiGlu}, {Kind::GeGlu}, {Kind::ClampedSwiGlu, 4, 1.702F}, {Kind::SquaredRelu}}};

// The values and derivatives are PyTorch's in float64, for a gate of -0.75 and an `up` of 1.5.
TEST(ActivationTwins, MatchPyTorch) {
  constexpr std::array<std::array<double, 3>, 4> kExpected = {{{-0.360923963, 0.236100083, -0.240615976},
                                                               {-0.255059167, 0.00159261579, -0.170039445},
                                                               {-0.409024856, 0.00107116633, -0.163609942},
                                                               {2.25, 0, 3}}};
  for (size_t i = 0; i < kActivations.size(); ++i) {
    const Activated y(kActivations.at(i), -0.75, 1.5);
    EXPECT_NEAR(y.value, kExpected.at(i)[0], 1e-7) << i;
    EXPECT_NEAR(y.by_gate, kExpected.at(i)[1], 1e-7) << i;
    EXPECT_NEAR(y.by_up, kExpected.at(i)[2], 1e-7) << i;
  }
}

TEST_P(KernelTest, ActivationsForwardAndBackward) {
  struct Size {
    int64_t rows;
    int64_t cols;
    Layout layout;
  };
  for (const kernel::Activation& activation : kActivations) {
    for (const auto [rows, cols, layout] : {Size{1, 1, Layout::Dense},
                                            {3, 7, Layout::Dense},
                                            {5, 16, Layout::Ragged},
                                            {9, 131, Layout::Ragged},
                                            {50, 704, Layout::Dense},
                                            {13, 1032, Layout::Padded},
                                            {1, 40003, Layout::Dense}}) {
      SCOPED_TRACE(format_text("kind {}, {} x {}", static_cast<int>(activation.kind), rows, cols));
      start_case(layout);
      const Tensor gate_up = random(rows, activation.parts() * cols, 3);
      // Gates whose exponentials overflow.
      write(gate_up, 0, cols / 2, activation.is_gated() ? 300 : 100);
      if (cols > 1) write(gate_up, 0, 0, -300);
      // Values at the limit keep their gradient.
      for (int64_t part = 0; rows > 2 && part < activation.parts(); ++part) {
        write(gate_up, 1, part * cols, activation.limit);
        write(gate_up, 2, part * cols, -activation.limit);
      }
      check(kernel::Activate{gate_up, output(rows, cols), activation});
      check(kernel::ActivateBackward{gate_up, random(rows, cols), output(rows, gate_up.cols), activation});
    }
  }
}

// A clamp that dropped it would hide a diverged run.
TEST_P(KernelTest, ActivationsKeepNan) {
  for (const kernel::Activation& activation : kActivations) {
    start_case(Layout::Dense);
    const Tensor gate_up = random(2, activation.parts() * 24);
    write(gate_up, 0, 3, kNan);
    write(gate_up, 1, gate_up.cols - 1, kNan);
    check(kernel::Activate{gate_up, output(2, 24), activation});
  }
}

}  // namespace
}  // namespace ferrule::testing
