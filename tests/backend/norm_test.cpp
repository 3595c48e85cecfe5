#include "backend/finite_differences.h"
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

Matrix weight_of(const Tensor& stored, double offset, const Reader& read) {
  Matrix weight = stored ? read(stored) : Matrix(0, 0);
  for (double& value : weight.values) value += offset;
  return weight;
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
  const Matrix weight = weight_of(call.weight, call.weight_offset, read);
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
  const Matrix weight = weight_of(call.weight, call.weight_offset, read);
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

Outcomes twin(const kernel::AddNormed& call, const Reader& read) {
  const Matrix x = read(call.x);
  const Matrix update = read(call.update);
  const Matrix weight = weight_of(call.weight, call.weight_offset, read);
  const double scale = call.scale ? read(call.scale)[0][0] : 1;
  Outcome out("out", call.out);
  for (int64_t row = 0; row < x.rows; ++row) {
    const double inverse = inverse_rms(update[row], x.cols, call.eps);
    for (int64_t col = 0; col < x.cols; ++col) {
      const double normed = weight[0][col] * update[row][col] * inverse;
      out.set(row, col, scale * (x[row][col] + normed),
              std::abs(scale) * (norm_error(x.cols) * std::abs(normed) + kFormulaError * std::abs(x[row][col])));
    }
  }
  return {out};
}

Outcomes twin(const kernel::GatedRmsNorm& call, const Reader& read) {
  const Matrix x = read(call.x);
  const Matrix gates = read(call.gate);
  const Matrix weight = read(call.weight);
  Outcome y("y", call.y);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t first = 0; first < x.cols; first += weight.cols) {
      const double scale = inverse_rms(x[row] + first, weight.cols, call.eps);
      for (int64_t i = 0; i < weight.cols; ++i) {
        const double gate = gates[row][first + i];
        const double value = weight[0][i] * x[row][first + i] * scale * gate * sigmoid(gate);
        y.set(row, first + i, value, (norm_error(weight.cols) + exp_error(gate)) * std::abs(value));
      }
    }
  }
  return {y};
}

Outcomes twin(const kernel::GatedRmsNormBackward& call, const Reader& read) {
  const Matrix x = read(call.forward.x);
  const Matrix gates = read(call.forward.gate);
  const Matrix weight = read(call.forward.weight);
  const Matrix dy = read(call.dy);
  const int64_t size = weight.cols;
  const int64_t vectors = call.dy.count() / size;
  Outcomes outcomes = {Outcome("dx", call.dx), Outcome("dgate", call.dgate)};
  if (call.dweight) outcomes.push_back(added_to("dweight", call.dweight, vectors, read));
  std::vector<double> dnormed(size);
  std::vector<double> dnormed_size(size);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t first = 0; first < x.cols; first += size) {
      const double scale = inverse_rms(x[row] + first, size, call.forward.eps);
      for (int64_t i = 0; i < size; ++i) {
        const double gate = gates[row][first + i];
        const double outer = dy[row][first + i] * weight[0][i] * x[row][first + i] * scale;
        outcomes[1].set(row, first + i, outer * silu_slope(gate),
                        std::abs(outer) * (silu_slope_slack(gate) + norm_error(size) * std::abs(silu_slope(gate))));
        dnormed[i] = dy[row][first + i] * gate * sigmoid(gate);
        dnormed_size[i] = dnormed[i] * (1 + exp_error(gate) / norm_error(size));
      }
      const NormGradient gradient = {x[row] + first,      weight[0], dnormed.data(),
                                     dnormed_size.data(), size,      call.forward.eps};
      gradient.add_to_input(outcomes[0].value[row] + first, outcomes[0].slack[row] + first);
      if (call.dweight) gradient.add_to_weight(outcomes[2], vectors);
    }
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
  const int64_t size = call.head_dim();
  const int64_t half = rotation.cols / 2;
  Matrix qk = read(call.qk);
  Outcome out("out", call.out);
  for (int64_t first = 0; first < qk.cols; first += size) {
    const Tensor& head_weight = first < call.query_heads * size ? call.q_weight : call.k_weight;
    const Matrix weight = weight_of(head_weight, call.weight_offset, read);
    for (int64_t token = 0; token < qk.rows; ++token) {
      double* x = qk[token] + first;
      const double scale = inverse_rms(x, size, call.eps);
      for (int64_t i = 0; head_weight && i < size; ++i) x[i] *= scale * weight[0][i];
      for (int64_t i = 2 * half; i < size; ++i) out.set(token, first + i, x[i], norm_error(size) * std::abs(x[i]));
      for (int64_t i = 0; i < half; ++i) {
        const double cos = rotation[token][i];
        const double sin = rotation[token][half + i];
        const double slack = norm_error(size) * std::hypot(cos, sin) * std::hypot(x[i], x[half + i]);
        out.set(token, first + i, x[i] * cos - x[half + i] * sin, slack);
        out.set(token, first + half + i, x[half + i] * cos + x[i] * sin, slack);
      }
    }
  }
  if (!call.v) return {out};
  const Matrix v = read(call.v);
  Outcome v_out("v_out", call.v_out);
  for (int64_t token = 0; token < v.rows; ++token) {
    for (int64_t first = 0; first < v.cols; first += size) {
      const double scale = inverse_rms(v[token] + first, size, call.eps);
      for (int64_t col = first; col < first + size; ++col) {
        v_out.set(token, col, v[token][col] * scale, norm_error(size) * std::abs(v[token][col] * scale));
      }
    }
  }
  return {out, v_out};
}

Outcomes twin(const kernel::NormRopeBackward& call, const Reader& read) {
  const kernel::NormRope& forward = call.forward;
  const Matrix rotation = read(forward.rotation);
  const Matrix dout = read(call.dqk);
  const Matrix qk = forward.q_weight ? read(forward.qk) : Matrix(0, 0);
  const int64_t size = forward.head_dim();
  const int64_t half = rotation.cols / 2;
  const int64_t vectors = call.dqk.count() / size;
  Outcomes outcomes = {Outcome("dqk", call.dqk)};
  if (call.dq_weight) outcomes.push_back(added_to("dq_weight", call.dq_weight, vectors, read));
  if (call.dk_weight) outcomes.push_back(added_to("dk_weight", call.dk_weight, vectors, read));
  std::vector<double> dy(size);
  std::vector<double> dy_size(size);
  for (int64_t first = 0; first < dout.cols; first += size) {
    const bool is_query = first < forward.query_heads * size;
    const Matrix weight = weight_of(is_query ? forward.q_weight : forward.k_weight, forward.weight_offset, read);
    for (int64_t token = 0; token < dout.rows; ++token) {
      const double* d = dout[token] + first;
      for (int64_t i = 2 * half; i < size; ++i) {
        dy[i] = d[i];
        dy_size[i] = std::abs(d[i]);
      }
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
      if (is_query ? call.dq_weight : call.dk_weight)
        gradient.add_to_weight(is_query ? outcomes[1] : outcomes.back(), vectors);
    }
  }
  if (!forward.v) return outcomes;
  const Matrix v = read(forward.v);
  const Matrix dv_out = read(call.dv);
  const std::vector<double> ones(size, 1);
  Outcome& dv = outcomes.emplace_back("dv", call.dv);
  for (int64_t token = 0; token < v.rows; ++token) {
    for (int64_t first = 0; first < v.cols; first += size) {
      const double* d = dv_out[token] + first;
      const NormGradient gradient = {v[token] + first, ones.data(), d, d, size, forward.eps};
      gradient.add_to_input(dv.value[token] + first, dv.slack[token] + first);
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
    check(kernel::AddRmsNorm{x, dy, weight, kEps, sum, output(rows, cols), 1});
    check(kernel::AddRmsNormBackward{sum, weight, kEps, dy, x, output(rows, cols), random(1, cols, 1, DType::F32), 1});
  }
}

TEST_P(KernelTest, AddNormed) {
  size_t turn = 0;
  for (const auto [rows, cols] :
       {std::array<int64_t, 2>{1, 1}, {600, 40}, {9, 131}, {1, 5376}, {35, 1152}, {3, 8}, {2, 16392}}) {
    SCOPED_TRACE(format_text("{} x {}", rows, cols));
    start_case(kLayouts.at(turn++ % kLayouts.size()));
    kernel::AddNormed call = {.x = random(rows, cols),
                              .update = random(rows, cols, 3),
                              .weight = random(1, cols),
                              .eps = kEps,
                              .out = output(rows, cols)};
    check(call);
    call.weight_offset = 1;
    call.scale = random(1, 1, 1, DType::F32);
    check_again_after(call, [&] { write(call.scale, 0, 0, 0.3); });
  }
}

TEST_P(KernelTest, GatedRmsNormForwardAndBackward) {
  struct Size {
    int64_t rows;
    int64_t heads;
    int64_t head_dim;
    Layout layout;
  };
  for (const auto [rows, heads, head_dim, layout] : {Size{1, 1, 1, Layout::Dense},
                                                     {7, 3, 19, Layout::Ragged},
                                                     {300, 2, 24, Layout::Padded},
                                                     {1, 32, 128, Layout::Dense},
                                                     {9, 32, 128, Layout::Padded},
                                                     {3, 2, 128, Layout::Ragged},
                                                     {5, 2, 256, Layout::Dense}}) {
    SCOPED_TRACE(format_text("{} x {} heads of {}", rows, heads, head_dim));
    start_case(layout);
    const int64_t cols = heads * head_dim;
    const kernel::GatedRmsNorm forward = {random(rows, cols), random(rows, cols + 8, 4).col_range(8, cols),
                                          random(1, head_dim), kEps, output(rows, cols)};
    kernel::GatedRmsNormBackward backward = {forward, random(rows, cols), output(rows, cols), output(rows, cols)};
    check(backward);
    backward.dweight = random(1, head_dim, 1, DType::F32);
    check(backward);
    check(forward);
    if (rows > 100) expect_same_bits({backward}, {backward});
  }
}

TEST_P(KernelTest, NormTwinsMatchFiniteDifferences) {
  start_case(Layout::Dense);
  const Reader reader = [this](const Tensor& tensor) { return read(tensor); };
  const auto zeros = [&] { return random(1, 6, 0, DType::F32); };
  const kernel::GatedRmsNorm norm = {random(3, 12), random(3, 12), random(1, 6), kEps, output(3, 12)};
  const kernel::GatedRmsNormBackward gated = {norm, random(3, 12), output(3, 12), output(3, 12), zeros()};
  expect_twins_agree(gated, gated.dy, {{norm.x, gated.dx}, {norm.gate, gated.dgate}, {norm.weight, gated.dweight}},
                     reader);
  const kernel::NormRope rope = {
      random(3, 18), random(3, 4, 0.7, DType::F32), 2, random(1, 6), random(1, 6), kEps, output(3, 18), 2, 1};
  const kernel::NormRopeBackward partial = {rope, random(3, 18), zeros(), zeros()};
  expect_twins_agree(partial, partial.dqk,
                     {{rope.qk, partial.dqk}, {rope.q_weight, partial.dq_weight}, {rope.k_weight, partial.dk_weight}},
                     reader);
  kernel::NormRopeBackward with_values = partial;
  with_values.forward.v = random(3, 12);
  with_values.forward.v_out = output(3, 12);
  with_values.dv = random(3, 12);
  expect_twins_agree(with_values, with_values.dv, {{with_values.forward.v, with_values.dv}}, reader);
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
    int64_t unrotated = 0;
    float weight_offset = 0;
  };
  for (const auto [tokens, query_heads, key_heads, head_dim, layout, unrotated, weight_offset] :
       {Size{1, 1, 1, 2, Layout::Dense},
        {5, 4, 2, 2, Layout::Ragged},
        {7, 3, 1, 38, Layout::Ragged},
        {1, 16, 8, 128, Layout::Padded},
        {50, 9, 3, 64, Layout::Padded},
        {70, 4, 2, 128, Layout::Dense},
        {4, 2, 2, 80, Layout::Dense},
        {3, 2, 1, 256, Layout::Dense},
        {6, 2, 1, 128, Layout::Dense, 0, 1},
        {7, 3, 1, 37, Layout::Ragged, 31, 1},
        {5, 2, 2, 64, Layout::Padded, 32, 0},
        {1, 16, 4, 256, Layout::Dense, 192, 1},
        {20, 8, 2, 256, Layout::Padded, 192, 1},
        {9, 8, 1, 512, Layout::Padded},
        {3, 2, 1, 510, Layout::Ragged},
        {5, 3, 0, 38, Layout::Ragged},
        {40, 8, 0, 256, Layout::Dense},
        {1, 8, 0, 512, Layout::Dense}}) {
    for (const bool normed : {false, true}) {
      SCOPED_TRACE(format_text("{} tokens, heads of {}, normed: {}", tokens, head_dim, normed));
      start_case(layout);
      const int64_t cols = (query_heads + key_heads) * head_dim;
      kernel::NormRope forward = {.qk = random(tokens, cols),
                                  .rotation = random(tokens, head_dim - unrotated, 0.7, DType::F32),
                                  .query_heads = query_heads,
                                  .q_weight = normed ? random(1, head_dim) : Tensor(),
                                  .k_weight = normed && key_heads > 0 ? random(1, head_dim) : Tensor(),
                                  .eps = kEps,
                                  .out = output(tokens, cols),
                                  .unrotated = unrotated,
                                  .weight_offset = weight_offset};
      check(forward);
      check(kernel::NormRopeBackward{forward, random(tokens, cols)});
      if (normed) {
        check(kernel::NormRopeBackward{forward, random(tokens, cols), random(1, head_dim, 1, DType::F32),
                                       key_heads > 0 ? random(1, head_dim, 1, DType::F32) : Tensor()});
      }
      forward.out = forward.qk;
      check(forward);
    }
  }
}

TEST_P(KernelTest, NormRopeWithNormedValues) {
  struct Size {
    int64_t tokens;
    int64_t query_heads;
    int64_t key_heads;
    int64_t head_dim;
    Layout layout;
    int64_t unrotated = 0;
    float weight_offset = 0;
    bool normed = true;
  };
  for (const auto [tokens, query_heads, key_heads, head_dim, layout, unrotated, weight_offset, normed] :
       {Size{1, 1, 1, 2, Layout::Dense},
        {7, 3, 1, 37, Layout::Ragged, 31, 1},
        {70, 4, 2, 64, Layout::Padded, 32, 1},
        {5, 2, 2, 128, Layout::Dense, 0, 0, false},
        {1, 32, 16, 256, Layout::Dense},
        {9, 8, 2, 512, Layout::Padded}}) {
    for (const bool keys_are_values : {false, true}) {
      SCOPED_TRACE(format_text("{} tokens, heads of {}, keys are values: {}", tokens, head_dim, keys_are_values));
      start_case(layout);
      const int64_t q_cols = query_heads * head_dim;
      const int64_t v_cols = key_heads * head_dim;
      const int64_t cols = q_cols + v_cols;
      const Tensor qkv = random(tokens, cols + v_cols);
      const Tensor results = output(tokens, qkv.cols);
      kernel::NormRope forward = {.qk = qkv.col_range(0, cols),
                                  .rotation = random(tokens, head_dim - unrotated, 0.7, DType::F32),
                                  .query_heads = query_heads,
                                  .q_weight = normed ? random(1, head_dim) : Tensor(),
                                  .k_weight = normed ? random(1, head_dim) : Tensor(),
                                  .eps = kEps,
                                  .out = results.col_range(0, cols),
                                  .unrotated = unrotated,
                                  .weight_offset = weight_offset,
                                  .v = qkv.col_range(keys_are_values ? q_cols : cols, v_cols),
                                  .v_out = results.col_range(cols, v_cols)};
      check(forward);
      for (const bool trains_weights : {false, true}) {
        const Tensor dqkv = random(tokens, qkv.cols);
        const auto dweight = [&] { return normed && trains_weights ? random(1, head_dim, 1, DType::F32) : Tensor(); };
        check(kernel::NormRopeBackward{forward, dqkv.col_range(0, cols), dweight(), dweight(),
                                       dqkv.col_range(cols, v_cols)});
      }
      if (keys_are_values) continue;
      forward.out = forward.qk;
      forward.v_out = forward.v;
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
