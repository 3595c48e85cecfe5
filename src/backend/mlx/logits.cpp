#include <mlx/transforms.h>

#include <cmath>
#include <numbers>

#include "backend/mlx/kernels.h"

namespace ferrule::mlx {
namespace {

// x * 0 is NaN where x is not finite.
array capped(const array& logits, float cap) {
  return cap == 0 ? logits : cap * mx::tanh(logits / cap) + logits * 0.0F;
}

// NaN for a row with NaN or +infinity.
array log_divisor(const array& logits) {
  // The CPU back end adds a row's terms one by one, which loses the small ones of a large vocabulary.
  constexpr int64_t kBlock = 256;
  const int64_t blocks = mx::default_device() == mx::Device::cpu ? logits.shape(1) / kBlock : 0;
  array terms = logits;
  if (blocks > 1) {
    const array whole = mx::reshape(part(logits, 1, 0, blocks * kBlock), dims(logits.shape(0), blocks, kBlock));
    terms = mx::concatenate({mx::logsumexp(whole, 2), part(logits, 1, blocks * kBlock, logits.shape(1) % kBlock)}, 1);
  }
  const array divisor = mx::logsumexp(terms, 1, /*keepdims=*/true);
  return divisor + divisor * 0.0F;
}

array log_softmax(const array& logits) { return logits - log_divisor(logits); }

array divergence_of(kernel::Divergence kind, const array& log_student, const array& log_teacher) {
  const auto expected = [](const array& log_shares, const array& values) {
    return mx::sum(mx::exp(log_shares) * values, 1, /*keepdims=*/true);
  };
  if (kind == kernel::Divergence::KullbackLeibler) return expected(log_teacher, log_teacher - log_student);
  if (kind == kernel::Divergence::CrossEntropy) return -expected(log_teacher, log_student);
  const array log_mean = mx::logaddexp(log_student, log_teacher) - std::numbers::ln2_v<float>;
  return 0.5F * (expected(log_teacher, log_teacher - log_mean) + expected(log_student, log_student - log_mean));
}

array read_column(LazyMemory& memory, const Tensor& row, Piece piece) {
  return memory.read(piece.cols(row), dims(piece.count, 1));
}

array unless_ignored(const array& targets, const array& values) { return mx::where(targets < 0, array(0.0F), values); }

}  // namespace

void run(const kernel::TokenLogProbs& call, LazyMemory& memory) {
  const int copies = (call.weights ? 9 : 4) + (call.soft_cap != 0 ? 8 : 0);
  memory.in_pieces(call.logits.rows, copies * float_bytes(call.logits.cols), [&](Piece piece) {
    const array logits = capped(wide(memory.read(piece.rows(call.logits))), call.soft_cap);
    const array targets = read_column(memory, call.targets, piece);
    const array divisor = log_divisor(logits);
    const array log_probs = unless_ignored(targets, mx::take_along_axis(logits, targets, 1) - divisor);
    if (call.weights) {
      Arrays inputs = {logits, divisor, targets, mx::arange(static_cast<int>(call.logits.cols)),
                       read_column(memory, call.weights, piece)};
      if (call.soft_cap != 0) inputs.emplace_back(call.soft_cap);
      const Formula gradient = [](const Arrays& in) -> Arrays {
        array slope = in[4] * (mx::exp(in[0] - in[1]) - wide(in[2] == in[3]));
        if (in.size() > 5) slope = slope * (1.0F - mx::square(in[0] / in[5]));
        return {unless_ignored(in[2], slope)};
      };
      memory.write(piece.rows(call.logits), memory.apply(gradient, call.logits.dtype, inputs));
    }
    memory.write(piece.cols(call.log_probs), log_probs);
  });
}

void run(const kernel::DistilledScores& call, LazyMemory& memory) {
  const kernel::TokenLogProbs& student = call.student;
  const kernel::Distillation& rule = call.rule;
  memory.in_pieces(student.logits.rows, 40 * float_bytes(student.logits.cols), [&](Piece piece) {
    const array targets = read_column(memory, student.targets, piece);
    const array teacher = capped(wide(memory.read(piece.rows(call.teacher_logits))), call.teacher_soft_cap);
    const std::function<array(const array&)> score = [&](const array& uncapped) {
      const array logits = capped(uncapped, student.soft_cap);
      const array divergence = divergence_of(rule.divergence, log_softmax(logits / rule.temperature),
                                             log_softmax(teacher / rule.temperature));
      return (1 - rule.share) * mx::take_along_axis(log_softmax(logits), targets, 1) -
             rule.share * rule.temperature * rule.temperature * divergence;
    };
    const array logits = wide(memory.read(piece.rows(student.logits)));
    if (!student.weights) return memory.write(piece.cols(student.log_probs), unless_ignored(targets, score(logits)));
    const auto [scores, gradient] = mx::vjp(score, logits, -read_column(memory, student.weights, piece));
    memory.write(piece.rows(student.logits), unless_ignored(targets, gradient));
    memory.write(piece.cols(student.log_probs), unless_ignored(targets, scores));
  });
}

}  // namespace ferrule::mlx
