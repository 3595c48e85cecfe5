#include "backend/mlx/norm.h"

#include <mlx/fast.h>
#include <mlx/transforms.h>

#include "backend/mlx/kernels.h"

namespace ferrule::mlx {
namespace {

constexpr int kForwardCopies = 10;
constexpr int kBackwardCopies = 24;

Arrays times_silu(const Arrays& in) { return {in[0] * in[1] * mx::sigmoid(in[1])}; }

// Of x, the gate and the weight, in float32.
using GatedNorm = std::function<Arrays(const Arrays&)>;

GatedNorm function_of(const kernel::GatedRmsNorm& call) {
  return [&call](const Arrays& in) {
    return times_silu({mx::fast::rms_norm(in[0], mx::flatten(in[2]), call.eps), in[1]});
  };
}

GatedNorm function_of(const kernel::GatedGroupNorm& call) {
  return [&call](const Arrays& in) -> Arrays {
    return {mx::fast::rms_norm(times_silu(in).front(), std::nullopt, call.eps) * in[2]};
  };
}

array read_groups(LazyMemory& memory, const Tensor& tensor, int64_t size) {
  return wide(memory.read(tensor, dims(tensor.rows, tensor.cols / size, size)));
}

template <class Forward>
Arrays gated_inputs(LazyMemory& memory, const Forward& call, Piece piece, int64_t size) {
  return {read_groups(memory, piece.rows(call.x), size), read_groups(memory, piece.rows(call.gate), size),
          read_groups(memory, call.weight, size)};
}

template <class Backward>
void gated_backward(const Backward& call, int64_t size, LazyMemory& memory) {
  memory.in_pieces(call.dy.rows, kBackwardCopies * float_bytes(call.dy.cols), [&](Piece piece) {
    const Arrays gradients = mx::vjp(function_of(call.forward), gated_inputs(memory, call.forward, piece, size),
                                     {read_groups(memory, piece.rows(call.dy), size)})
                                 .second;
    memory.add_to(call.dweight, gradients[2]);
    memory.write(piece.rows(call.dx), gradients[0]);
    memory.write(piece.rows(call.dgate), gradients[1]);
  });
}

}  // namespace

array rms_norm(LazyMemory& memory, const array& x, const Tensor& weight, float offset, float eps) {
  if (!weight) return mx::fast::rms_norm(x, std::nullopt, eps);
  if (offset == 0) return mx::fast::rms_norm(x, memory.read_flat(weight), eps);
  const Formula formula = [](const Arrays& in) -> Arrays { return {in[0] * (in[1] + in[2])}; };
  return memory.apply(formula, weight.dtype,
                      {mx::fast::rms_norm(x, std::nullopt, eps), memory.read_flat(weight), array(offset)});
}

NormGradients rms_norm_backward(LazyMemory& memory, const array& x, const Tensor& weight, float offset, float eps,
                                const array& dy) {
  const auto norm = [eps](const Arrays& in) -> Arrays { return {mx::fast::rms_norm(in[0], in[1], eps)}; };
  const array factors = weight ? wide(memory.read_flat(weight)) + offset : mx::ones({x.shape(-1)});
  const Arrays gradients = mx::vjp(norm, Arrays{wide(x), factors}, Arrays{wide(dy)}).second;
  return {gradients[0], gradients[1]};
}

void run(const kernel::AddRmsNorm& call, LazyMemory& memory) {
  memory.in_pieces(call.x.rows, kForwardCopies * float_bytes(call.x.cols), [&](Piece piece) {
    array sum = memory.read(piece.rows(call.x));
    if (call.update) sum = sum + memory.read(piece.rows(call.update));
    const array y = rms_norm(memory, sum, call.weight, call.weight_offset, call.eps);
    if (call.update) memory.write(piece.rows(call.sum), sum);
    memory.write(piece.rows(call.y), y);
  });
}

void run(const kernel::AddRmsNormBackward& call, LazyMemory& memory) {
  memory.in_pieces(call.dy.rows, kBackwardCopies * float_bytes(call.dy.cols), [&](Piece piece) {
    auto [dx, dweight] = rms_norm_backward(memory, memory.read(piece.rows(call.sum)), call.weight, call.weight_offset,
                                           call.eps, memory.read(piece.rows(call.dy)));
    if (call.dsum) dx = dx + memory.read(piece.rows(call.dsum));
    memory.add_to(call.dweight, dweight);
    memory.write(piece.rows(call.dx), dx);
  });
}

void run(const kernel::AddNormed& call, LazyMemory& memory) {
  memory.in_pieces(call.x.rows, kForwardCopies * float_bytes(call.x.cols), [&](Piece piece) {
    const array x = memory.read(piece.rows(call.x));
    const array normed =
        rms_norm(memory, memory.read(piece.rows(call.update)), call.weight, call.weight_offset, call.eps);
    const Formula scaled = [](const Arrays& in) -> Arrays { return {(in[0] + in[1]) * in[2]}; };
    memory.write(piece.rows(call.out),
                 call.scale ? memory.apply(scaled, call.out.dtype, {x, normed, memory.read(call.scale)}) : x + normed);
  });
}

void run(const kernel::GatedRmsNorm& call, LazyMemory& memory) {
  memory.in_pieces(call.x.rows, kForwardCopies * float_bytes(call.x.cols), [&](Piece piece) {
    const mx::Shape heads = dims(piece.count, call.x.cols / call.weight.cols, call.weight.cols);
    const array normed = rms_norm(memory, memory.read(piece.rows(call.x), heads), call.weight, 0, call.eps);
    memory.write(piece.rows(call.y),
                 memory.apply(times_silu, call.y.dtype, {normed, memory.read(piece.rows(call.gate), heads)}));
  });
}

void run(const kernel::GatedRmsNormBackward& call, LazyMemory& memory) {
  gated_backward(call, call.forward.weight.cols, memory);
}

void run(const kernel::GatedGroupNorm& call, LazyMemory& memory) {
  memory.in_pieces(call.x.rows, kForwardCopies * float_bytes(call.x.cols), [&](Piece piece) {
    memory.write(piece.rows(call.y), function_of(call)(gated_inputs(memory, call, piece, call.group_size)).front());
  });
}

void run(const kernel::GatedGroupNormBackward& call, LazyMemory& memory) {
  gated_backward(call, call.forward.group_size, memory);
}

void run(const kernel::LayerNorm& call, LazyMemory& memory) {
  memory.in_pieces(call.x.rows, kForwardCopies * float_bytes(call.x.cols), [&](Piece piece) {
    memory.write(piece.rows(call.y),
                 mx::fast::layer_norm(wide(memory.read(piece.rows(call.x))), wide(memory.read_flat(call.weight)),
                                      wide(memory.read_flat(call.bias)), call.eps));
  });
}

}  // namespace ferrule::mlx
