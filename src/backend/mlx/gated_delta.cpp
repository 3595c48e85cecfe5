#include <mlx/fast.h>
#include <mlx/primitives.h>
#include <mlx/transforms.h>

#include <cmath>

#include "backend/mlx/delta_step.h"
#include "backend/mlx/kernels.h"
#include "backend/mlx/sequences.h"
#include "core/error.h"

// The gated delta rule on MLX's op, in float32. MLX's states are [sequences, value heads, value_dim, key_dim].
namespace ferrule::mlx {
namespace {

using kernel::GatedDelta;

enum Input : uint8_t { kQ, kK, kV, kB, kA, kALog, kDtBias, kState };

// Gives the output and the new state.
Arrays delta_rule(const Arrays& in) {
  const auto size = static_cast<float>(in[kQ].shape(-1));
  // The RMS norm is the L2 norm times sqrt(size).
  const auto normed = [&](const array& heads) {
    return mx::fast::rms_norm(heads, std::nullopt, kernel::kDeltaNormEps / size);
  };
  const array decay = mx::exp(-mx::exp(in[kALog]) * mx::logaddexp(in[kA] + in[kDtBias], array(0.0F)));
  return mx::fast::gated_delta_update(normed(in[kQ]) / size, normed(in[kK]) / std::sqrt(size), in[kV], decay,
                                      mx::sigmoid(in[kB]), in[kState]);
}

array zero_state(const GatedDelta& call, int64_t sequences) {
  return mx::zeros(dims(sequences, call.value_heads(), call.value_dim(), call.key_dim));
}

// MLX has Metal kernels for some sizes only, and otherwise builds a few ops for each token.
bool is_fused(const GatedDelta& call, const Options& options) {
  if (!options.metal) return false;
  const array keys = mx::zeros(dims(1, 1, call.key_heads(), call.key_dim));
  const array gates = mx::zeros(dims(1, 1, call.value_heads()));
  const Arrays results = mx::fast::gated_delta_update(
      keys, keys, mx::zeros(dims(1, 1, call.value_heads(), call.value_dim())), gates, gates, zero_state(call, 1));
  return std::string_view(results.front().primitive().name()) == "GatedDeltaUpdate";
}

size_t state_bytes(const GatedDelta& call) { return float_bytes(call.v.cols * call.key_dim); }

// The fused backward kernel keeps at most one state for each token.
size_t token_bytes(const GatedDelta& call, bool is_backward, const Options& options) {
  const size_t rows = (is_backward ? 24 : 8) * float_bytes(call.q.cols + call.v.cols);
  if (is_fused(call, options)) return rows + (is_backward ? state_bytes(call) : 0);
  // An op's description weighs more than its values where heads are small.
  constexpr size_t kGraphBytes = 16 << 10;
  return rows + (is_backward ? 3 : 1) * (5 * state_bytes(call) + kGraphBytes);
}

// The copies of its state that a sequence needs around the op.
constexpr int kStateCopies = 5;

std::vector<SequenceGroup> groups_of(const GatedDelta& call, size_t bytes_each, LazyMemory& memory) {
  const kernel::Recurrence& sequences = call.sequences;
  return group_sequences(memory, sequences.positions, sequences.states ? sequences.offsets : Tensor(),
                         [&](int64_t length) { return length * bytes_each + kStateCopies * state_bytes(call); });
}

array read_heads(LazyMemory& memory, const Tensor& all, const SequenceGroup& group, Piece tokens, int64_t heads) {
  return wide(
      memory.read(group.rows(tokens).rows(all), dims(group.sequences.count, tokens.count, heads, all.cols / heads)));
}

Arrays read_inputs(LazyMemory& memory, const GatedDelta& call, const SequenceGroup& group, Piece tokens,
                   const array& state) {
  const auto gates = [&](const Tensor& all) {
    return wide(memory.read(group.rows(tokens).rows(all), dims(group.sequences.count, tokens.count, all.cols)));
  };
  return {read_heads(memory, call.q, group, tokens, call.key_heads()),
          read_heads(memory, call.k, group, tokens, call.key_heads()),
          read_heads(memory, call.v, group, tokens, call.value_heads()),
          gates(call.b),
          gates(call.a),
          memory.read_flat(call.a_log),
          memory.read_flat(call.dt_bias),
          state};
}

std::vector<Piece> chunks_of(const SequenceGroup& group, int64_t step) {
  if (group.sequences.count > 1) step = group.length;
  std::vector<Piece> chunks;
  for (int64_t first = 0; first < group.length; first += step)
    chunks.push_back({first, std::min(step, group.length - first)});
  return chunks;
}

void expect_chunk(LazyMemory& memory, const GatedDelta& call, const SequenceGroup& group, Piece tokens,
                  size_t bytes_each) {
  memory.expect(group.sequences.count * (tokens.count * bytes_each + kStateCopies * state_bytes(call)));
}

array read_state(LazyMemory& memory, const GatedDelta& call, const SequenceGroup& group) {
  const int64_t count = group.sequences.count;
  if (group.is_new) return zero_state(call, count);
  const array rows =
      mx::take(memory.read(call.sequences.states), memory.read_flat(group.sequences.cols(call.sequences.sources)), 0);
  return mx::swapaxes(mx::reshape(rows, dims(count, call.value_heads(), call.key_dim, call.value_dim())), 2, 3);
}

// The backward call keeps the state before each chunk. Chunks of at least this many tokens bound their number too.
int64_t shortest_backward_chunk(int64_t tokens) {
  return static_cast<int64_t>(std::ceil(std::sqrt(static_cast<double>(tokens))));
}

}  // namespace

void run(const GatedDelta& call, LazyMemory& memory) {
  // From here on MLX's chunked kernel makes up for copying the state.
  constexpr int64_t kLongPrompt = 32;
  const Options& options = memory.options();
  if (call.sequences.states && options.own_kernels &&
      (call.sequences.max_queries < kLongPrompt || !is_fused(call, options))) {
    return run_delta_step(call, memory);
  }
  const size_t bytes_each = token_bytes(call, false, options);
  for (const SequenceGroup& group : groups_of(call, bytes_each, memory)) {
    array state = read_state(memory, call, group);
    for (const Piece& tokens : chunks_of(group, memory.half_batch(bytes_each))) {
      expect_chunk(memory, call, group, tokens, bytes_each);
      const Arrays results = delta_rule(read_inputs(memory, call, group, tokens, state));
      memory.write(group.rows(tokens).rows(call.out), results[0]);
      state = memory.keep(results[1]);
    }
    if (!call.sequences.states) continue;
    memory.store({{mx::flatten(mx::swapaxes(state, 2, 3), 1, 3), call.sequences.states,
                   memory.read_flat(group.sequences.cols(call.sequences.targets))}});
  }
}

size_t fixed_bytes(const GatedDelta& call, const Options& options) {
  return kStateCopies * state_bytes(call) + token_bytes(call, false, options) +
         (call.sequences.states ? call.out.bytes() : 0);
}

void run(const kernel::GatedDeltaBackward& call, LazyMemory& memory) {
  const GatedDelta& forward = call.forward;
  const size_t bytes_each = token_bytes(forward, true, memory.options());
  for (const SequenceGroup& group : groups_of(forward, bytes_each, memory)) {
    const std::vector<Piece> chunks =
        chunks_of(group, std::max(memory.half_batch(bytes_each), shortest_backward_chunk(group.length)));
    Arrays states = {zero_state(forward, group.sequences.count)};
    for (const Piece& tokens : std::span(chunks).first(chunks.size() - 1)) {
      expect_chunk(memory, forward, group, tokens, token_bytes(forward, false, memory.options()));
      states.push_back(memory.keep(delta_rule(read_inputs(memory, forward, group, tokens, states.back()))[1]));
    }
    array dstate = states.front();
    for (auto tokens = chunks.rbegin(); tokens != chunks.rend(); ++tokens, states.pop_back()) {
      expect_chunk(memory, forward, group, *tokens, bytes_each);
      const Arrays gradients =
          mx::vjp(delta_rule, read_inputs(memory, forward, group, *tokens, states.back()),
                  Arrays{read_heads(memory, call.dout, group, *tokens, forward.value_heads()), dstate})
              .second;
      memory.add_to(call.da_log, gradients[kALog]);
      memory.add_to(call.ddt_bias, gradients[kDtBias]);
      const std::array targets = {call.dq, call.dk, call.dv, call.db, call.da};
      for (size_t i = 0; i < targets.size(); ++i) memory.write(group.rows(*tokens).rows(targets[i]), gradients[i]);
      if (tokens->first > 0) dstate = memory.keep(gradients[kState]);
    }
  }
}

size_t fixed_bytes(const kernel::GatedDeltaBackward& call, const Options& options) {
  const size_t state = state_bytes(call.forward);
  return kStateCopies * state +
         shortest_backward_chunk(call.dout.rows) * (state + token_bytes(call.forward, true, options));
}

std::string slow_path(const kernel::GatedDeltaBackward& call, const Options& options) {
  const GatedDelta& forward = call.forward;
  if (!options.metal || is_fused(forward, options)) return {};
  return format_text("Gated DeltaNet is trained token by token, since MLX has no kernel for {} and {} heads of {} x {}",
                     forward.key_heads(), forward.value_heads(), forward.key_dim, forward.value_dim());
}

}  // namespace ferrule::mlx
