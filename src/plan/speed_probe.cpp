#include "plan/speed_probe.h"

#include <algorithm>

#include "core/stopwatch.h"
#include "placement/named_tensors.h"

namespace ferrule {
namespace {

// The best of several rounds, in seconds a call.
double best_time(Context& context, const Kernel& call) {
  Device& device = context.workspace().device();
  const int repeats = device.info().accelerator ? 50 : 1;
  double best = 1e30;
  for (int round = 0; round < 5; ++round) {
    const Stopwatch watch;
    for (int i = 0; i < repeats; ++i) context.launch(call);
    context.stream().flush();
    device.synchronize();
    best = std::min(best, watch.seconds() / repeats);
  }
  return best;
}

// One row times the whole matrix reads memory as decoding does.
double reading_speed(Context& context, const Tensor& matrix) {
  const kernel::Matmul reading{
      .a = matrix.row_range(0, 1), .b = matrix, .c = context.lasting(DType::F32, 1, matrix.rows), .transpose_b = true};
  return static_cast<double>(matrix.bytes()) / best_time(context, reading);
}

// Measures twice: to count the memory, and then in it.
template <class Measure>
auto in_own_workspace(Device& device, const Measure& measure) {
  const auto run = [&](Workspace& workspace) {
    Context context(workspace, Compile::Off);
    return measure(context);
  };
  Workspace counted(device);
  run(counted);
  Workspace reserved = Workspace::reserve(counted);
  return run(reserved);
}

}  // namespace

PeakSpeeds measure_peak_speeds(Device& device, DType dtype, int threads, size_t room) {
  // Larger than any cache. Random, since zeros run faster than real values.
  const int64_t squares = device.info().accelerator ? 4 : 32;
  int64_t side = device.info().accelerator ? 8192 : 2048;
  while (side > 64 && (squares + 1) * side * side * size_of(dtype) > room / 2) side /= 2;
  const int64_t rows = squares * side;
  return in_own_workspace(device, [&](Context& context) {
    const Tensor matrix = context.lasting(dtype, rows, side);
    const NamedTensor values{"matrix", {rows, side}, Parameter::Role::Matrix, matrix.reshaped(1, matrix.count())};
    context.stream().on_host([&] { load_tensors(device, std::span(&values, 1), initial_values(0, 0.02F), threads); });
    const Tensor square = matrix.row_range(0, side);
    const kernel::Matmul product{
        .a = square, .b = matrix.row_range(side, side), .c = context.lasting(dtype, side, side), .transpose_b = true};
    const double flops = 2 * static_cast<double>(square.count() * side) / best_time(context, product);
    return PeakSpeeds{flops, reading_speed(context, matrix)};
  });
}

double measure_bandwidth(Device& device, DType dtype, size_t bytes) {
  constexpr int64_t kWidth = 2048;
  const int64_t rows =
      round_up<int64_t>(std::max<int64_t>(1, static_cast<int64_t>(bytes / kWidth / size_of(dtype))), 64);
  return in_own_workspace(
      device, [&](Context& context) { return reading_speed(context, context.lasting(dtype, rows, kWidth)); });
}

double share_read_for_a_token(const Model& model, const Parameter& parameter) {
  if (parameter.role == Parameter::Role::Experts)
    return static_cast<double>(model.routing().rule.chosen) / static_cast<double>(parameter.experts);
  return parameter.role == Parameter::Role::Matrix || model.is_head(parameter) ? 1 : 0;
}

}  // namespace ferrule
