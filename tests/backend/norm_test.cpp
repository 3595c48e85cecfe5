#include "backend/rig.h"
#include "core/error.h"

namespace ferrule::testing {
namespace {

double inverse_rms(const double* x, int64_t size, double eps) {
  double squares = 0;
  for (int64_t i = 0; i < size; ++i) squares += x[i] * x[i];
  return 1 / std::sqrt(squares / static_cast<double>(size) + eps);
}

// A mean, a root and a few products.
double norm_error(int64_t size) { return sum_error(size) + kFormulaError; }

// One vector's way back through an RMS norm. dy's own error is relative to dy_size.
struct NormGradient {
  const double* x;
  const double* weight;
  const double* dy;
  const double* dy_size;
  int64_t size;
  double eps;

  void add_to_input(double* dx, double* slack) const {
    const double scale = inverse_rms(x, size, eps);
    double mean = 0;
    double mean_size = 0;
    for (int64_t i = 0; i < size; ++i) {
      mean += dy[i] * weight[i] * x[i] * scale / static_cast<double>(size);
      mean_size += std::abs(dy_size[i] * weight[i] * x[i]) * scale / static_cast<double>(size);
    }
    for (int64_t i = 0; i < size; ++i) {
      const double terms = scale * (std::abs(dy_size[i] * weight[i]) + std::abs(x[i]) * scale * mean_size);
      slack[i] = 2 * norm_error(size) * (terms + std::abs(dx[i]));
      dx[i] += scale * (dy[i] * weight[i] - x[i] * scale * mean);
    }
  }

  void add_to_weight(Outcome& dweight, int64_t vectors) const {
    const double scale = inverse_rms(x, size, eps);
    for (int64_t i = 0; i < size; ++i) {
      dweight.value[0][i] += dy[i] * x[i] * scale;
      dweight.slack[0][i] += (norm_error(size) + sum_error(vectors)) * std::abs(dy_size[i] * x[i]) * scale;
    }
  }
};

Outcome added_to(const char* name, const Tensor& total, int64_t terms, const Reader& read) {
  Outcome outcome(name, total);
  outcome.value = read(total);
  for (int64_t i = 0; i < total.cols; ++i) outcome.slack[0][i] = sum_error(terms) * std::abs(outcome.value[0][i]);
  return outcome;
}

}  // namespace

Outcomes twin(const kernel::AddRmsNorm& call, const Reader& read) {
  Outcomes outcomes;
  Matrix sum = read(call.x);
  if (call.update) {
    const Matrix update = read(call.update);
    for (size_t i = 0; i < sum.values.size(); ++i) {
      sum.values[i] = rounded(sum.values[i] + update.values[i], call.sum.dtype);
    }
    outcomes.emplace_back("sum", call.sum).value = sum;
  }
  const Matrix weight = read(call.weight);
  Outcome& y = outcomes.emplace_back("y", call.y);
  for (int64_t row = 0; row < sum.rows; ++row) {
    const double scale = inverse_rms(sum[row], sum.cols, call.eps);
    for (int64_t col = 0; col < sum.cols; ++col) {
      const double value = weight[0][col] * sum[row][col] * scale;
      y.set(row, col, value, norm_error(sum.cols) * std::abs(value));
    }
  }
  return outcomes;
}

Outcomes twin(const kernel::AddRmsNormBackward& call, const Reader& read) {
  const Matrix sum = read(call.sum);
  const Matrix weight = read(call.weight);
  const Matrix dy = read(call.dy);
  Outcomes outcomes = {Outcome("dx", call.dx)};
  if (call.dsum) outcomes[0].value = read(call.dsum);
  if (call.dweight) outcomes.push_back(added_to("dweight", call.dweight, sum.rows, read));
  for (int64_t row = 0; row < sum.rows; ++row) {
    const NormGradient gradient = {sum[row], weight[0], dy[row], dy[row], sum.cols, call.eps};
    gradient.add_to_input(outcomes[0].value[row], outcomes[0].slack[row]);
    if (call.dweight) gradient.add_to_weight(outcomes[1], sum.rows);
  }
  return outcomes;
}

Outcomes twin(const kernel::RopeTable& call, const Reader& read) {
  const Matrix positions = read(call.positions);
  const Matrix frequencies = read(call.frequencies);
  Outcome rotation("rotation", call.rotation);
  for (int64_t token = 0; token < positions.cols; ++token) {
    for (int64_t i = 0; i < frequencies.cols; ++i) {
      const double angle = static_cast<float>(positions[0][token] * frequencies[0][i]);
      rotation.set(token, i, call.magnitude * std::cos(angle), kFormulaError * call.magnitude);
      rotation.set(token, frequencies.cols + i, call.magnitude * std::sin(angle), kFormulaError * call.magnitude);
    }
  }
  return {rotation};
}

Outcomes twin(const kernel::NormRope& call, const Reader& read) {
  const Matrix rotation = read(call.rotation);
  const int64_t size = rotation.cols;
  const int64_t half = size / 2;
  Matrix qk = read(call.qk);
  Outcome out("out", call.out);
  for (int64_t first = 0; first < qk.cols; first += size) {
    const Tensor& head_weight = first < call.query_heads * size ? call.q_weight : call.k_weight;
    const Matrix weight = head_weight ? read(head_weight) : Matrix(0, 0);
    for (int64_t token = 0; token < qk.rows; ++token) {
      double* x = qk[token] + first;
      const double scale = inverse_rms(x, size, call.eps);
      for (int64_t i = 0; head_weight && i < size; ++i) x[i] *= scale * weight[0][i];
      for (int64_t i = 0; i < half; ++i) {
        const double cos = rotation[token][i];
        const double sin = rotation[token][half + i];
        const double slack = norm_error(size) * std::hypot(cos, sin) * std::hypot(x[i], x[half + i]);
        out.set(token, first + i, x[i] * cos - x[half + i] * sin, slack);
        out.set(token, first + half + i, x[half + i] * cos + x[i] * sin, slack);
      }
    }
  }
  return {out};
}

Outcomes twin(const kernel::NormRopeBackward& call, const Reader& read) {
  const kernel::NormRope& forward = call.forward;
  const Matrix rotation = read(forward.rotation);
  const Matrix dout = read(call.dqk);
  const Matrix qk = forward.q_weight ? read(forward.qk) : Matrix(0, 0);
  const int64_t size = rotation.cols;
  const int64_t half = size / 2;
  const int64_t vectors = call.dqk.count() / size;
  Outcomes outcomes = {Outcome("dqk", call.dqk)};
  if (call.dq_weight) {
    outcomes.push_back(added_to("dq_weight", call.dq_weight, vectors, read));
    outcomes.push_back(added_to("dk_weight", call.dk_weight, vectors, read));
  }
  std::vector<double> dy(size);
  std::vector<double> dy_size(size);
  for (int64_t first = 0; first < dout.cols; first += size) {
    const bool is_query = first < forward.query_heads * size;
    const Matrix weight = forward.q_weight ? read(is_query ? forward.q_weight : forward.k_weight) : Matrix(0, 0);
    for (int64_t token = 0; token < dout.rows; ++token) {
      const double* d = dout[token] + first;
      for (int64_t i = 0; i < half; ++i) {
        const double cos = rotation[token][i];
        const double sin = rotation[token][half + i];
        dy[i] = d[i] * cos + d[half + i] * sin;
        dy[half + i] = d[half + i] * cos - d[i] * sin;
        dy_size[i] = dy_size[half + i] = std::hypot(dy[i], dy[half + i]);
      }
      if (!forward.q_weight) {
        for (int64_t i = 0; i < size; ++i) outcomes[0].set(token, first + i, dy[i], kFormulaError * dy_size[i]);
        continue;
      }
      const NormGradient gradient = {qk[token] + first, weight[0], dy.data(), dy_size.data(), size, forward.eps};
      gradient.add_to_input(outcomes[0].value[token] + first, outcomes[0].slack[token] + first);
      if (call.dq_weight) gradient.add_to_weight(outcomes[is_query ? 1 : 2], vectors);
    }
  }
  return outcomes;
}

namespace {

// Large enough to show if it is left out.
constexpr float kEps = 0.01F;

TEST_P(KernelTest, AddRmsNormForwardAndBackward) {
  struct Size {
    int64_t rows;
    int64_t cols;
    Layout layout;
  };
  for (const auto [rows, cols, layout] : {Size{1, 1, Layout::Dense},
                                          {3, 8, Layout::Ragged},
                                          {9, 131, Layout::Ragged},
                                          {1, 1024, Layout::Dense},
                                          {67, 576, Layout::Dense},
                                          {600, 40, Layout::Padded},
                                          {5, 4096, Layout::Padded},
                                          {2, 16392, Layout::Dense}}) {
    SCOPED_TRACE(format_text("{} x {}", rows, cols));
    start_case(layout);
    const Tensor x = random(rows, cols);
    const Tensor weight = random(1, cols);
    const Tensor sum = output(rows, cols);
    check(kernel::AddRmsNorm{.x = x, .weight = weight, .eps = kEps, .y = output(rows, cols)});
    check(kernel::AddRmsNorm{x, random(rows, cols), weight, kEps, sum, output(rows, cols)});
    const Tensor dy = random(rows, cols);
    for (int options = 0; options < 4; ++options) {
      check(kernel::AddRmsNormBackward{sum, weight, kEps, dy, (options & 1) != 0 ? x : Tensor(), output(rows, cols),
                                       (options & 2) != 0 ? random(1, cols, 1, DType::F32) : Tensor()});
    }
  }
}

TEST_P(KernelTest, RopeTable) {
  for (const int64_t half : {1, 5, 64}) {
    for (const Layout layout : kLayouts) {
      start_case(layout);
      const Tensor frequencies = output(1, half, DType::F32);
      write(frequencies,
            [&](int64_t, int64_t i) { return std::pow(1e6, -static_cast<double>(i) / static_cast<double>(half)); });
      const Tensor positions = integers({0, 1, 2, 0, 77, 4095, 40959, 131071, 1000003});
      check(kernel::RopeTable{positions, frequencies, half == 5 ? 1.25F : 1, output(9, 2 * half, DType::F32)});
    }
  }
}

TEST_P(KernelTest, NormRopeForwardAndBackward) {
  struct Size {
    int64_t tokens;
    int64_t query_heads;
    int64_t key_heads;
    int64_t head_dim;
    Layout layout;
  };
  for (const auto [tokens, query_heads, key_heads, head_dim, layout] : {Size{1, 1, 1, 2, Layout::Dense},
                                                                        {5, 4, 2, 2, Layout::Ragged},
                                                                        {7, 3, 1, 38, Layout::Ragged},
                                                                        {1, 16, 8, 128, Layout::Padded},
                                                                        {50, 9, 3, 64, Layout::Padded},
                                                                        {70, 4, 2, 128, Layout::Dense},
                                                                        {4, 2, 2, 80, Layout::Dense},
                                                                        {3, 2, 1, 256, Layout::Dense}}) {
    for (const bool normed : {false, true}) {
      SCOPED_TRACE(format_text("{} tokens, heads of {}, normed: {}", tokens, head_dim, normed));
      start_case(layout);
      const int64_t cols = (query_heads + key_heads) * head_dim;
      kernel::NormRope forward = {.qk = random(tokens, cols),
                                  .rotation = random(tokens, head_dim, 0.7, DType::F32),
                                  .query_heads = query_heads,
                                  .q_weight = normed ? random(1, head_dim) : Tensor(),
                                  .k_weight = normed ? random(1, head_dim) : Tensor(),
                                  .eps = kEps,
                                  .out = output(tokens, cols)};
      check(forward);
      check(kernel::NormRopeBackward{forward, random(tokens, cols)});
      if (normed) {
        check(kernel::NormRopeBackward{forward, random(tokens, cols), random(1, head_dim, 1, DType::F32),
                                       random(1, head_dim, 1, DType::F32)});
      }
      forward.out = forward.qk;
      check(forward);
    }
  }
}

TEST_P(KernelTest, NormScratchGrowsWithTokens) {
  expect_scratch_grows_with(10000, [](int64_t tokens) {
    const Tensor x = shape(tokens, 1024);
    return kernel::AddRmsNormBackward{x, shape(1, 1024), kEps, x, x, x, shape(1, 1024, DType::F32)};
  });
  expect_scratch_grows_with(10000, [](int64_t tokens) {
    const Tensor qk = shape(tokens, 3072);
    const Tensor dweight = shape(1, 128, DType::F32);
    const kernel::NormRope forward = {qk, shape(tokens, 128, DType::F32), 16, shape(1, 128), shape(1, 128), kEps, qk};
    return kernel::NormRopeBackward{forward, qk, dweight, dweight};
  });
}

}  // namespace
}  // namespace ferrule::testing
