#include "ops/weight.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "ops/stack_scope.h"

namespace ferrule::ops {
namespace {

// Between contiguous tensors of two devices, through a bounded piece of host memory.
void carry(Context& from, const Tensor& source, Context& to, const Tensor& target) {
  constexpr int64_t kPieceElements = 1 << 20;
  const int64_t count = from.workspace().counting() ? 1 : source.count();
  std::vector<std::byte> piece(static_cast<size_t>(std::min(count, kPieceElements)) * size_of(source.dtype));
  for (int64_t first = 0; first < count; first += kPieceElements) {
    const auto part = [&](const Tensor& whole) {
      return whole.reshaped(1, count).col_range(first, std::min(kPieceElements, count - first));
    };
    from.stream().download(piece.data(), part(source));
    to.stream().upload(part(target), piece.data());
  }
}

void multiply_on_peer(Context& context, Context& peer, kernel::Matmul call) {
  StackScope here(context);
  StackScope there(peer);
  const auto send = [&](const Tensor& operand) {
    const Tensor packed = here.like(operand);
    const Tensor sent = there.like(operand);
    context.launch(kernel::Copy{.x = operand, .out = packed});
    carry(context, packed, peer, sent);
    return sent;
  };
  const Tensor result = call.c;
  call.a = send(call.a);
  if (call.bias) call.bias = send(call.bias);
  call.c = call.accumulate ? send(result) : there.like(result);
  peer.stream().set_dry_run(context.stream().is_dry_run());
  peer.launch(call);
  const Tensor received = here.like(result);
  carry(peer, call.c, context, received);
  context.launch(kernel::Copy{.x = received, .out = result});
}

void multiply_part(Context& context, const WeightPart& part, kernel::Matmul call) {
  if (part.matrix.format.quantized()) {
    call.quantized_b = part.matrix;
    call.may_quantize_a = call.a.dtype != DType::F32 && context.may_quantize_activations();
  } else {
    call.b = part.matrix.codes;
  }
  if (part.fetch) context.stream().on_host([&] { part.fetch(0, part.matrix); });
  if (part.peer != nullptr) {
    multiply_on_peer(context, *part.peer, call);
  } else {
    context.launch(call);
  }
}

kernel::GatherRows gather_from(const WeightMatrix& table, const Tensor& ids, const Tensor& out) {
  if (table.format.quantized()) return {.indices = ids, .out = out, .quantized_table = table};
  return {.table = table.codes, .indices = ids, .out = out};
}

// Reads only the rows that are asked for. All parts of a table but the last have one size and format.
void look_up_offloaded(Context& context, const Tensor& ids, std::span<const WeightPart> parts, const Tensor& out) {
  const WeightMatrix& slot = parts.front().matrix;
  std::vector<int32_t> wanted(static_cast<size_t>(ids.cols));
  context.stream().download(wanted.data(), ids);
  std::vector<int32_t> in_order(static_cast<size_t>(std::min(ids.cols, slot.rows())));
  std::iota(in_order.begin(), in_order.end(), 0);
  StackScope scope(context);
  const Tensor indices = scope.like(ids.col_range(0, std::ssize(in_order)));
  context.stream().upload(indices, in_order.data());

  for (int64_t first = 0; first < ids.cols; first += slot.rows()) {
    const int64_t count = std::min(slot.rows(), ids.cols - first);
    context.stream().on_host([&] {
      for (int64_t i = 0; i < count; ++i) {
        const int32_t id = wanted[first + i];
        parts[id / slot.rows()].fetch(id % slot.rows(), slot.row_range(i, 1));
      }
    });
    context.launch(gather_from(slot, indices.col_range(0, count), out.row_range(first, count)));
  }
}

}  // namespace

void multiply(Context& context, const Tensor& x, const Weight& weight, const Tensor& y, const Tensor& bias) {
  if (weight.parts.empty())
    context.launch(kernel::Matmul{.a = x, .b = weight.value, .c = y, .transpose_b = true, .bias = bias});
  for (const WeightPart& part : weight.parts) {
    const auto own = [&](const Tensor& all) { return all ? all.col_range(part.first_row, part.matrix.rows()) : all; };
    multiply_part(context, part, {.a = x, .c = own(y), .transpose_b = true, .bias = own(bias)});
  }
}

void multiply_back(Context& context, const Tensor& dy, const Weight& weight, const Tensor& dx) {
  if (weight.parts.empty()) context.launch(kernel::Matmul{.a = dy, .b = weight.value, .c = dx});
  // The parts' shares are summed in float32, and rounded once.
  StackScope scope(context);
  const Tensor sum =
      weight.parts.size() > 1 && dx.dtype != DType::F32 ? scope.like({.rows = dx.rows, .cols = dx.cols}) : dx;
  for (const WeightPart& part : weight.parts) {
    multiply_part(context, part,
                  {.a = dy.col_range(part.first_row, part.matrix.rows()), .c = sum, .accumulate = part.first_row > 0});
  }
  if (sum != dx) context.launch(kernel::Copy{.x = sum, .out = dx});
}

WeightMatrix whole_matrix(Context& context, const Weight& weight) {
  if (weight.parts.empty()) return unquantized(weight.value);
  const WeightPart& first = weight.parts.front();
  if (!first.fetch && first.peer == nullptr) return first.matrix;
  const WeightMatrix whole =
      lay_out(first.matrix.format, weight.rows(), weight.cols(), std::bind_front(&Context::temporary, &context));
  for (const WeightPart& part : weight.parts) {
    const WeightMatrix own = whole.row_range(part.first_row, part.matrix.rows());
    if (part.fetch) {
      context.stream().on_host([&] { part.fetch(0, own); });
      continue;
    }
    part.peer->stream().set_dry_run(context.stream().is_dry_run());
    for (const auto plane : {&WeightMatrix::codes, &WeightMatrix::scales, &WeightMatrix::biases}) {
      if (own.*plane) carry(*part.peer, part.matrix.*plane, context, own.*plane);
    }
  }
  return whole;
}

void look_up(Context& context, const Tensor& ids, const Weight& table, const Tensor& out) {
  if (table.parts.empty()) {
    context.launch(gather_from(unquantized(table.value), ids, out));
  } else if (table.parts.front().fetch) {
    look_up_offloaded(context, ids, table.parts, out);
  } else if (Context* peer = table.parts.front().peer) {
    StackScope there(*peer);
    const kernel::GatherRows call = gather_from(table.parts.front().matrix, there.like(ids), there.like(out));
    peer->stream().set_dry_run(context.stream().is_dry_run());
    carry(context, ids, *peer, call.indices);
    peer->launch(call);
    carry(*peer, call.out, context, out);
  } else {
    context.launch(gather_from(table.parts.front().matrix, ids, out));
  }
}

}  // namespace ferrule::ops
