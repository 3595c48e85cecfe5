#include <algorithm>

#include "backend/cuda/hopper/adapted_product.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/quantized.h"
#include "backend/lora_products.h"

namespace ferrule::cuda {
namespace {

// Postponed gradients read the dlow of the last few fused products, which take turns at the end of scratch.
constexpr size_t kDlowSlots = 4;
// Fewer idle multiprocessors, or the time of shorter sums, would get little done.
constexpr int kUsefulIdle = 12;
constexpr int64_t kUsefulTerms = 2048;

// The product of each slice, on `wide` and `thin`, which hold all slices.
std::vector<ThinProduct> of_slices(const kernel::LoraWeights& weights, const Tensor& wide, const Tensor& thin,
                                   Tensor kernel::LoraSlice::* matrix) {
  std::vector<ThinProduct> products;
  for (const kernel::LoraSlice& slice : std::span(weights.slices).first(weights.slice_count)) {
    products.push_back({.wide = wide.col_range(slice.first_output, slice.b.rows),
                        .thin = thin.col_range(slice.first_rank, slice.b.cols),
                        .matrix = slice.*matrix,
                        .scale = slice.scale});
  }
  return products;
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

Tensor dlow_at(const Context& context, size_t offset, const kernel::LoraBackward& call) {
  return {context.scratch.data() + offset, call.low.dtype, call.low.rows, call.low.cols, call.low.cols};
}

// A quantized weight takes part in a fused product as one decoded tile, or not at all.
kernel::Matmul with_plain_weight(const Context& context, kernel::Matmul call) {
  if (call.quantized_b) call.b = quantized::whole_tile(context, call);
  call.quantized_b = {};
  return call;
}

void decode_and_enqueue(Context& context, const WeightMatrix& weight, const AdaptedProduct& product) {
  if (weight) quantized::decode_rows(context, weight, {}, 0, product.base.b);
  enqueue(context, product);
}

}  // namespace

size_t scratch_bytes(const kernel::Lora&) { return kProductScratchBytes; }
size_t scratch_bytes(const kernel::LoraBackward& call) { return kProductScratchBytes + call.low.bytes(); }

void enqueue(Context& context, const kernel::Lora& call) {
  const std::array to_low = {
      ThinProduct{.wide = call.x, .thin = call.low, .matrix = call.weights.a, .rank_major = true}};
  const auto to_y = of_slices(call.weights, call.y, call.low, &kernel::LoraSlice::b);
  if (!have_kernels(to_low) || !have_kernels(to_y)) {
    for (const kernel::Matmul& product : kernel::as_products(call)) enqueue(context, product);
    return;
  }
  make_thin(context, to_low);
  add_to_wide(context, to_y);
}

void enqueue(Context& context, const kernel::LoraBackward& call) {
  const Tensor dlow = dlow_at(context, kProductScratchBytes, call);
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
  const AdaptedProduct product{with_plain_weight(context, first), second.weights, second.low};
  if (!first.transpose_b || first.a != second.x || first.c != second.y || !is_supported(context.gpu, product)) {
    return false;
  }
  decode_and_enqueue(context, first.quantized_b, product);
  return true;
}

// Nothing in a backward pass reads the adapter's gradients. So they are postponed until a product leaves
// multiprocessors idle, and made alongside it.
bool enqueue_fused(Context& context, const kernel::Matmul& first, const kernel::LoraBackward& second) {
  // Clear of a decoded tile, which leaves kProductScratchBytes free.
  const size_t slot_bytes = kProductScratchBytes / (2 * kDlowSlots);
  const size_t slot = context.scratch.size() / 256 * 256 - (1 + context.fused_backward_count % kDlowSlots) * slot_bytes;
  const AdaptedProduct product{with_plain_weight(context, first), second.weights, dlow_at(context, slot, second)};
  const auto gradients = gradients_of(second, product.thin);
  if (first.transpose_b || first.a != second.dy || first.c != second.dx || product.thin.bytes() > slot_bytes ||
      !have_kernels(gradients) || !is_supported(context.gpu, product)) {
    return false;
  }
  ++context.fused_backward_count;
  std::vector<ThinProduct>& postponed = context.postponed;
  if (postponed.size() + gradients.size() > kMaxThinProducts ||
      (!postponed.empty() && postponed[0].wide.dtype != second.dy.dtype) || context.is_postponed_operand(second.dx) ||
      context.is_postponed_operand(product.thin)) {
    enqueue_postponed(context);
  }
  decode_and_enqueue(context, first.quantized_b, product);
  postponed.insert(postponed.end(), gradients.begin(), gradients.end());
  if (second.dy.cols >= kUsefulTerms && idle_multiprocessors(context.gpu, product) >= kUsefulIdle) {
    // da needs this product's dlow.
    add_to_matrix_alongside(context, std::span(postponed).first(postponed.size() - 1));
    postponed = {gradients.back()};
  }
  return true;
}

void enqueue_postponed(Context& context) {
  if (!context.postponed.empty()) add_to_matrix(context, context.postponed);
  context.postponed.clear();
}

}  // namespace ferrule::cuda
