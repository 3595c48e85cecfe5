#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/mlx/kernels.h"

namespace ferrule::mlx {
namespace {

using Function = kernel::Map::Function;
using Kind = kernel::Activation::Kind;

struct Tile {
  Piece rows;
  Piece cols;

  // A tensor with one row or one column is repeated along it.
  Tensor of(Tensor tensor) const {
    if (tensor.rows > 1) tensor = rows.rows(tensor);
    return tensor.cols > 1 ? cols.cols(tensor) : tensor;
  }
};

// Also cuts rows, since a flat buffer is a single one.
void in_tiles(LazyMemory& memory, const Tensor& out, int copies, const std::function<void(const Tile&)>& work) {
  const int64_t width = memory.half_batch(float_bytes(copies));
  for (int64_t first = 0; first < out.cols; first += width) {
    const Piece cols{first, std::min(width, out.cols - first)};
    memory.in_pieces(out.rows, copies * float_bytes(cols.count), [&](Piece rows) { work({rows, cols}); });
  }
}

// Of a, b, alpha and beta.
Formula formula_of(Function function) {
  switch (function) {
    case Function::Sum:
      return [](const Arrays& in) -> Arrays { return {in[2] * in[0] + in[3] * in[1]}; };
    case Function::Product:
      return [](const Arrays& in) -> Arrays { return {in[2] * in[0] * in[1]}; };
    case Function::Quotient:
      return [](const Arrays& in) -> Arrays { return {in[2] * in[0] / in[1]}; };
    case Function::Larger:
      return [](const Arrays& in) -> Arrays { return {mx::maximum(in[0], in[3] * in[1])}; };
    case Function::AtLeast:
      return [](const Arrays& in) -> Arrays { return {in[0] >= in[3] * in[1]}; };
    case Function::Log:
      return [](const Arrays& in) -> Arrays { return {mx::log(in[0])}; };
    case Function::Sigmoid:
      return [](const Arrays& in) -> Arrays { return {mx::sigmoid(in[0])}; };
    case Function::Gated:
      return [](const Arrays& in) -> Arrays { return {in[2] * in[0] * mx::sigmoid(in[3] * in[1])}; };
    case Function::SoftCap:
      break;
  }
  // a * 0 is NaN where a is not finite.
  return [](const Arrays& in) -> Arrays { return {in[2] * mx::tanh(in[0] / in[2]) + in[0] * 0.0F}; };
}

// gelu(x) = x * sigmoid(this), since 1 + tanh(z) = 2 sigmoid(2 z).
constexpr float kGeluLinear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
constexpr float kGeluCubic = 0.044715F;
array gelu_argument(const array& x) { return kGeluLinear * x * (1.0F + kGeluCubic * x * x); }

// The slope of x * sigmoid(z), where `stretch` is x * dz/dx.
array gate_slope(const array& z, const array& stretch) { return mx::sigmoid(z) * (1.0F + stretch * mx::sigmoid(-z)); }

array clamped(const array& x, const array& limit) { return mx::minimum(mx::maximum(x, -limit), limit); }

// Of gate, up, limit and alpha.
Formula activation_of(Kind kind) {
  switch (kind) {
    case Kind::SwiGlu:
      return [](const Arrays& in) -> Arrays { return {in[0] * mx::sigmoid(in[0]) * in[1]}; };
    case Kind::GeGlu:
      return [](const Arrays& in) -> Arrays { return {in[0] * mx::sigmoid(gelu_argument(in[0])) * in[1]}; };
    case Kind::ClampedSwiGlu:
      return [](const Arrays& in) -> Arrays {
        const array gate = mx::minimum(in[0], in[2]);
        return {gate * mx::sigmoid(in[3] * gate) * (clamped(in[1], in[2]) + 1.0F)};
      };
    case Kind::SquaredRelu:
      break;
  }
  return [](const Arrays& in) -> Arrays { return {mx::square(mx::maximum(in[0], array(0.0F)))}; };
}

// Of the same and dout. Gives the gradient of each part.
Formula gradients_of(Kind kind) {
  switch (kind) {
    case Kind::SwiGlu:
      return [](const Arrays& in) -> Arrays {
        return {in[4] * in[1] * gate_slope(in[0], in[0]), in[4] * in[0] * mx::sigmoid(in[0])};
      };
    case Kind::GeGlu:
      return [](const Arrays& in) -> Arrays {
        const array z = gelu_argument(in[0]);
        const array stretch = kGeluLinear * in[0] * (1.0F + 3 * kGeluCubic * in[0] * in[0]);
        return {in[4] * in[1] * gate_slope(z, stretch), in[4] * in[0] * mx::sigmoid(z)};
      };
    case Kind::ClampedSwiGlu:
      return [](const Arrays& in) -> Arrays {
        const array gate = mx::minimum(in[0], in[2]);
        const array z = in[3] * gate;
        return {mx::where(in[0] > in[2], array(0.0F), in[4] * (clamped(in[1], in[2]) + 1.0F) * gate_slope(z, z)),
                mx::where(mx::abs(in[1]) > in[2], array(0.0F), in[4] * gate * mx::sigmoid(z))};
      };
    case Kind::SquaredRelu:
      break;
  }
  return [](const Arrays& in) -> Arrays { return {2.0F * in[4] * mx::maximum(in[0], array(0.0F))}; };
}

Tensor part_of(const Tensor& gate_up, const kernel::Activation& activation, int64_t index) {
  const int64_t width = gate_up.cols / activation.parts();
  return gate_up.col_range(index * width, width);
}

Arrays activation_inputs(LazyMemory& memory, const Tensor& gate_up, const kernel::Activation& activation) {
  const array first = memory.read(part_of(gate_up, activation, 0));
  return {first, activation.is_gated() ? memory.read(part_of(gate_up, activation, 1)) : array(0.0F),
          array(activation.limit), array(activation.alpha)};
}

array uint64_scalar(uint64_t value) { return array(value, mx::uint64); }

// random_bits() of core/random.h.
array mix_bits(const array& key, const array& position) {
  array bits = key + (position + uint64_scalar(1)) * uint64_scalar(0x9E3779B97F4A7C15);
  bits = (bits ^ (bits >> uint64_scalar(30))) * uint64_scalar(0xBF58476D1CE4E5B9);
  bits = (bits ^ (bits >> uint64_scalar(27))) * uint64_scalar(0x94D049BB133111EB);
  return bits ^ (bits >> uint64_scalar(31));
}

}  // namespace

void run(const kernel::Zero& call, LazyMemory& memory) {
  in_tiles(memory, call.out, 1, [&](const Tile& tile) {
    const Tensor out = tile.of(call.out);
    memory.write(out, mx::broadcast_to(array(0, type_of(out.dtype)), dims(out.rows, out.cols)));
  });
}

void run(const kernel::Copy& call, LazyMemory& memory) {
  in_tiles(memory, call.out, 2,
           [&](const Tile& tile) { memory.write(tile.of(call.out), memory.read(tile.of(call.x))); });
}

void run(const kernel::Add& call, LazyMemory& memory) {
  in_tiles(memory, call.out, 1, [&](const Tile& tile) {
    memory.write(tile.of(call.out), memory.read(tile.of(call.a)) + memory.read(tile.of(call.b)));
  });
}

void run(const kernel::Map& call, LazyMemory& memory) {
  in_tiles(memory, call.out, 7, [&](const Tile& tile) {
    const Tensor out = tile.of(call.out);
    const array value = memory.apply(formula_of(call.function), out.dtype,
                                     {memory.read(tile.of(call.a)), call.b ? memory.read(tile.of(call.b)) : array(1.0F),
                                      array(call.alpha), array(call.beta)});
    memory.write(out, mx::broadcast_to(value, dims(out.rows, out.cols)));
  });
}

void run(const kernel::Dropout& call, LazyMemory& memory) {
  memory.in_pieces(call.x.rows, 24 * float_bytes(call.x.cols), [&](Piece piece) {
    const array row_keys = mx::view(memory.read(piece.cols(call.row_keys), dims(piece.count, 1)), mx::uint32);
    const array keys = mix_bits(mx::astype(row_keys, mx::uint64), uint64_scalar(call.site));
    const array cols = mx::astype(mx::arange(static_cast<int>(call.x.cols)), mx::uint64);
    const Formula formula = [](const Arrays& in) -> Arrays {
      const array uniform = wide(mix_bits(in[1], in[2]) >> uint64_scalar(40)) / static_cast<float>(1 << 24);
      return {mx::where(uniform >= in[3], in[0] / (1.0F - in[3]), array(0.0F))};
    };
    memory.write(
        piece.rows(call.out),
        memory.apply(formula, call.out.dtype, {memory.read(piece.rows(call.x)), keys, cols, array(call.probability)}));
  });
}

void run(const kernel::Activate& call, LazyMemory& memory) {
  memory.in_pieces(call.out.rows, 10 * float_bytes(call.out.cols), [&](Piece piece) {
    memory.write(piece.rows(call.out),
                 memory.apply(activation_of(call.activation.kind), call.out.dtype,
                              activation_inputs(memory, piece.rows(call.gate_up), call.activation)));
  });
}

void run(const kernel::ActivateBackward& call, LazyMemory& memory) {
  memory.in_pieces(call.dout.rows, 20 * float_bytes(call.dout.cols), [&](Piece piece) {
    Arrays inputs = activation_inputs(memory, piece.rows(call.gate_up), call.activation);
    inputs.push_back(memory.read(piece.rows(call.dout)));
    const Arrays gradients = memory.apply_all(gradients_of(call.activation.kind), call.dout.dtype, inputs);
    for (int64_t i = 0; i < call.activation.parts(); ++i)
      memory.write(part_of(piece.rows(call.dgate_up), call.activation, i), gradients[i]);
  });
}

}  // namespace ferrule::mlx
