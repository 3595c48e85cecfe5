#include "backend/mlx/matmul.h"

#include <algorithm>

#include "backend/lora_products.h"
#include "backend/mlx/kernels.h"
#include "backend/mlx/weights.h"

namespace ferrule::mlx {
namespace {

WeightMatrix weights_of(const kernel::Matmul& call) {
  return call.quantized_b ? call.quantized_b : unquantized(call.b);
}

bool is_decoded(const WeightFormat& format) { return format.quantized() && !has_mlx_kernels(format); }

std::optional<array> read_bias(LazyMemory& memory, const Tensor& bias) {
  return bias ? std::optional(memory.read(bias)) : std::nullopt;
}

// MLX's products have their operands' type. Weights are never widened, since that would copy them for every token: a
// float32 result of 16-bit weights is rounded to their type first.
void multiply_tile(const kernel::Matmul& call, const array& a, LazyMemory& memory) {
  const std::optional<array> bias = read_bias(memory, call.bias);
  const WeightFormat& format = call.quantized_b.format;
  if (has_mlx_kernels(format)) {
    const Planes b = read_planes(memory, call.quantized_b);
    const array product =
        mx::quantized_matmul(a, b.codes, b.scales, b.biases, call.transpose_b, format.group, format.bits, b.mode);
    return write_product(memory, call.c, product, call.alpha, bias, call.accumulate);
  }
  const auto read_b = [&] {
    if (!call.quantized_b) return call.transpose_b ? memory.read_transposed(call.b) : memory.read(call.b);
    const array values = mx::astype(decode(memory, call.quantized_b), a.dtype());
    return call.transpose_b ? mx::transpose(values) : values;
  };
  const array b = read_b();
  if (call.c.dtype == call.a.dtype && bias.has_value() != call.accumulate)
    return memory.write(call.c, mx::addmm(bias ? *bias : memory.read(call.c), a, b, call.alpha));
  if (call.c.dtype == call.a.dtype && !bias && call.alpha != 1)
    return memory.write(call.c, mx::addmm(array(0, a.dtype()), a, b, call.alpha));
  write_product(memory, call.c, mx::matmul(a, b), call.alpha, bias, call.accumulate);
}

kernel::Matmul some_columns(kernel::Matmul call, Piece cols) {
  if (cols.count == call.c.cols) return call;
  call.c = cols.cols(call.c);
  call.bias = cols.cols(call.bias);
  call.b = call.transpose_b ? cols.rows(call.b) : cols.cols(call.b);
  if (call.quantized_b) {
    call.quantized_b =
        call.transpose_b ? call.quantized_b.row_range(cols.first, cols.count) : col_range(call.quantized_b, cols);
  }
  return call;
}

// A weight's gradient. Both operands are activations, so they are widened, and the sum stays in float32.
void multiply_transposed(const kernel::Matmul& call, LazyMemory& memory) {
  const int64_t tokens = call.a.rows;
  // Partial sums would be rounded in a 16-bit c.
  const int64_t step = call.c.dtype == DType::F32 ? memory.half_batch(float_bytes(call.b.cols)) : tokens;
  for (int64_t first = 0; first < tokens; first += step) {
    const Piece depth{first, std::min(step, tokens - first)};
    const auto work = [&](Piece piece) {
      const array a = wide(memory.read_transposed(piece.cols(depth.rows(call.a))));
      const array b = wide(memory.read(depth.rows(call.b)));
      const Tensor c = piece.rows(call.c);
      const bool accumulate = call.accumulate || first > 0;
      const std::optional<array> bias = read_bias(memory, first == 0 ? call.bias : Tensor());
      if (accumulate && !bias) return memory.write(c, mx::addmm(memory.read(c), a, b, call.alpha));
      write_product(memory, c, mx::matmul(a, b), call.alpha, bias, accumulate);
    };
    memory.in_pieces(call.c.rows, float_bytes(2 * depth.count + 4 * call.c.cols), work,
                     float_bytes(depth.count * call.b.cols));
  }
}

size_t weight_bytes(const kernel::Matmul& call) {
  const WeightMatrix b = weights_of(call);
  return is_decoded(b.format) ? kDecodeBytes * b.rows() * b.cols : conversion_bytes(b, call.a.dtype);
}

// Tiles of columns start at a group of any format.
constexpr int64_t kTileStep = 128;

}  // namespace

void write_product(LazyMemory& memory, const Tensor& c, const array& product, float alpha,
                   const std::optional<array>& bias, bool accumulate) {
  if (alpha == 1 && !bias && !accumulate) return memory.write(c, product);
  Arrays inputs = {product, array(alpha)};
  if (bias) inputs.push_back(*bias);
  if (accumulate) inputs.push_back(memory.read(c, product.shape()));
  const Formula formula = [](const Arrays& in) -> Arrays {
    array sum = in[0] * in[1];
    for (size_t i = 2; i < in.size(); ++i) sum = sum + in[i];
    return {sum};
  };
  memory.write(c, memory.apply(formula, c.dtype, inputs));
}

void multiply(const kernel::Matmul& call, LazyMemory& memory, const std::function<array(Piece)>& rows_of_a) {
  const WeightFormat& format = call.quantized_b.format;
  const size_t element_bytes = product_bytes(call.alpha == 1 && !call.bias && !call.accumulate);

  // Each piece of rows reads the weights again, so tiles of columns leave room for many rows. Columns of weights that
  // stay in place are not cut, since they would not be contiguous.
  constexpr int64_t kEnoughRows = 512;
  int64_t width = call.c.cols;
  if (call.transpose_b || is_decoded(format)) {
    const size_t column_bytes = element_bytes * std::min(call.c.rows, kEnoughRows) + weight_bytes(call) / call.c.cols;
    width = std::max(kTileStep, memory.half_batch(column_bytes) / kTileStep * kTileStep);
  }
  for (int64_t first = 0; first < call.c.cols; first += width) {
    const kernel::Matmul tile = some_columns(call, {first, std::min(width, call.c.cols - first)});
    const auto work = [&](Piece piece) {
      kernel::Matmul own = tile;
      own.c = piece.rows(tile.c);
      multiply_tile(own, rows_of_a(piece), memory);
    };
    memory.in_pieces(call.c.rows, element_bytes * tile.c.cols + float_bytes(call.a.cols), work, weight_bytes(tile));
  }
}

void run(const kernel::Matmul& call, LazyMemory& memory) {
  if (call.transpose_a) return multiply_transposed(call, memory);
  multiply(call, memory, [&](Piece piece) { return memory.read(piece.rows(call.a)); });
}

size_t fixed_bytes(const kernel::Matmul& call, const Options& /*options*/) {
  if (call.transpose_a) return call.c.dtype == DType::F32 ? 0 : float_bytes(call.b.count());
  const bool is_tiled = call.transpose_b || is_decoded(call.quantized_b.format);
  return weight_bytes(is_tiled ? some_columns(call, {0, std::min(kTileStep, call.c.cols)}) : call);
}

std::string slow_path(const kernel::Matmul& call, const Options& /*options*/) {
  return why_decoded(call.quantized_b.format);
}

void run(const kernel::Lora& call, LazyMemory& memory) {
  for (const kernel::Matmul& product : kernel::as_products(call)) run(product, memory);
}

void run(const kernel::LoraBackward& call, LazyMemory& memory, std::byte* scratch) {
  const Tensor dlow{scratch, call.low.dtype, call.low.rows, call.low.cols, call.low.cols};
  for (const kernel::Matmul& product : kernel::as_products(call, dlow)) run(product, memory);
}

}  // namespace ferrule::mlx
