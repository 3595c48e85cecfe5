#include <mlx/transforms.h>

#include <limits>

#include "backend/mlx/kernels.h"

namespace ferrule::mlx {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

array probabilities(const kernel::Route& call, const array& logits) {
  return call.sigmoid ? mx::sigmoid(logits) : mx::softmax(logits, 1);
}

array weights_of(const kernel::Route& call, const array& shares, const array& experts) {
  array weights = mx::take_along_axis(shares, experts, 1);
  if (call.normalize) weights = weights / (mx::sum(weights, 1, /*keepdims=*/true) + 1e-20F);
  return call.scale == 1 ? weights : weights * call.scale;
}

// The columns of each row's largest scores, best first. MLX's sort is stable, and puts NaN last.
array best(const array& scores, int64_t count) { return part(mx::argsort(-scores, 1), 1, 0, count); }

array keep_best_groups(const kernel::Route& call, const array& scores) {
  const int64_t size = scores.shape(1) / call.groups;
  const array groups = mx::reshape(scores, dims(scores.shape(0), call.groups, size));
  const int64_t counted = std::min<int64_t>(2, size);
  const array group_scores = mx::sum(part(mx::sort(groups, 2), 2, size - counted, counted), 2);
  const array ranks = mx::argsort(best(group_scores, call.groups), 1);
  const array is_kept = mx::expand_dims(ranks < static_cast<uint32_t>(call.kept_groups), 2);
  return mx::reshape(mx::where(is_kept, groups, array(kLowest)), scores.shape());
}

// Sorting keeps keys and indices twice over.
constexpr int kSortCopies = 16;

}  // namespace

void run(const kernel::Route& call, LazyMemory& memory) {
  memory.in_pieces(call.logits.rows, kSortCopies * float_bytes(call.logits.cols), [&](Piece piece) {
    const array shares = probabilities(call, memory.read(piece.rows(call.logits)));
    array scores = call.bias ? shares + memory.read(call.bias) : shares;
    if (call.kept_groups < call.groups) scores = keep_best_groups(call, scores);
    const array experts = best(scores, call.experts.cols);
    memory.write(piece.rows(call.experts), experts);
    memory.write(piece.rows(call.weights), weights_of(call, shares, experts));
  });
}

void run(const kernel::RouteBackward& call, LazyMemory& memory) {
  const kernel::Route& forward = call.forward;
  memory.in_pieces(forward.logits.rows, 12 * float_bytes(forward.logits.cols), [&](Piece piece) {
    const array experts = memory.read(piece.rows(forward.experts));
    const std::function<array(const array&)> weights = [&](const array& logits) {
      return weights_of(forward, probabilities(forward, logits), experts);
    };
    memory.write(
        piece.rows(call.dlogits),
        mx::vjp(weights, memory.read(piece.rows(forward.logits)), memory.read(piece.rows(call.dweights))).second);
  });
}

void run(const kernel::SortChoices& call, LazyMemory& memory) {
  memory.expect(fixed_bytes(call, memory.options()));
  const array experts = memory.read_flat(call.experts);
  const array order = mx::argsort(experts);
  memory.write(call.offsets,
               mx::searchsorted(mx::take(experts, order), mx::arange(static_cast<int>(call.offsets.cols))));
  memory.write(call.tokens, mx::floor_divide(order, array(call.experts.cols, order.dtype())));
  memory.write(call.places, mx::argsort(order));
}

size_t fixed_bytes(const kernel::SortChoices& call, const Options& /*options*/) {
  return kSortCopies * float_bytes(call.experts.count());
}

void run(const kernel::CombineChoices& call, LazyMemory& memory) {
  const int64_t chosen = call.places.cols;
  memory.in_pieces(call.out.rows, (3 * chosen + 4) * float_bytes(call.out.cols), [&](Piece piece) {
    const array rows = mx::take(memory.read(call.sorted), memory.read(piece.rows(call.places)), 0);
    const Formula product = [](const Arrays& in) -> Arrays { return {in[0] * in[1]}; };
    const auto weights = [&] { return memory.read(piece.rows(call.weights), dims(piece.count, chosen, 1)); };
    array sum = mx::sum(call.weights ? memory.apply(product, DType::F32, {rows, weights()}) : wide(rows), 1);
    const Formula add = [](const Arrays& in) -> Arrays { return {in[0] + in[1]}; };
    if (call.base) sum = memory.apply(add, call.out.dtype, {sum, memory.read(piece.rows(call.base))});
    memory.write(piece.rows(call.out), sum);
  });
}

void run(const kernel::CombineChoicesBackward& call, LazyMemory& memory) {
  const int64_t chosen = call.places.cols;
  const Formula product = [](const Arrays& in) -> Arrays { return {in[0] * in[1]}; };
  memory.in_pieces(call.dout.rows, (3 * chosen + 1) * float_bytes(call.dout.cols), [&](Piece piece) {
    const array rows = mx::take(memory.read(call.sorted), memory.read(piece.rows(call.places)), 0);
    const array dout = memory.read(piece.rows(call.dout), dims(piece.count, 1, call.dout.cols));
    memory.write(piece.rows(call.dweights), mx::sum(memory.apply(product, DType::F32, {rows, dout}), 2));
  });

  memory.expect(fixed_bytes(call, memory.options()));
  const array choice_of_row = memory.keep(mx::argsort(memory.read_flat(call.places)));
  memory.in_pieces(call.dsorted.rows, 4 * float_bytes(call.dout.cols), [&](Piece piece) {
    const array choices = part(choice_of_row, 0, piece.first, piece.count);
    const array dout = mx::take(memory.read(call.dout), mx::floor_divide(choices, array(chosen, choices.dtype())), 0);
    const array weights = mx::expand_dims(mx::take(memory.read_flat(call.weights), choices), 1);
    memory.write(piece.rows(call.dsorted), memory.apply(product, call.dsorted.dtype, {dout, weights}));
  });
}

size_t fixed_bytes(const kernel::CombineChoicesBackward& call, const Options& /*options*/) {
  return kSortCopies * float_bytes(call.places.count());
}

}  // namespace ferrule::mlx
