#include <algorithm>

#include "backend/mlx/kernels.h"
#include "backend/mlx/matmul.h"
#include "backend/mlx/weights.h"

namespace ferrule::mlx {
namespace {

int64_t expert_count(const Tensor& offsets) { return offsets.cols - 1; }

array read_rows(LazyMemory& memory, const Tensor& matrix, const Tensor& rows, Piece piece) {
  if (!rows) return memory.read(piece.rows(matrix));
  return mx::take(memory.read(matrix), memory.read_flat(piece.cols(rows)), 0);
}

// The CPU back end has gather_mm only for float32.
bool widens_weights(const kernel::GroupedMatmul& call, const Options& options) {
  return !options.metal && !call.b.format.quantized() && call.a.dtype != DType::F32;
}

size_t weight_bytes(const kernel::GroupedMatmul& call, const Options& options) {
  return widens_weights(call, options) ? float_bytes(call.b.codes.count()) : conversion_bytes(call.b, call.a.dtype);
}

// Whether one gathering product serves all experts, with the routing left on the device.
bool multiplies_all_at_once(const kernel::GroupedMatmul& call, const Options& options) {
  return !call.slots && why_decoded(call.b.format).empty() && weight_bytes(call, options) <= options.batch_bytes / 2;
}

void multiply_all(const kernel::GroupedMatmul& call, LazyMemory& memory, Piece piece) {
  const int64_t experts = expert_count(call.offsets);
  const array rows = mx::arange(static_cast<int>(piece.first), static_cast<int>(piece.first + piece.count));
  const array expert_of_row = mx::searchsorted(memory.read_flat(call.offsets.col_range(1, experts)), rows, "right");
  const array a = mx::expand_dims(read_rows(memory, call.a, call.a_rows, piece), 1);
  const WeightMatrix weights = call.b.row_range(0, experts * call.expert_rows);
  const auto multiply = [&] {
    if (weights.format.quantized()) {
      const Planes b = read_planes(memory, weights, experts);
      return mx::gather_qmm(a, b.codes, b.scales, b.biases, std::nullopt, expert_of_row, call.transpose_b,
                            weights.format.group, weights.format.bits, b.mode, std::nullopt, /*sorted_indices=*/true);
    }
    array b = memory.read(weights.codes, dims(experts, call.expert_rows, weights.cols));
    if (widens_weights(call, memory.options())) b = wide(b);
    return mx::gather_mm(a, call.transpose_b ? mx::swapaxes(b, 1, 2) : b, std::nullopt, expert_of_row,
                         /*sorted_indices=*/true);
  };
  const array product = multiply();
  std::optional<array> bias;
  if (call.bias) bias = mx::take(memory.read(call.bias, dims(experts, 1, call.bias.cols)), expert_of_row, 0);
  write_product(memory, piece.rows(call.c), product, call.alpha, bias, call.accumulate);
}

kernel::Matmul product_of(const kernel::GroupedMatmul& call, int64_t expert, int64_t slot, Piece rows) {
  const WeightMatrix weights = call.b.row_range(slot * call.expert_rows, call.expert_rows);
  const bool is_quantized = weights.format.quantized();
  return {.a = call.a,
          .b = is_quantized ? Tensor() : weights.codes,
          .c = rows.rows(call.c),
          .transpose_b = call.transpose_b,
          .accumulate = call.accumulate,
          .alpha = call.alpha,
          .bias = Piece{expert, 1}.rows(call.bias),
          .quantized_b = is_quantized ? weights : WeightMatrix()};
}

// For offloaded experts, whose routing the host has fetched anyway, and for weights that must be decoded first.
void multiply_one_by_one(const kernel::GroupedMatmul& call, LazyMemory& memory) {
  const int32_t* offsets = memory.read_on_host(call.offsets);
  const int32_t* slots = call.slots ? memory.read_on_host(call.slots) : nullptr;
  for (int64_t expert = 0; expert < expert_count(call.offsets); ++expert) {
    const Piece rows{offsets[expert], offsets[expert + 1] - offsets[expert]};
    const int64_t slot = slots != nullptr ? slots[expert] : expert;
    if (rows.count == 0 || slot < 0) continue;
    multiply(product_of(call, expert, slot, rows), memory, [&](Piece piece) {
      return read_rows(memory, call.a, call.a_rows, {rows.first + piece.first, piece.count});
    });
  }
}

size_t gradient_bytes(const kernel::GroupedOuterProduct& call) { return 3 * float_bytes(call.dy.cols * call.x.cols); }

}  // namespace

void run(const kernel::GroupedMatmul& call, LazyMemory& memory) {
  if (!multiplies_all_at_once(call, memory.options())) return multiply_one_by_one(call, memory);
  const size_t element_bytes = product_bytes(call.alpha == 1 && !call.bias && !call.accumulate);
  memory.in_pieces(
      call.c.rows, element_bytes * call.c.cols + 2 * float_bytes(call.a.cols),
      [&](Piece piece) { multiply_all(call, memory, piece); }, weight_bytes(call, memory.options()));
}

size_t fixed_bytes(const kernel::GroupedMatmul& call, const Options& options) {
  return fixed_bytes(product_of(call, 0, 0, {0, call.c.rows}), options);
}

std::string slow_path(const kernel::GroupedMatmul& call, const Options& /*options*/) {
  return why_decoded(call.b.format);
}

// In float32, like any weight's gradient.
void run(const kernel::GroupedOuterProduct& call, LazyMemory& memory) {
  const size_t row_bytes = 2 * float_bytes(call.dy.cols + call.x.cols);
  const int64_t step = memory.half_batch(row_bytes);
  for (int64_t first = 0; first < call.dy.rows; first += step) {
    const Piece rows{first, std::min(step, call.dy.rows - first)};
    const auto work = [&](Piece experts) {
      const array ends = mx::stack({memory.read_flat(experts.cols(call.offsets)),
                                    memory.read_flat(call.offsets.col_range(experts.first + 1, experts.count))},
                                   1);
      const array segments = mx::clip(ends - static_cast<int>(first), array(0), array(static_cast<int>(rows.count)));
      const array products = mx::segmented_mm(mx::transpose(wide(memory.read(rows.rows(call.dy)))),
                                              wide(read_rows(memory, call.x, call.x_rows, rows)), segments);
      write_product(memory, call.dw.row_range(experts.first * call.dy.cols, experts.count * call.dy.cols), products,
                    call.alpha, std::nullopt, /*accumulate=*/true);
    };
    memory.in_pieces(expert_count(call.offsets), gradient_bytes(call), work, rows.count * row_bytes);
  }
}

size_t fixed_bytes(const kernel::GroupedOuterProduct& call, const Options& /*options*/) { return gradient_bytes(call); }

}  // namespace ferrule::mlx
