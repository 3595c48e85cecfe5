#include "backend/mlx/kernels.h"
#include "backend/mlx/norm.h"

// MLX's own RoPE computes its angles from positions that follow one another, and takes no table.
namespace ferrule::mlx {
namespace {

struct Rotation {
  Tensor table;
  bool interleaved = false;
  bool inverse = false;
};

// Rotates the first elements of each head of x [tokens, heads, size].
array rotate(LazyMemory& memory, const array& x, const Rotation& rotation, DType type) {
  const int64_t tokens = x.shape(0);
  const int64_t heads = x.shape(1);
  const int64_t rotated = rotation.table.cols;
  const int64_t half = rotated / 2;
  if (rotated == 0) return x;
  // Each pair lies along an axis of two. One formula broadcasts over it, so no halves need to be joined.
  const bool last = rotation.interleaved;
  const Arrays pair =
      mx::split(mx::reshape(part(x, 2, 0, rotated), last ? dims(tokens, heads, half, 2) : dims(tokens, heads, 2, half)),
                2, last ? 3 : 2);
  const mx::Shape angles = last ? dims(tokens, 1, half, 1) : dims(tokens, 1, 1, half);
  const Formula forward = [](const Arrays& in) -> Arrays {
    return {mx::where(in[4], in[0] * in[2] - in[1] * in[3], in[1] * in[2] + in[0] * in[3])};
  };
  const Formula inverse = [](const Arrays& in) -> Arrays {
    return {mx::where(in[4], in[0] * in[2] + in[1] * in[3], in[1] * in[2] - in[0] * in[3])};
  };
  const array is_first({true, false}, last ? dims(1, 2) : dims(2, 1));
  array turned = memory.apply(rotation.inverse ? inverse : forward, type,
                              {pair[0], pair[1], memory.read(rotation.table.col_range(0, half), angles),
                               memory.read(rotation.table.col_range(half, half), angles), is_first});
  if (rotated == x.shape(2)) return turned;
  return mx::concatenate({mx::reshape(turned, dims(tokens, heads, rotated)), part(x, 2, rotated, x.shape(2) - rotated)},
                         2);
}

array read_heads(LazyMemory& memory, const Tensor& tensor, int64_t size) {
  return memory.read(tensor, dims(tensor.rows, tensor.cols / size, size));
}

// The query heads and the key heads. Attention reads them apart, so they are written apart.
struct Side {
  Piece cols;
  Tensor weight;
  Tensor dweight;
};

std::vector<Side> sides_of(const kernel::NormRope& call, const Tensor& dq_weight = {}, const Tensor& dk_weight = {}) {
  const int64_t queries = call.query_heads * call.head_dim();
  std::vector<Side> sides = {{{0, queries}, call.q_weight, dq_weight},
                             {{queries, call.qk.cols - queries}, call.k_weight, dk_weight}};
  std::erase_if(sides, [](const Side& side) { return side.cols.count == 0; });
  return sides;
}

using Results = std::vector<std::pair<Tensor, array>>;

}  // namespace

void run(const kernel::RopeTable& call, LazyMemory& memory) {
  const int64_t half = call.frequencies.cols;
  memory.in_pieces(call.rotation.rows, 6 * float_bytes(half), [&](Piece piece) {
    const Formula formula = [](const Arrays& in) -> Arrays {
      const array angles = wide(in[0]) * in[1];
      return {in[2] * mx::cos(angles), in[2] * mx::sin(angles)};
    };
    const Arrays halves = memory.apply_all(formula, DType::F32,
                                           {memory.read(piece.cols(call.positions), dims(piece.count, 1)),
                                            memory.read(call.frequencies), array(call.magnitude)});
    memory.write(piece.rows(call.rotation).col_range(0, half), halves[0]);
    memory.write(piece.rows(call.rotation).col_range(half, half), halves[1]);
  });
}

void run(const kernel::NormRope& call, LazyMemory& memory) {
  const int64_t size = call.head_dim();
  memory.in_pieces(call.qk.rows, 14 * float_bytes(call.qk.cols + call.v.cols), [&](Piece piece) {
    Results results;
    for (const Side& side : sides_of(call)) {
      array x = read_heads(memory, side.cols.cols(piece.rows(call.qk)), size);
      if (side.weight) x = rms_norm(memory, x, side.weight, call.weight_offset, call.eps);
      results.emplace_back(side.cols.cols(piece.rows(call.out)),
                           rotate(memory, x, {piece.rows(call.rotation)}, call.out.dtype));
    }
    if (call.v) {
      results.emplace_back(piece.rows(call.v_out),
                           rms_norm(memory, read_heads(memory, piece.rows(call.v), size), {}, 0, call.eps));
    }
    for (const auto& [tensor, value] : results) memory.write(tensor, value);
  });
}

void run(const kernel::NormRopeBackward& call, LazyMemory& memory) {
  const kernel::NormRope& forward = call.forward;
  const int64_t size = forward.head_dim();
  memory.in_pieces(call.dqk.rows, 28 * float_bytes(call.dqk.cols + call.dv.cols), [&](Piece piece) {
    Results results;
    for (const Side& side : sides_of(forward, call.dq_weight, call.dk_weight)) {
      const Tensor gradient = side.cols.cols(piece.rows(call.dqk));
      const array dy =
          rotate(memory, read_heads(memory, gradient, size), {.table = piece.rows(forward.rotation), .inverse = true},
                 side.weight ? DType::F32 : gradient.dtype);
      if (!side.weight) {
        results.emplace_back(gradient, dy);
        continue;
      }
      const array x = read_heads(memory, side.cols.cols(piece.rows(forward.qk)), size);
      const auto [dx, dweight] =
          rms_norm_backward(memory, x, side.weight, forward.weight_offset, forward.eps, mx::reshape(dy, x.shape()));
      results.emplace_back(gradient, dx);
      if (side.dweight) results.emplace_back(side.dweight, memory.read_flat(side.dweight) + dweight);
    }
    if (call.dv) {
      const array v = read_heads(memory, piece.rows(forward.v), size);
      const array dy = read_heads(memory, piece.rows(call.dv), size);
      results.emplace_back(piece.rows(call.dv), rms_norm_backward(memory, v, {}, 0, forward.eps, dy).dx);
    }
    for (const auto& [tensor, value] : results) memory.write(tensor, value);
  });
}

void run(const kernel::RotateHeads& call, LazyMemory& memory) {
  // x may end with the last head's rotated elements, and then that head is shorter than the others.
  const int64_t whole = call.heads == 1 ? 0 : std::min(call.heads, call.x.cols / call.step);
  const std::array<std::pair<Piece, int64_t>, 2> groups = {
      {{{0, whole * call.step}, call.step},
       {{whole * call.step, (call.heads - whole) * call.rotation.cols}, call.rotation.cols}}};
  for (const auto& group : groups) {
    if (group.first.count == 0) continue;
    memory.in_pieces(call.x.rows, 10 * float_bytes(group.first.count), [&](Piece piece) {
      const Tensor x = group.first.cols(piece.rows(call.x));
      memory.write(x, rotate(memory, read_heads(memory, x, group.second),
                             {piece.rows(call.rotation), call.interleaved, call.inverse}, x.dtype));
    });
  }
}

}  // namespace ferrule::mlx
