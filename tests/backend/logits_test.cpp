#include <algorithm>

#include "backend/rig.h"
#include "core/error.h"

namespace ferrule::testing {
namespace {

Matrix capped_logits(const Tensor& stored, double cap, const Reader& read) {
  Matrix logits = read(stored);
  if (cap == 0) return logits;
  for (double& x : logits.values) x = std::isfinite(x) ? cap * std::tanh(x / cap) : kNan;
  return logits;
}

// The most that a capped logit may be off by: tanh is a short formula.
double cap_slack(const double* logits, int64_t size, double cap) {
  double largest = 0;
  for (int64_t i = 0; cap != 0 && i < size; ++i) largest = std::max(largest, std::abs(logits[i]));
  return kFormulaError * largest;
}

// Turns the gradient of the capped logits into that of the stored ones.
Outcomes through_cap(Outcomes outcomes, const kernel::TokenLogProbs& call, const Reader& read) {
  if (!call.weights || call.soft_cap == 0) return outcomes;
  const Matrix logits = capped_logits(call.logits, call.soft_cap, read);
  const Matrix targets = read(call.targets);
  Outcome& gradient = outcomes[1];
  for (int64_t row = 0; row < logits.rows; ++row) {
    for (int64_t col = 0; targets[0][row] >= 0 && col < logits.cols; ++col) {
      const double slope = 1 - std::pow(logits[row][col] / call.soft_cap, 2);
      const double value = gradient.value[row][col];
      // The slope cancels, so its error is absolute.
      gradient.set(row, col, value * slope, gradient.slack[row][col] + 2 * kFormulaError * std::abs(value));
    }
  }
  return outcomes;
}

// The gradient is that of the capped logits.
Outcomes log_probs_of(const kernel::TokenLogProbs& call, const Reader& read) {
  const Matrix logits = capped_logits(call.logits, call.soft_cap, read);
  const Matrix targets = read(call.targets);
  const Matrix weights = call.weights ? read(call.weights) : Matrix(0, 0);
  Outcomes outcomes = {Outcome("log_probs", call.log_probs)};
  if (call.weights) outcomes.emplace_back("gradient", call.logits);
  for (int64_t row = 0; row < logits.rows; ++row) {
    const auto target = static_cast<int64_t>(targets[0][row]);
    if (target < 0) continue;
    LogSumExp divisor(logits[row], logits.cols);
    divisor.slack += 2 * cap_slack(logits[row], logits.cols, call.soft_cap);
    outcomes[0].set(0, row, logits[row][target] - divisor.value, divisor.slack + exp_error(logits[row][target]));
    for (int64_t col = 0; call.weights && col < logits.cols; ++col) {
      const double share = std::exp(logits[row][col] - divisor.value);
      const double one_hot = col == target ? 1 : 0;
      const double slack = share == 0 ? 0 : share * (divisor.slack + exp_error(logits[row][col]));
      outcomes[1].set(row, col, weights[0][row] * (share - one_hot),
                      std::abs(weights[0][row]) * (slack + kFormulaError * one_hot + underflow(DType::F32)));
    }
  }
  return outcomes;
}

}  // namespace

Outcomes twin(const kernel::TokenLogProbs& call, const Reader& read) {
  return through_cap(log_probs_of(call, read), call, read);
}

Outcomes twin(const kernel::DistilledScores& call, const Reader& read) {
  const auto [divergence, temperature, share] = call.rule;
  const Matrix targets = read(call.student.targets);
  const Matrix weights = call.student.weights ? read(call.student.weights) : Matrix(0, 0);
  std::array logits = {capped_logits(call.student.logits, call.student.soft_cap, read),
                       capped_logits(call.teacher_logits, call.teacher_soft_cap, read)};
  Outcomes outcomes = log_probs_of(call.student, read);
  for (int64_t row = 0; row < logits[0].rows; ++row) {
    if (targets[0][row] < 0) continue;
    // Of any log-share, and so relative to any share.
    double error = 2 / temperature *
                   (cap_slack(logits[0][row], logits[0].cols, call.student.soft_cap) +
                    cap_slack(logits[1][row], logits[1].cols, call.teacher_soft_cap));
    for (Matrix& own : logits) {
      const std::span values(own[row], own.cols);
      for (double& value : values) value /= temperature;
      const LogSumExp divisor(values.data(), own.cols);
      for (double& value : values) value -= divisor.value;
      error += divisor.slack + exp_error(std::ranges::min(values));
    }
    const double* s = logits[0][row];
    const double* t = logits[1][row];
    const auto mean = [&](int64_t i) { return std::log((std::exp(s[i]) + std::exp(t[i])) / 2); };
    std::array<double, 3> divergences{};
    double own_half = 0;
    for (int64_t i = 0; i < logits[0].cols; ++i) {
      own_half += std::exp(s[i]) * (s[i] - mean(i));
      divergences[0] += std::exp(t[i]) * (t[i] - s[i]);
      divergences[1] -= std::exp(t[i]) * s[i];
      divergences[2] += (std::exp(t[i]) * (t[i] - mean(i)) + std::exp(s[i]) * (s[i] - mean(i))) / 2;
    }
    const auto blend = [&](Outcome& outcome, int64_t at, int64_t col, double factor, double value, double size) {
      outcome.set(at, col, (1 - share) * outcome.value[at][col] + factor * value,
                  outcome.slack[at][col] + std::abs(factor) * size * error);
    };
    const double soft = divergences.at(static_cast<size_t>(divergence));
    blend(outcomes[0], 0, row, -share * temperature * temperature, soft, 1 + soft);
    for (int64_t i = 0; call.student.weights && i < logits[0].cols; ++i) {
      const double slope = divergence == kernel::Divergence::JensenShannon
                               ? std::exp(s[i]) * (s[i] - mean(i) - own_half) / 2
                               : std::exp(s[i]) - std::exp(t[i]);
      blend(outcomes[1], row, i, weights[0][row] * share * temperature, slope, std::exp(s[i]) + std::exp(t[i]));
    }
  }
  return through_cap(std::move(outcomes), call.student, read);
}

namespace {

struct Size {
  int64_t rows;
  int64_t vocabulary;
  Layout layout;
};

constexpr std::array<Size, 7> kSizes = {{{1, 1, Layout::Dense},
                                         {4, 7, Layout::Ragged},
                                         {70, 259, Layout::Dense},
                                         {9, 4096, Layout::Padded},
                                         {3, 49152, Layout::Dense},
                                         {3, 50257, Layout::Dense},
                                         {1, 151936, Layout::Dense}}};

TEST_P(KernelTest, TokenLogProbs) {
  for (const auto [rows, vocabulary, layout] : kSizes) {
    SCOPED_TRACE(format_text("{} x {}", rows, vocabulary));
    start_case(layout);
    std::vector<int32_t> targets(rows);
    for (int64_t row = 0; row < rows; ++row) {
      targets[row] = row % 4 == 1 ? -1 : static_cast<int32_t>(random_bits(5, row) % vocabulary);
    }
    targets[0] = static_cast<int32_t>(vocabulary - 1);
    kernel::TokenLogProbs call = {
        .logits = random(rows, vocabulary, 4), .targets = integers(targets), .log_probs = output(1, rows, DType::F32)};
    if (rows > 2) write(call.logits, 2, vocabulary / 2, 200);
    check(call);
    call.weights = random(1, rows, 1, DType::F32);
    call.log_probs = output(1, rows, DType::F32);
    check(call);
  }
}

TEST_P(KernelTest, TokenLogProbsOfLogitsThatAreNotFinite) {
  for (const int64_t vocabulary : {37, 5000}) {
    start_case(Layout::Dense);
    const Tensor logits = random(6, vocabulary);
    write(logits, 0, 3, kNan);
    write(logits, 1, vocabulary - 1, kNan);
    write(logits, 2, 20, kInfinity);
    write(logits.row_range(3, 1).col_range(0, vocabulary - 4), [](int64_t, int64_t) { return -kInfinity; });
    write(logits, 4, 0, kNan);
    const Tensor targets = integers({1, 1, 1, static_cast<int32_t>(vocabulary - 2), -1, 1});
    check(kernel::TokenLogProbs{logits, targets, random(1, 6, 1, DType::F32), output(1, 6, DType::F32)});
  }
}

TEST_P(KernelTest, DistilledScores) {
  using enum kernel::Divergence;
  for (const auto [rows, vocabulary, layout] : std::span(kSizes).first(5)) {
    for (const kernel::Distillation rule :
         {kernel::Distillation{KullbackLeibler, 2, 0.5F}, {CrossEntropy, 0.7F, 1}, {JensenShannon, 4, 0.7F}}) {
      SCOPED_TRACE(format_text("{} x {} at {}", rows, vocabulary, rule.temperature));
      start_case(layout);
      std::vector<int32_t> targets(rows, static_cast<int32_t>(vocabulary - 1));
      for (int64_t row = 1; row < rows; ++row) targets[row] = static_cast<int32_t>(row * 5 % (vocabulary + 1)) - 1;
      kernel::DistilledScores call{{.logits = random(rows, vocabulary, 4),
                                    .targets = integers(targets),
                                    .log_probs = output(1, rows, DType::F32)},
                                   random(rows, vocabulary, 4),
                                   rule};
      check(call);
      call.student.weights = random(1, rows, 1, DType::F32);
      check(call);
    }
  }
}

TEST_P(KernelTest, LogitsWithSoftCaps) {
  using enum kernel::Divergence;
  size_t turn = 0;
  for (const auto [rows, vocabulary, layout] : std::span(kSizes).first(6)) {
    SCOPED_TRACE(format_text("{} x {}", rows, vocabulary));
    start_case(layout);
    std::vector<int32_t> targets(rows, static_cast<int32_t>(vocabulary - 1));
    for (int64_t row = 1; row < rows; ++row) targets[row] = static_cast<int32_t>(row * 5 % (vocabulary + 1)) - 1;
    if (rows > 2) targets[1] = -1;
    const auto capped = [&](float cap, bool weighted) {
      const Tensor logits = random(rows, vocabulary, 12);
      write(logits, rows - 1, vocabulary / 2, 2000);
      return kernel::TokenLogProbs{logits, integers(targets), weighted ? random(1, rows, 1, DType::F32) : Tensor(),
                                   output(1, rows, DType::F32), cap};
    };
    check(capped(30, false));
    check(capped(30, true));
    const kernel::Distillation rule = {std::array{KullbackLeibler, CrossEntropy, JensenShannon}.at(turn++ % 3), 2,
                                       0.7F};
    check(kernel::DistilledScores{capped(30, true), random(rows, vocabulary, 12), rule, 10});
    if (vocabulary > 5000) continue;
    check(kernel::DistilledScores{capped(15, false), random(rows, vocabulary, 4), rule});
    kernel::TokenLogProbs plain = capped(0, true);
    plain.logits = random(rows, vocabulary, 4);
    check(kernel::DistilledScores{plain, random(rows, vocabulary, 12), rule, 10});
  }
}

// tanh would turn an overflow into a plausible logit.
TEST_P(KernelTest, SoftCapsKeepOverflowsVisible) {
  for (const int64_t vocabulary : {37, 5000}) {
    start_case(Layout::Dense);
    const Tensor logits = random(5, vocabulary);
    write(logits, 0, 3, kNan);
    write(logits, 1, vocabulary - 1, kInfinity);
    write(logits, 2, 20, -kInfinity);
    write(logits, 3, 0, kInfinity);
    check(kernel::TokenLogProbs{logits, integers({1, 1, 1, -1, 1}), random(1, 5, 1, DType::F32),
                                output(1, 5, DType::F32), 30});
  }
}

TEST_P(KernelTest, LogitsScratchGrowsWithRows) {
  expect_scratch_grows_with(2000, [](int64_t rows) {
    const Tensor floats = shape(1, rows, DType::F32);
    return kernel::TokenLogProbs{shape(rows, 151936), shape(1, rows, DType::I32), floats, floats};
  });
}

}  // namespace
}  // namespace ferrule::testing
