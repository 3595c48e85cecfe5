#pragma once

#include "backend/twins.h"

// Values with their error bounds, through the dot products and softmaxes that several twins share.
namespace ferrule::testing {

struct Estimate {
  double value;
  double slack;
};

// Each of b may be off by a relative `error`. Those add up as a random walk, like the roundings of quantized weights.
inline Estimate dot(const double* a, const double* b, int64_t size, double error = 0) {
  double sum = 0;
  double magnitude = 0;
  double squares = 0;
  for (int64_t i = 0; i < size; ++i) {
    sum += a[i] * b[i];
    magnitude += std::abs(a[i] * b[i]);
    squares += a[i] * b[i] * a[i] * b[i];
  }
  return {sum, sum_error(size) * magnitude + error * std::min(magnitude, kWalkFactor * std::sqrt(squares))};
}

// Adds factor * x to one head of a row.
inline void add_scaled(Outcome& total, int64_t row, int64_t first, Estimate factor, const double* x, int64_t size) {
  double* value = total.value[row] + first;
  double* slack = total.slack[row] + first;
  for (int64_t i = 0; i < size; ++i) {
    value[i] += factor.value * x[i];
    slack[i] += factor.slack * std::abs(x[i]);
  }
}

// Tensor cores take a sum's factors rounded to the inputs' type.
inline Estimate as_factor(Estimate exact, DType dtype, int64_t terms) {
  return {exact.value, exact.slack + (roundoff(dtype) + sum_error(terms)) * std::abs(exact.value) + underflow(dtype)};
}

// The softmax of scale * products, as factors of values that a device may hold with a relative error.
struct SoftmaxEstimate {
  SoftmaxEstimate(const std::vector<Estimate>& products, double scale, DType dtype, double error = 0) {
    std::vector<double> scores;
    double score_slack = 0;
    for (const Estimate& product : products) {
      scores.push_back(scale * product.value);
      score_slack = std::max(score_slack, scale * product.slack + exp_error(scores.back()));
    }
    const double largest = std::ranges::max(scores);
    double divisor = 0;
    for (const double score : scores) divisor += std::exp(score - largest);
    const double divisor_slack = score_slack + sum_error(std::ssize(scores));
    for (const double score : scores) {
      const double share = std::exp(score - largest) / divisor;
      shares.push_back(as_factor({share, share * (score_slack + divisor_slack + error)}, dtype, std::ssize(scores)));
    }
    log_divisor = {largest + std::log(divisor), divisor_slack + exp_error(largest)};
  }

  std::vector<Estimate> shares;
  Estimate log_divisor{};
};

// One key's share and the gradient of its product with the query, as factors in sums of so many terms.
// `dshare` is dout . value, and `mean` is dout . out.
struct ScoreGradient {
  ScoreGradient(Estimate product, double scale, double log_divisor, Estimate dshare, Estimate mean, DType dtype,
                int64_t terms) {
    const double score = scale * product.value;
    const double exact = std::exp(score - log_divisor);
    const double error = scale * product.slack + exp_error(score) + exp_error(log_divisor);
    share = as_factor({exact, exact * error}, dtype, terms);
    const double excess = dshare.value - mean.value;
    const double slack = share.slack * std::abs(excess) + exact * (dshare.slack + mean.slack);
    dscore = as_factor({scale * exact * excess, scale * slack}, dtype, terms);
  }

  Estimate share{};
  Estimate dscore{};
};

}  // namespace ferrule::testing
