#include <algorithm>
#include <utility>

#include "backend/cuda/hopper/adapted_product.h"
#include "backend/cuda/hopper/extended_product.h"
#include "backend/cuda/hopper/thin_product.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/matmul/quantized.h"
#include "backend/cuda/slow_paths.h"
#include "backend/lora_products.h"

namespace ferrule::cuda {
namespace {

// Postponed gradients read the dlow of the last few fused products, which take turns at the end of scratch. That is
// clear of a decoded tile, which leaves kProductScratchBytes free.
constexpr size_t kSlots = 4;
constexpr size_t kSlotBytes = kProductScratchBytes / (2 * kSlots);
// Fewer idle multiprocessors, or the time of shorter sums, would get little done.
constexpr int kUsefulIdle = 12;
constexpr int64_t kUsefulTerms = 2048;
// The gradients of fewer would not fill the GPU.
constexpr int64_t kUsefulFeatures = 8192;
// A weight with no more rows than this, such as that of DeltaNet's gates, has too few tiles for the fused kernels to
// fill the GPU. cuBLASLt splits its sums instead.
constexpr int64_t kNarrowOutputs = 96;

// The product of each slice, on `wide` and `thin`, which hold all slices.
std::vector<ThinProduct> of_slices(const kernel::LoraWeights& weights, const Tensor& wide, const Tensor& thin,
                                   Tensor kernel::LoraSlice::* matrix) {
  std::vector<ThinProduct> products;
  for (const kernel::LoraSlice& slice : slices_of(weights)) {
    products.push_back({.wide = wide.col_range(slice.first_output, slice.b.rows),
                        .thin = thin.col_range(slice.first_rank, slice.b.cols),
                        .matrix = slice.*matrix,
                        .scale = slice.scale});
  }
  return products;
}

std::array<ThinProduct, 1> to_low_of(const kernel::Lora& call) {
  return {ThinProduct{.wide = call.x, .thin = call.low, .matrix = call.weights.a, .rank_major = true}};
}

std::vector<ThinProduct> to_y_of(const kernel::Lora& call) {
  return of_slices(call.weights, call.y, call.low, &kernel::LoraSlice::b);
}

// Each db, and last da.
std::vector<ThinProduct> gradients_of(const kernel::LoraBackward& call, const Tensor& dlow) {
  auto products = of_slices(call.weights, call.dy, call.low, &kernel::LoraSlice::db);
  products.push_back({.wide = call.x, .thin = dlow, .matrix = call.weights.da, .rank_major = true});
  return products;
}

bool have_kernels(ThinProducts products) {
  return std::ranges::all_of(products, [](const ThinProduct& product) {
    return is_half(product.wide.dtype) && packed(product.wide, product.thin, product.matrix);
  });
}

bool has_kernels(const kernel::Lora& call) { return have_kernels(to_low_of(call)) && have_kernels(to_y_of(call)); }

int64_t features_of(ThinProducts products) {
  int64_t features = 0;
  for (const ThinProduct& product : products) features += product.wide.cols;
  return features;
}

Tensor thin_at(const Context& context, size_t offset, const Tensor& low) {
  return {context.scratch.data() + offset, low.dtype, low.rows, low.cols, low.cols};
}

size_t slot_offset(const Context& context, size_t slot) {
  return context.scratch.size() / 256 * 256 - (1 + slot) * kSlotBytes;
}

// A quantized weight takes part in a fused product as one decoded tile, or not at all.
kernel::Matmul with_plain_weight(const Context& context, kernel::Matmul call) {
  if (call.quantized_b) call.b = quantized::whole_tile(context, call);
  call.quantized_b = {};
  return call;
}

void decode(Context& context, const WeightMatrix& weight, const AdaptedProduct& product) {
  if (weight) quantized::decode_rows(context, weight, {}, 0, product.base.b);
}

// `low` stays as it is for the backward pass.
Tensor scaled_low(Context& context, const kernel::Lora& call) {
  const auto slices = slices_of(call.weights);
  const auto all_are = [&](float scale) {
    return std::ranges::all_of(slices, [&](const kernel::LoraSlice& slice) { return slice.scale == scale; });
  };
  if (all_are(1)) return call.low;
  const Tensor scaled = thin_at(context, slot_offset(context, kSlots - 1), call.low);
  const auto scale = [&](int64_t first, int64_t count, float factor) {
    enqueue(context, kernel::Map{kernel::Map::Function::Product,
                                 call.low.col_range(first, count),
                                 {},
                                 scaled.col_range(first, count),
                                 factor});
  };
  if (all_are(slices.front().scale)) {
    scale(0, scaled.cols, slices.front().scale);
  } else {
    for (const kernel::LoraSlice& slice : slices) scale(slice.first_rank, slice.b.cols, slice.scale);
  }
  return scaled;
}

bool enqueue_forward(Context& context, const kernel::Matmul& first, const kernel::Lora& second,
                     const kernel::Activate& third) {
  AdaptedProduct product{with_plain_weight(context, first), second.weights, second.low};
  if (!first.transpose_b || first.a != second.x || first.c != second.y) return false;
  if (first.c.cols <= kNarrowOutputs) return false;
  if (extends_quicker(context.gpu, product) && second.low.bytes() <= kSlots * kSlotBytes) {
    make_thin_in_clusters(context, to_low_of(second));
    product.thin = scaled_low(context, second);
    decode(context, first.quantized_b, product);
    enqueue_extended(context, product, third);
    return true;
  }
  if (third.out || !is_supported(context.gpu, product)) return false;
  decode(context, first.quantized_b, product);
  enqueue(context, product);
  return true;
}

// Nothing in a backward pass reads the adapter's gradients. So they are postponed until a product leaves
// multiprocessors idle, and made alongside it. `maker_of_dy` is a call that is still to run, if any.
bool enqueue_backward(Context& context, const kernel::Matmul& first, const kernel::LoraBackward& second,
                      const kernel::ActivateBackward* maker_of_dy) {
  const Tensor dlow = thin_at(context, slot_offset(context, context.fused_backward_count % kSlots), second.low);
  const AdaptedProduct product{with_plain_weight(context, first), second.weights, dlow};
  const auto to_dlow = of_slices(second.weights, second.dy, dlow, &kernel::LoraSlice::b);
  const auto gradients = gradients_of(second, dlow);
  const bool extends = extends_quicker(context.gpu, product);
  if (first.transpose_b || first.a != second.dy || first.c != second.dx || dlow.bytes() > kSlotBytes ||
      !have_kernels(gradients) || !(extends || is_supported(context.gpu, product)) ||
      (maker_of_dy != nullptr && !(extends && can_make_thin_with(*maker_of_dy, to_dlow)))) {
    return false;
  }
  ++context.fused_backward_count;
  std::vector<ThinProduct>& postponed = context.postponed;
  if (postponed.size() + gradients.size() > kMaxThinProducts ||
      (!postponed.empty() && postponed[0].wide.dtype != second.dy.dtype) || context.is_postponed_operand(second.dx) ||
      context.is_postponed_operand(dlow)) {
    enqueue_postponed(context);
  }
  postponed.insert(postponed.end(), gradients.begin(), gradients.end());
  if (extends) {
    maker_of_dy != nullptr ? make_thin_with(context, *maker_of_dy, to_dlow) : make_thin_in_clusters(context, to_dlow);
    decode(context, first.quantized_b, product);
    enqueue_extended(context, product);
    if (features_of(postponed) >= kUsefulFeatures) add_to_matrix_alongside(context, std::exchange(postponed, {}));
    return true;
  }
  decode(context, first.quantized_b, product);
  enqueue(context, product);
  if (second.dy.cols >= kUsefulTerms && idle_multiprocessors(context.gpu, product) >= kUsefulIdle) {
    // da needs this product's dlow.
    add_to_matrix_alongside(context, std::span(postponed).first(postponed.size() - 1));
    postponed = {gradients.back()};
  }
  return true;
}

}  // namespace

size_t scratch_bytes(const kernel::Lora&) { return kProductScratchBytes; }
size_t scratch_bytes(const kernel::LoraBackward& call) { return kProductScratchBytes + call.low.bytes(); }

std::string slow_path(const kernel::Lora& call) {
  if (has_kernels(call)) return {};
  return "LoRA runs as separate GEMMs, since its fused kernels need ranks and widths that are multiples of 8";
}

void enqueue(Context& context, const kernel::Lora& call) {
  if (!has_kernels(call)) {
    for (const kernel::Matmul& product : kernel::as_products(call)) enqueue(context, product);
    return;
  }
  make_thin(context, to_low_of(call));
  add_to_wide(context, to_y_of(call));
}

void enqueue(Context& context, const kernel::LoraBackward& call) {
  const Tensor dlow = thin_at(context, kProductScratchBytes, call.low);
  const auto to_dlow = of_slices(call.weights, call.dy, dlow, &kernel::LoraSlice::b);
  const std::array to_dx = {ThinProduct{.wide = call.dx, .thin = dlow, .matrix = call.weights.a, .rank_major = true}};
  const auto gradients = gradients_of(call, dlow);
  if (!have_kernels(to_dlow) || !have_kernels(gradients) || !packed(call.dx, call.weights.a)) {
    for (const kernel::Matmul& product : kernel::as_products(call, dlow)) enqueue(context, product);
    return;
  }
  make_thin(context, to_dlow);
  add_to_matrix(context, gradients);
  if (call.dx) add_to_wide(context, to_dx);
}

bool enqueue_fused(Context& context, const kernel::Matmul& first, const kernel::Lora& second) {
  return enqueue_forward(context, first, second, {});
}

bool enqueue_fused(Context& context, const kernel::Matmul& first, const kernel::Lora& second,
                   const kernel::Activate& third) {
  // The last call's output may reuse memory that only the first two read.
  const auto is_overwritten = [&](const Tensor& tensor) { return overlap(tensor, third.out); };
  const auto& slices = second.weights.slices;
  return can_activate(third.activation) && third.gate_up == first.c && packed(third.out) &&
         second.weights.slice_count == 2 && slices[1].first_output == third.out.cols &&
         std::ranges::none_of(std::array{first.a, first.b, first.c, first.bias, second.low, slices[0].b, slices[1].b},
                              is_overwritten) &&
         enqueue_forward(context, first, second, third);
}

bool enqueue_fused(Context& context, const kernel::Matmul& first, const kernel::LoraBackward& second) {
  return enqueue_backward(context, first, second, nullptr);
}

bool enqueue_fused(Context& context, const kernel::ActivateBackward& first, const kernel::Matmul& second,
                   const kernel::LoraBackward& third) {
  return first.dgate_up == third.dy && enqueue_backward(context, second, third, &first);
}

void enqueue_postponed(Context& context) {
  if (!context.postponed.empty()) add_to_matrix(context, context.postponed);
  context.postponed.clear();
}

}  // namespace ferrule::cuda
