#include "backend/rig.h"

namespace ferrule::testing {

Outcomes twin(const kernel::SumSquares& call, const Reader& read) {
  double sum = 0;
  for (const double value : read(call.x).values) sum += value * value;
  Outcome total("total", call.total);
  total.set(0, 0, sum, kFormulaError * sum);
  return {total};
}

Outcomes twin(const kernel::AdamW& call, const Reader& read) {
  const Matrix gradient = read(call.gradient);
  const Matrix old_master = read(call.master);
  const Matrix old_m = read(call.m);
  const Matrix old_v = read(call.v);
  Outcome master("master", call.master);
  Outcome m("m", call.m);
  Outcome v("v", call.v);
  for (int64_t i = 0; i < gradient.cols; ++i) {
    const double g = gradient[0][i] * call.gradient_scale;
    m.set(0, i, call.beta1 * old_m[0][i] + (1.0 - call.beta1) * g,
          kFormulaError * (std::abs(old_m[0][i]) + std::abs(g)));
    const double second = call.beta2 * old_v[0][i] + (1.0 - call.beta2) * g * g;
    v.set(0, i, second, kFormulaError * second);
    const double rate = call.learning_rate / (call.correction1 * (std::sqrt(second / call.correction2) + call.eps));
    const double decayed = old_master[0][i] * (1 - double{call.learning_rate} * call.weight_decay);
    master.set(0, i, decayed - rate * m.value[0][i], kFormulaError * std::abs(decayed) + 2 * rate * m.slack[0][i]);
  }
  Outcomes outcomes = {master, m, v, Outcome("gradient", call.gradient)};
  if (call.working) {
    master.name = "working";
    master.tensor = call.working;
    outcomes.push_back(master);
  }
  return outcomes;
}

namespace {

TEST_P(KernelTest, SumSquares) {
  for (const int64_t size : {1, 7, 4096, 100003}) {
    for (const Layout layout : {Layout::Dense, Layout::Ragged}) {
      start_case(layout);
      const Tensor x = random(1, size, 1, DType::F32);
      check(kernel::SumSquares{x, output(1, 1, DType::F32)});
      // The trainer finds bad gradients by their norm.
      for (const double bad : {kInfinity, kNan}) {
        write(x, 0, size - 1, bad);
        check(kernel::SumSquares{x, output(1, 1, DType::F32)});
      }
    }
  }
  expect_scratch_grows_with(int64_t{1} << 33, [](int64_t size) {
    return kernel::SumSquares{shape(1, size, DType::F32), shape(1, 1, DType::F32)};
  });
}

// Equal terms round the same way each time, so a running float32 sum drifts.
TEST_P(KernelTest, SumSquaresOfALongBuffer) {
  start_case(Layout::Dense);
  const Tensor x = output(1, 2000003, DType::F32);
  write(x, [](int64_t, int64_t) { return 0.3; });
  check(kernel::SumSquares{x, output(1, 1, DType::F32)});
}

TEST_P(KernelTest, AdamW) {
  for (const int64_t size : {1, 7, 4096, 50003}) {
    for (const Layout layout : {Layout::Dense, Layout::Ragged}) {
      start_case(layout);
      const Tensor v = output(1, size, DType::F32);
      write(v, [](int64_t, int64_t i) { return i % 5 == 0 ? 0 : 0.01 * random_uniform(2, i); });
      const kernel::AdamW call = {.master = random(1, size, 1, DType::F32),
                                  .gradient = random(1, size, 1, DType::F32),
                                  .m = random(1, size, 0.1, DType::F32),
                                  .v = v,
                                  .working = dtype() == DType::F32 ? Tensor() : output(1, size),
                                  .gradient_scale = 0.37F,
                                  .learning_rate = 0.01F,
                                  .weight_decay = 0.1F,
                                  .eps = 1e-3F,
                                  .correction1 = 0.271F,
                                  .correction2 = 0.003F};
      check(call);
      check(call);
    }
  }
}

}  // namespace
}  // namespace ferrule::testing
