#include <numeric>

#include "backend/estimates.h"
#include "backend/head_products.h"

namespace ferrule::testing {
namespace {

using kernel::kCacheBlockTokens;
using Indices = std::vector<int64_t>;

// For each token, the rows of positions 0 to its own.
std::vector<Indices> visible_rows(const kernel::KeyRows& keys, const Reader& read) {
  const Matrix positions = read(keys.positions);
  const Matrix offsets = keys.block_table ? read(keys.offsets) : Matrix(0, 0);
  const Matrix blocks = keys.block_table ? read(keys.block_table) : Matrix(0, 0);
  std::vector<Indices> visible(positions.cols);
  int64_t sequence = 0;
  for (int64_t token = 0; token < positions.cols; ++token) {
    Indices& rows = visible[token];
    rows.resize(static_cast<size_t>(positions[0][token]) + 1);
    std::iota(rows.begin(), rows.end(), keys.block_table ? 0 : token + 1 - std::ssize(rows));
    if (!keys.block_table) continue;
    while (offsets[0][sequence + 1] <= static_cast<double>(token)) ++sequence;
    for (int64_t& row : rows) {
      row =
          static_cast<int64_t>(blocks[sequence][row / kCacheBlockTokens]) * kCacheBlockTokens + row % kCacheBlockTokens;
    }
  }
  return visible;
}

std::vector<Indices> attended_rows(const kernel::LatentAttention& call, const Reader& read) {
  std::vector<Indices> visible = visible_rows(call.keys, read);
  if (!call.chosen) return visible;
  const Matrix chosen = read(call.chosen);
  std::vector<Indices> attended(chosen.rows);
  for (int64_t token = 0; token < chosen.rows; ++token) {
    for (int64_t i = 0; i < chosen.cols && chosen[token][i] >= 0; ++i) {
      attended[token].push_back(visible[token].at(static_cast<size_t>(chosen[token][i])));
    }
  }
  return attended;
}

}  // namespace

Outcomes twin(const kernel::RotateHeads& call, const Reader& read) {
  const Matrix rotation = read(call.rotation);
  const int64_t half = rotation.cols / 2;
  Outcomes outcomes;
  for (int64_t head = 0; head < call.heads; ++head) {
    Outcome& turned = outcomes.emplace_back("x", call.x.col_range(head * call.step, rotation.cols));
    const Matrix x = read(turned.tensor);
    for (int64_t row = 0; row < x.rows; ++row) {
      for (int64_t i = 0; i < half; ++i) {
        const int64_t low = call.interleaved ? 2 * i : i;
        const int64_t high = call.interleaved ? low + 1 : low + half;
        const double cos = rotation[row][i];
        const double sin = call.inverse ? -rotation[row][half + i] : rotation[row][half + i];
        const double slack = kFormulaError * std::hypot(cos, sin) * std::hypot(x[row][low], x[row][high]);
        turned.set(row, low, x[row][low] * cos - x[row][high] * sin, slack);
        turned.set(row, high, x[row][high] * cos + x[row][low] * sin, slack);
      }
    }
  }
  return outcomes;
}

Outcomes twin(const kernel::LayerNorm& call, const Reader& read) {
  const Matrix x = read(call.x);
  const Matrix weight = read(call.weight);
  const Matrix bias = read(call.bias);
  const std::vector<double> shares(x.cols, 1 / static_cast<double>(x.cols));
  Outcome y("y", call.y);
  for (int64_t row = 0; row < x.rows; ++row) {
    const Estimate mean = dot(x[row], shares.data(), x.cols);
    double variance = 0;
    for (int64_t col = 0; col < x.cols; ++col) variance += shares[col] * std::pow(x[row][col] - mean.value, 2);
    for (int64_t col = 0; col < x.cols; ++col) {
      const double factor = weight[0][col] / std::sqrt(variance + call.eps);
      const double normed = factor * (x[row][col] - mean.value);
      y.set(row, col, normed + bias[0][col],
            std::abs(factor) * mean.slack + (sum_error(x.cols) + kFormulaError) * std::abs(normed));
    }
  }
  return {y};
}

Outcomes twin(const kernel::HeadMatmul& call, const Reader& read) {
  Outcomes outcomes;
  for (int64_t head = 0; head < call.heads; ++head) outcomes.push_back(twin(head_product(call, head), read).front());
  return outcomes;
}

Outcomes twin(const kernel::StoreKeyRows& call, const Reader& read) {
  Outcomes outcomes;
  for (const Indices& rows : visible_rows(call.cache, read)) {
    const Matrix x = read(call.x.row_range(std::ssize(outcomes), 1));
    outcomes.emplace_back("a cache row", call.cache.rows.row_range(rows.back(), 1)).value = x;
  }
  return outcomes;
}

// It allows for no rounding, so the inputs must make every score exact in float32.
Outcomes twin(const kernel::ChooseKeys& call, const Reader& read) {
  const Matrix q = read(call.q);
  const Matrix weights = read(call.weights);
  const Matrix keys = read(call.keys.rows);
  const std::vector<Indices> visible = visible_rows(call.keys, read);
  Outcome chosen("chosen", call.chosen);
  for (int64_t token = 0; token < q.rows; ++token) {
    std::vector<double> scores;
    for (const int64_t row : visible[token]) {
      double& score = scores.emplace_back();
      for (int64_t head = 0; head < weights.cols; ++head) {
        score += weights[token][head] *
                 std::max(0.0, std::inner_product(keys[row], keys[row + 1], q[token] + head * keys.cols, 0.0));
      }
    }
    Indices best(scores.size());
    std::iota(best.begin(), best.end(), 0);
    std::ranges::stable_sort(best, std::greater(), [&](int64_t position) { return scores[position]; });
    best.resize(std::min<int64_t>(std::ssize(best), call.chosen.cols));
    std::ranges::sort(best);
    best.resize(call.chosen.cols, -1);
    std::ranges::copy(best, chosen.value[token]);
  }
  return {chosen};
}

Outcomes twin(const kernel::LatentAttention& call, const Reader& read) {
  const Matrix q = read(call.q);
  const Matrix keys = read(call.keys.rows);
  const std::vector<Indices> attended = attended_rows(call, read);
  Outcome out("out", call.out);
  Outcome log_sum_exp("log_sum_exp", call.log_sum_exp);
  for (int64_t token = 0; token < q.rows; ++token) {
    const Indices& rows = attended[token];
    for (int64_t head = 0; head < q.cols / keys.cols; ++head) {
      std::vector<Estimate> products;
      for (const int64_t row : rows) products.push_back(dot(q[token] + head * keys.cols, keys[row], keys.cols));
      const SoftmaxEstimate softmax(products, call.scale, call.q.dtype);
      for (size_t i = 0; i < rows.size(); ++i) {
        add_scaled(out, token, head * call.value_dim, softmax.shares[i], keys[rows[i]], call.value_dim);
      }
      if (call.log_sum_exp) log_sum_exp.set(token, head, softmax.log_divisor.value, softmax.log_divisor.slack);
    }
  }
  if (!call.log_sum_exp) return {out};
  return {out, log_sum_exp};
}

// It starts from the forward call's stored results, as the devices do.
Outcomes twin(const kernel::LatentAttentionBackward& call, const Reader& read) {
  const kernel::LatentAttention& forward = call.forward;
  const Matrix q = read(forward.q);
  const Matrix keys = read(forward.keys.rows);
  const Matrix out = read(forward.out);
  const Matrix log_sum_exp = read(forward.log_sum_exp);
  const Matrix dout = read(call.dout);
  const std::vector<Indices> attended = attended_rows(forward, read);
  const int64_t values = forward.value_dim;
  const int64_t terms = q.rows * log_sum_exp.cols;
  Outcome dq("dq", call.dq);
  Outcome dkeys("dkeys", call.dkeys);
  dkeys.value = read(call.dkeys);
  std::ranges::transform(dkeys.value.values, dkeys.slack.values.begin(),
                         [&](double start) { return sum_error(terms) * std::abs(start); });
  for (int64_t token = 0; token < q.rows; ++token) {
    for (int64_t head = 0; head < log_sum_exp.cols; ++head) {
      const double* own_q = q[token] + head * keys.cols;
      const double* own_dout = dout[token] + head * values;
      const Estimate mean = dot(own_dout, out[token] + head * values, values);
      for (const int64_t row : attended[token]) {
        const ScoreGradient gradient(dot(own_q, keys[row], keys.cols), forward.scale, log_sum_exp[token][head],
                                     dot(own_dout, keys[row], values), mean, forward.q.dtype, terms);
        add_scaled(dq, token, head * keys.cols, gradient.dscore, keys[row], keys.cols);
        add_scaled(dkeys, row, 0, gradient.dscore, own_q, keys.cols);
        add_scaled(dkeys, row, 0, gradient.share, own_dout, values);
      }
    }
  }
  return {dq, dkeys};
}

}  // namespace ferrule::testing
