// The kernels between a layer's GEMMs.
#include "check/families.h"

namespace ferrule::check {
namespace {

constexpr float kEps = 1e-5F;

void maps(Trial& trial) {
  using enum kernel::Map::Function;
  const Tensor x = trial.random_f32(trial.tokens(), 40, 4);
  const Tensor row = trial.random_f32(1, x.cols, 2);
  const Tensor positive = trial.like(x);
  trial.run(kernel::Map{.function = Sigmoid, .a = x, .out = positive});
  trial.run(kernel::Map{.function = Log, .a = positive, .out = trial.like(x)});
  trial.run(kernel::Map{.function = Quotient, .a = x, .b = positive, .out = trial.like(x)});
  for (const auto function : {Sum, Product, Larger, AtLeast, Gated, SoftCap})
    trial.run(kernel::Map{function, x, row, trial.random(x.rows, x.cols), 2, 0.5F});
  trial.run(kernel::SumColumns{x, trial.random_f32(x.rows, 1)});
  trial.run(kernel::Softmax{x, trial.like(x)});
  trial.run(kernel::MarkColumns{trial.indices(2 * x.rows, x.cols, 7).reshaped(x.rows, 2), trial.like(x)});
}

}  // namespace

void elementwise(Trial& trial) {
  const int64_t tokens = trial.tokens();
  const Tensor x = trial.sliced(tokens, trial.width());
  const Tensor y = trial.like(x);
  trial.run(kernel::Zero{trial.like(x)});
  trial.run(kernel::Copy{x, trial.random_f32(x.rows, x.cols)});
  trial.run(kernel::Copy{trial.random_f32(x.rows, x.cols), y});
  trial.run(kernel::Add{x, y, y});
  trial.run(kernel::Dropout{x, trial.indices(tokens, 1000, 37), 3, 0.25F, y});
  const kernel::PackColumns::Runs runs = {{{0, 16, 4, 32}, {16, 16, 4, 32}}};
  for (const bool inverse : {false, true})
    trial.run(kernel::PackColumns{trial.random(tokens, 128), runs, trial.random(tokens, 128), inverse});
  trial.run(kernel::NumberUnits{.ids = trial.indices(tokens, 23, 5),
                                .positions = trial.positions(),
                                .separator = 2,
                                .window = 8,
                                .units = trial.zeros(DType::I32, 1, tokens)});
  maps(trial);
}

void activations(Trial& trial) {
  using enum kernel::Activation::Kind;
  for (const kernel::Activation& activation :
       {kernel::Activation{SwiGlu}, {GeGlu}, {ClampedSwiGlu, 3, 1.702F}, {SquaredRelu}}) {
    const Tensor gate_up = trial.random(trial.tokens(), activation.parts() * trial.width(), 4);
    const Tensor out = trial.random(trial.tokens(), trial.width());
    trial.run(kernel::Activate{gate_up, out, activation});
    trial.run(kernel::ActivateBackward{gate_up, trial.like(out), trial.like(gate_up), activation});
  }
}

void rows(Trial& trial) {
  const Tensor table = trial.random(31, trial.width());
  const Tensor x = trial.random(trial.tokens(), table.cols);
  // They repeat, and start with a -1.
  const Tensor indices = trial.indices(x.rows, table.rows, 12, -1);
  trial.run(kernel::GatherRows{table, indices, trial.like(x)});
  trial.run(kernel::ScatterAddRows{x, indices, trial.random_f32(table.rows, table.cols)});
  trial.run(kernel::SumRows{x, trial.random_f32(1, x.cols)});
  trial.run(kernel::MoveRows{table, trial.ints({4, 0, 9}), table, trial.ints({1, 30, 7})});
}

void norms(Trial& trial) {
  const Tensor x = trial.random(trial.tokens(), trial.width(), 3);
  const Tensor other = trial.like(x);
  const Tensor weight = trial.random(1, x.cols);
  for (const float offset : {0.0F, 1.0F}) {
    const kernel::AddRmsNorm forward{x, other, weight, kEps, trial.like(x), trial.like(x), offset};
    trial.run(forward);
    trial.run(kernel::AddRmsNormBackward{forward.sum, weight, kEps, trial.like(x), other, trial.like(x),
                                         trial.random_f32(1, x.cols), offset});
    trial.run(kernel::AddNormed{x, other, weight, kEps, offset, trial.random_f32(1, 1), trial.like(x)});
  }
  trial.run(kernel::LayerNorm{x, weight, trial.like(weight), kEps, trial.like(x)});

  const kernel::GatedRmsNorm heads{x, other, trial.random(1, 64), kEps, trial.like(x)};
  trial.run(heads);
  trial.run(kernel::GatedRmsNormBackward{heads, trial.like(x), trial.like(x), trial.like(x), trial.random_f32(1, 64)});
  const kernel::GatedGroupNorm groups{x, other, weight, 64, kEps, trial.like(x)};
  trial.run(groups);
  trial.run(
      kernel::GatedGroupNormBackward{groups, trial.like(x), trial.like(x), trial.like(x), trial.random_f32(1, x.cols)});
}

void rope(Trial& trial) {
  constexpr int64_t kRotated = 64;
  const int64_t tokens = trial.tokens();
  const Tensor rotation = trial.random_f32(tokens, kRotated);
  // Far positions show a sine whose argument is reduced carelessly.
  trial.run(
      kernel::RopeTable{trial.positions(trial.lengths(), 30000), trial.random_f32(1, kRotated / 2), 1.5F, rotation});
  for (const bool normed : {false, true}) {
    const int64_t head_dim = normed ? 2 * kRotated : kRotated;
    kernel::NormRope forward{.qk = trial.sliced(tokens, 3 * head_dim),
                             .rotation = rotation,
                             .query_heads = 2,
                             .eps = kEps,
                             .out = trial.random(tokens, 3 * head_dim),
                             .unrotated = head_dim - kRotated};
    kernel::NormRopeBackward backward{.dqk = trial.like(forward.out)};
    if (normed) {
      for (Tensor* weight : {&forward.q_weight, &forward.k_weight}) *weight = trial.random(1, head_dim);
      for (Tensor* values : {&forward.v, &forward.v_out, &backward.dv}) *values = trial.random(tokens, head_dim);
      for (Tensor* sum : {&backward.dq_weight, &backward.dk_weight}) *sum = trial.random_f32(1, head_dim);
    }
    backward.forward = forward;
    trial.run(forward);
    trial.run(backward);
  }
  for (const bool interleaved : {false, true})
    trial.run(kernel::RotateHeads{trial.random(tokens, 192), 2, 96, rotation, interleaved, /*inverse=*/interleaved});
}

// One long list in which each call overwrites what earlier ones read, as layers do in their arenas. A missing barrier
// between kernels shows only here.
void dependent_calls(Trial& trial) {
  const int64_t width = trial.width();
  for (const int64_t tokens : {int64_t{1}, trial.tokens()}) {
    const Tensor stream = trial.random(tokens, width, 4);
    const Tensor wide = trial.random(tokens, 2 * width);
    const Tensor narrow = trial.like(stream);
    const Tensor weight = trial.random(1, width);
    const Tensor matrix = trial.weights({.dtype = trial.type}, 2 * width, width).codes;
    const int32_t layers = trial.large ? 16 : 6;
    const Tensor history = trial.random(layers, stream.count());
    const Tensor first = trial.ints({0});
    std::vector<Kernel> calls;
    for (int32_t layer = 0; layer < layers; ++layer) {
      calls.insert(
          calls.end(),
          {kernel::AddRmsNorm{.x = stream, .weight = weight, .eps = kEps, .y = narrow},
           kernel::Matmul{.a = narrow, .b = matrix, .c = wide, .transpose_b = true}, kernel::Activate{wide, narrow},
           kernel::MoveRows{stream.reshaped(1, stream.count()), first, history, trial.ints({layer})},
           kernel::Add{stream, narrow, stream}, kernel::Add{stream, wide.col_range(width, width), stream}});
    }
    trial.run(calls, {stream, history});
  }
}

}  // namespace ferrule::check
