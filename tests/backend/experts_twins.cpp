#include <gtest/gtest.h>

#include <numeric>

#include "backend/estimates.h"
#include "backend/twins.h"

namespace ferrule::testing {
namespace {

int64_t index_at(const Matrix& indices, int64_t row, int64_t col) { return static_cast<int64_t>(indices[row][col]); }

struct Probabilities {
  Probabilities(const double* logits, int64_t size, bool sigmoid) : p(size) {
    const LogSumExp divisor(logits, size);
    for (int64_t i = 0; i < size; ++i) {
      p[i] = sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - divisor.value);
      error = std::max(error, exp_error(logits[i]) + (sigmoid ? 0 : divisor.slack));
    }
  }

  std::vector<double> p;
  double error = 0;  // relative
};

// The best `count` of some indices, best first. From the place `ordered_from` on, their order must not hang on
// rounding.
std::vector<int64_t> best_of(std::vector<int64_t> indices, const std::vector<double>& scores, int64_t count,
                             int64_t ordered_from) {
  constexpr double kMargin = 1e-6;
  std::ranges::stable_sort(indices, std::greater(), [&](int64_t index) { return scores[index]; });
  for (int64_t i = ordered_from; i < count && i + 1 < std::ssize(indices); ++i) {
    const double gap = scores[indices[i]] - scores[indices[i + 1]];
    EXPECT_TRUE(gap == 0 || gap > kMargin * std::abs(scores[indices[i]])) << "the case has a near tie";
  }
  indices.resize(count);
  return indices;
}

std::vector<int64_t> choose(const kernel::Route& call, const std::vector<double>& scores) {
  const int64_t size = call.logits.cols / call.groups;
  std::vector<int64_t> groups(call.groups);
  std::iota(groups.begin(), groups.end(), 0);
  std::vector<double> group_scores;
  for (const int64_t group : groups) {
    std::vector<double> own(scores.begin() + group * size, scores.begin() + (group + 1) * size);
    std::ranges::sort(own, std::greater());
    group_scores.push_back(own[0] + (size > 1 ? own[1] : 0));
  }
  groups = best_of(groups, group_scores, call.kept_groups, call.kept_groups - 1);
  std::vector<int64_t> open;
  for (int64_t expert = 0; expert < call.logits.cols; ++expert) {
    if (std::ranges::count(groups, expert / size) > 0) open.push_back(expert);
  }
  return best_of(open, scores, call.experts.cols, 0);
}

double normalizer(const kernel::Route& call, const std::vector<double>& p, const std::vector<int64_t>& chosen) {
  double sum = 1e-20;
  for (const int64_t expert : chosen) sum += p[expert];
  return call.normalize ? sum : 1;
}

// Calls visit(expert, first row, rows of the operand, a reader that knows those) for each expert that has rows.
template <class Visit>
void for_each_expert(const Tensor& offsets_tensor, const Tensor& operand, const Tensor& indices_tensor,
                     const Reader& read, const Visit& visit) {
  const Matrix offsets = read(offsets_tensor);
  const Matrix values = read(operand);
  const Matrix indices = indices_tensor ? read(indices_tensor) : Matrix(0, 0);
  for (int64_t expert = 0; expert + 1 < offsets.cols; ++expert) {
    const int64_t first = index_at(offsets, 0, expert);
    Matrix own(index_at(offsets, 0, expert + 1) - first, values.cols);
    if (own.rows == 0) continue;
    for (int64_t i = 0; i < own.rows; ++i) {
      std::copy_n(values[indices_tensor ? index_at(indices, 0, first + i) : first + i], own.cols, own[i]);
    }
    const Tensor stand_in = operand.row_range(0, own.rows);
    visit(expert, first, stand_in, [&](const Tensor& tensor) { return tensor == stand_in ? own : read(tensor); });
  }
}

}  // namespace

Outcomes twin(const kernel::Route& call, const Reader& read) {
  const Matrix logits = read(call.logits);
  const Matrix bias = call.bias ? read(call.bias) : Matrix(1, logits.cols);
  Outcome experts("experts", call.experts);
  Outcome weights("weights", call.weights);
  for (int64_t token = 0; token < logits.rows; ++token) {
    const auto [p, error] = Probabilities(logits[token], logits.cols, call.sigmoid);
    std::vector<double> scores = p;
    for (int64_t i = 0; i < logits.cols; ++i) scores[i] += bias[0][i];
    const std::vector<int64_t> chosen = choose(call, scores);
    for (int64_t k = 0; k < std::ssize(chosen); ++k) {
      const double weight = call.scale * p[chosen[k]] / normalizer(call, p, chosen);
      experts.set(token, k, static_cast<double>(chosen[k]));
      weights.set(token, k, weight, std::abs(weight) * (2 * error + kFormulaError));
    }
  }
  return {experts, weights};
}

// By the chain rule through both Jacobians, term by term.
Outcomes twin(const kernel::RouteBackward& call, const Reader& read) {
  const kernel::Route& forward = call.forward;
  const Matrix logits = read(forward.logits);
  const Matrix experts = read(forward.experts);
  const Matrix dweights = read(call.dweights);
  Outcome dlogits("dlogits", call.dlogits);
  for (int64_t token = 0; token < logits.rows; ++token) {
    const auto [p, error] = Probabilities(logits[token], logits.cols, forward.sigmoid);
    const std::vector<int64_t> chosen(experts[token], experts[token + 1]);
    const double divisor = normalizer(forward, p, chosen);
    const auto add_through = [&](int64_t expert, double dp) {
      const auto add = [&](int64_t logit, double term) {
        dlogits.value[token][logit] += term;
        dlogits.slack[token][logit] += std::abs(term) * (5 * error + kFormulaError);
      };
      add(expert, dp * p[expert]);
      for (int64_t i = 0; i < logits.cols; ++i) {
        if (!forward.sigmoid || i == expert) add(i, -dp * p[expert] * p[i]);
      }
    };
    for (size_t k = 0; k < chosen.size(); ++k) {
      const double dp = forward.scale * dweights[token][k] / divisor;
      add_through(chosen[k], dp);
      for (size_t j = 0; forward.normalize && j < chosen.size(); ++j)
        add_through(chosen[j], -dp * p[chosen[k]] / divisor);
    }
  }
  return {dlogits};
}

Outcomes twin(const kernel::SortChoices& call, const Reader& read) {
  const Matrix experts = read(call.experts);
  Outcome offsets("offsets", call.offsets);
  Outcome tokens("tokens", call.tokens);
  Outcome places("places", call.places);
  int64_t row = 0;
  for (int64_t expert = 0; expert + 1 < call.offsets.cols; ++expert) {
    for (int64_t token = 0; token < experts.rows; ++token) {
      for (int64_t k = 0; k < experts.cols; ++k) {
        if (index_at(experts, token, k) != expert) continue;
        tokens.set(0, row, static_cast<double>(token));
        places.set(token, k, static_cast<double>(row++));
      }
    }
    offsets.set(0, expert + 1, static_cast<double>(row));
  }
  return {offsets, tokens, places};
}

Outcomes twin(const kernel::GroupedMatmul& call, const Reader& read) {
  const Matrix slots = call.slots ? read(call.slots) : Matrix(0, 0);
  Outcomes outcomes;
  for_each_expert(call.offsets, call.a, call.a_rows, read,
                  [&](int64_t expert, int64_t first, const Tensor& a, const Reader& reader) {
                    const int64_t slot = call.slots ? index_at(slots, 0, expert) : expert;
                    if (slot < 0) return;
                    const WeightMatrix b = call.b.row_range(slot * call.expert_rows, call.expert_rows);
                    const bool quantized = b.format.quantized();
                    const kernel::Matmul product = {.a = a,
                                                    .b = quantized ? Tensor() : b.codes,
                                                    .c = call.c.row_range(first, a.rows),
                                                    .transpose_b = call.transpose_b,
                                                    .accumulate = call.accumulate,
                                                    .alpha = call.alpha,
                                                    .bias = call.bias ? call.bias.row_range(expert, 1) : Tensor(),
                                                    .quantized_b = quantized ? b : WeightMatrix(),
                                                    .may_quantize_a = call.may_quantize_a};
                    outcomes.push_back(twin(product, reader).front());
                  });
  return outcomes;
}

Outcomes twin(const kernel::GroupedOuterProduct& call, const Reader& read) {
  Outcomes outcomes;
  for_each_expert(call.offsets, call.x, call.x_rows, read,
                  [&](int64_t expert, int64_t first, const Tensor& x, const Reader& reader) {
                    const kernel::Matmul product = {.a = call.dy.row_range(first, x.rows),
                                                    .b = x,
                                                    .c = call.dw.row_range(expert * call.dy.cols, call.dy.cols),
                                                    .transpose_a = true,
                                                    .accumulate = true,
                                                    .alpha = call.alpha};
                    outcomes.push_back(twin(product, reader).front());
                  });
  return outcomes;
}

Outcomes twin(const kernel::CombineChoices& call, const Reader& read) {
  const Matrix sorted = read(call.sorted);
  const Matrix places = read(call.places);
  const Matrix weights = call.weights ? read(call.weights) : Matrix(0, 0);
  const Matrix base = call.base ? read(call.base) : Matrix(places.rows, sorted.cols);
  Outcome out("out", call.out);
  for (int64_t token = 0; token < places.rows; ++token) {
    for (int64_t col = 0; col < sorted.cols; ++col) {
      double sum = base[token][col];
      double magnitude = std::abs(sum);
      for (int64_t k = 0; k < places.cols; ++k) {
        const double term = (call.weights ? weights[token][k] : 1) * sorted[index_at(places, token, k)][col];
        sum += term;
        magnitude += std::abs(term);
      }
      out.set(token, col, sum, sum_error(places.cols) * magnitude);
    }
  }
  return {out};
}

Outcomes twin(const kernel::CombineChoicesBackward& call, const Reader& read) {
  const Matrix sorted = read(call.sorted);
  const Matrix places = read(call.places);
  const Matrix weights = read(call.weights);
  const Matrix dout = read(call.dout);
  Outcome dsorted("dsorted", call.dsorted);
  Outcome dweights("dweights", call.dweights);
  for (int64_t token = 0; token < places.rows; ++token) {
    for (int64_t k = 0; k < places.cols; ++k) {
      const int64_t place = index_at(places, token, k);
      const Estimate product = dot(dout[token], sorted[place], sorted.cols);
      dweights.set(token, k, product.value, product.slack);
      for (int64_t col = 0; col < sorted.cols; ++col) {
        const double term = weights[token][k] * dout[token][col];
        dsorted.set(place, col, term, roundoff(DType::F32) * std::abs(term));
      }
    }
  }
  return {dsorted, dweights};
}

}  // namespace ferrule::testing
