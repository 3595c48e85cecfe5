// GEMMs in all their forms. Devices take other kernels for one row, as in decoding, than for many.
#include "check/families.h"
#include "core/quantize.h"

namespace ferrule::check {
namespace {

constexpr int64_t kExperts = 8;
constexpr int64_t kChosen = 2;
constexpr int64_t kExpertRows = 64;

// Expert 7 is never chosen.
kernel::SortChoices sorted_choices(Trial& trial, int64_t tokens) {
  const kernel::SortChoices sort{
      .experts = trial.indices(tokens * kChosen, kExperts - 1, 3, 4).reshaped(tokens, kChosen),
      .offsets = trial.zeros(DType::I32, 1, kExperts + 1),
      .tokens = trial.zeros(DType::I32, 1, tokens * kChosen),
      .places = trial.zeros(DType::I32, tokens, kChosen)};
  trial.run(sort);
  return sort;
}

}  // namespace

void gemm(Trial& trial) {
  const int64_t width = trial.width();
  const int64_t outputs = width + 24;
  const Tensor weights = trial.weights({.dtype = trial.type}, outputs, width).codes;
  for (const int64_t tokens : {int64_t{1}, int64_t{5}, trial.tokens()}) {
    const Tensor x = trial.sliced(tokens, width);
    const Tensor y = trial.random(tokens, outputs);
    trial.run(kernel::Matmul{.a = x, .b = weights, .c = y, .transpose_b = true, .bias = trial.random(1, outputs)});
    trial.run(kernel::Matmul{.a = x, .b = weights, .c = trial.random_f32(tokens, outputs), .transpose_b = true});
    trial.run(kernel::Matmul{.a = y, .b = weights, .c = trial.like(x), .accumulate = true, .alpha = 0.5F});
    trial.run(
        kernel::Matmul{.a = y, .b = x, .c = trial.random_f32(outputs, width), .transpose_a = true, .accumulate = true});
  }
}

void quantized_gemm(Trial& trial) {
  const int64_t width = trial.width();
  std::vector<WeightFormat> formats = {{Quantization::BlockFp8, DType::F32, 8, 128}};
  for (const char* name : {"affine2", "affine3", "affine4", "affine4-g32", "affine5", "affine6", "affine8",
                           "affine8-g128", "mxfp4", "mxfp8", "nvfp4", "nf4", "fp4"})
    formats.push_back(parse_weight_format(name, trial.type));
  for (const WeightFormat& format : formats) {
    const WeightMatrix weights = trial.weights(format, 64, width);
    for (const int64_t tokens : {int64_t{1}, trial.tokens()}) {
      const Tensor x = trial.random(tokens, width);
      const Tensor y = trial.random(tokens, weights.rows());
      trial.run(kernel::Matmul{.a = x, .c = y, .transpose_b = true, .quantized_b = weights});
      if (tokens > 1) trial.run(kernel::Matmul{.a = y, .c = trial.like(x), .quantized_b = weights});
      if (trial.type == DType::F32) continue;
      const kernel::Matmul rounded{.a = x, .c = y, .transpose_b = true, .quantized_b = weights, .may_quantize_a = true};
      trial.run({rounded}, {y}, 0x1p-5);
    }
    trial.run(kernel::GatherRows{
        .indices = trial.indices(9, weights.rows(), 11), .out = trial.random(9, width), .quantized_table = weights});
  }
}

void lora(Trial& trial) {
  const int64_t width = trial.width();
  kernel::LoraWeights weights{.a = trial.random(24, width, 0.2F), .da = trial.random_f32(24, width), .slice_count = 2};
  weights.slices[0] = {.scale = 2, .b = trial.random(64, 8, 0.3F), .db = trial.random_f32(64, 8)};
  weights.slices[1] = {
      .first_output = 96, .first_rank = 8, .scale = 0.5F, .b = trial.random(32, 16), .db = trial.random_f32(32, 16)};
  for (const int64_t tokens : {int64_t{1}, trial.tokens()}) {
    const kernel::Lora forward{weights, trial.random(tokens, width), trial.random(tokens, 24),
                               trial.random(tokens, 128)};
    trial.run(forward);
    trial.run(kernel::LoraBackward{weights, forward.x, forward.low, trial.like(forward.y), trial.like(forward.x)});
  }
}

void routing(Trial& trial) {
  constexpr int64_t kRouted = 32;
  const int64_t tokens = trial.tokens();
  for (const bool grouped : {false, true}) {
    const kernel::Route route{.logits = trial.random_f32(tokens, kRouted, 3),
                              .bias = grouped ? trial.random_f32(1, kRouted, 0.1F) : Tensor(),
                              .sigmoid = grouped,
                              .groups = grouped ? 4 : 1,
                              .kept_groups = grouped ? 2 : 1,
                              .normalize = true,
                              .scale = 2.5F,
                              .experts = trial.zeros(DType::I32, tokens, 4),
                              .weights = trial.random_f32(tokens, 4)};
    trial.run(route);
    trial.run(kernel::RouteBackward{route, trial.like(route.weights), trial.like(route.logits)});
  }
  const Tensor places = sorted_choices(trial, tokens).places;
  const Tensor sorted = trial.random(tokens * kChosen, trial.width());
  const Tensor weights = trial.random_f32(tokens, kChosen);
  const Tensor base = trial.random(tokens, trial.width());
  trial.run(kernel::CombineChoices{sorted, places, weights, base, trial.like(base)});
  trial.run(kernel::CombineChoicesBackward{sorted, places, weights, base, trial.like(sorted), trial.like(weights)});
}

void experts(Trial& trial) {
  const int64_t width = trial.width();
  for (const int64_t tokens : {int64_t{1}, trial.tokens()}) {
    const kernel::SortChoices sort = sorted_choices(trial, tokens);
    const Tensor x = trial.random(tokens, width);
    const Tensor y = trial.random(tokens * kChosen, kExpertRows);
    for (const WeightFormat& format : {WeightFormat{.dtype = trial.type}, parse_weight_format("affine4", trial.type),
                                       parse_weight_format("mxfp4", trial.type)}) {
      const WeightMatrix weights = trial.weights(format, kExperts * kExpertRows, width);
      trial.run(kernel::GroupedMatmul{.a = x,
                                      .a_rows = sort.tokens,
                                      .offsets = sort.offsets,
                                      .b = weights,
                                      .expert_rows = kExpertRows,
                                      .c = y,
                                      .transpose_b = true,
                                      .bias = trial.random(kExperts, kExpertRows)});
      trial.run(kernel::GroupedMatmul{.a = y,
                                      .offsets = sort.offsets,
                                      .b = weights,
                                      .expert_rows = kExpertRows,
                                      .slots = trial.ints({3, -1, 0, 7, 1, 2, 5, 4}),
                                      .c = trial.random(y.rows, width),
                                      .accumulate = true,
                                      .alpha = 0.5F});
    }
    trial.run(
        kernel::GroupedOuterProduct{y, x, sort.tokens, sort.offsets, trial.random_f32(kExperts * kExpertRows, width)});
  }
}

}  // namespace ferrule::check
