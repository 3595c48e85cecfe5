// The log-sum-exp is never compared: it only passes from a device's forward call to its own backward call.
#include <cmath>

#include "check/families.h"

namespace ferrule::check {
namespace {

using kernel::kCacheBlockTokens;

struct Heads {
  int64_t queries = 4;
  int64_t keys = 2;
  int64_t size = 64;
  int64_t window = 0;
  bool sinks = false;
};

kernel::AttentionInputs inputs(Trial& trial, const Heads& heads, const Tensor& positions) {
  const int64_t tokens = positions.cols;
  return {.q = trial.sliced(tokens, heads.queries * heads.size),
          .k = trial.sliced(tokens, heads.keys * heads.size),
          .v = trial.sliced(tokens, heads.keys * heads.size),
          .positions = positions,
          .head_dim = heads.size,
          .scale = 3 / std::sqrt(static_cast<float>(heads.size)),
          .window = heads.window,
          .sinks = heads.sinks ? trial.random_f32(1, heads.queries, 4) : Tensor()};
}

void packed(Trial& trial, const Heads& heads) {
  const kernel::AttentionInputs in = inputs(trial, heads, trial.positions());
  const kernel::Attention forward{in, trial.like(in.q), trial.random_f32(heads.queries, in.q.rows)};
  trial.run({forward}, {forward.out});
  trial.run(kernel::AttentionBackward{forward, trial.like(in.q), trial.like(in.q), trial.like(in.k), trial.like(in.v),
                                      heads.sinks ? trial.like(in.sinks) : Tensor()});
}

// Its blocks are out of order, and no two sequences share one.
Tensor block_table(Trial& trial, int64_t sequences, int64_t blocks_each) {
  const int64_t blocks = sequences * blocks_each;
  return trial.indices(blocks, blocks, blocks - 1).reshaped(sequences, blocks_each);
}

// Two sequences take a chunk of their prompts after `history` tokens, and then decode one.
void paged(Trial& trial, const Heads& heads, int32_t history, bool quantized = false) {
  const int32_t chunk = trial.lengths().front();
  const int64_t context = history + chunk + 1;
  const Tensor table = block_table(trial, 2, ceil_div(context, kCacheBlockTokens));
  const int64_t cache_rows = table.count() * kCacheBlockTokens;
  const int64_t width = 2 * heads.keys * heads.size;
  const Tensor cache = quantized ? trial.zeros(DType::U8, cache_rows, kernel::quantized_cache_cols(width, heads.size))
                                 : trial.random(cache_rows, width);
  int32_t first = history;
  for (const int32_t length : {chunk, 1}) {
    const kernel::AttentionInputs in = inputs(trial, heads, trial.positions({length, length}, first));
    const kernel::PagedAttention call{in,      cache,           trial.offsets({length, length}), table, length,
                                      context, trial.like(in.q)};
    // At a tie, a device may round a value to the other 8-bit code.
    trial.run({call}, {call.out, quantized ? Tensor() : cache}, quantized ? 0x1p-6 : 0);
    first += length;
  }
}

// Integers that every type holds, so that the scores are exact and differ.
Tensor chosen_keys(Trial& trial, const Tensor& positions, int64_t longest) {
  constexpr int64_t kWidth = 32;
  const int64_t tokens = positions.cols;
  std::vector<float> keys(tokens * kWidth);
  std::vector<float> queries(2 * tokens * kWidth);
  for (int64_t token = 0; token < tokens; ++token) {
    keys[token * kWidth + 5] = static_cast<float>(token * 89 % 251 + 1);
    queries[2 * token * kWidth + 5] = 1;
    queries[(2 * token + 1) * kWidth + 5] = -2;
  }
  const kernel::ChooseKeys call{
      .q = trial.floats(trial.type, tokens, queries),
      .weights = trial.floats(DType::F32, tokens, std::vector<float>(2 * tokens, 1)),
      .keys = {.rows = trial.floats(trial.type, tokens, keys), .positions = positions, .max_context = longest},
      .chosen = trial.zeros(DType::I32, tokens, 16)};
  trial.run(call);
  return call.chosen;
}

}  // namespace

void attention(Trial& trial) {
  packed(trial, {});
  packed(trial, {.queries = 2, .keys = 1, .size = 128, .window = 24});
  if (trial.large) packed(trial, {.queries = 2, .keys = 2, .size = 96});
}

void attention_sinks(Trial& trial) {
  packed(trial, {.window = 24, .sinks = true});
  paged(trial, {.sinks = true}, 30);
}

void wide_heads(Trial& trial) {
  for (const int64_t size : {256, 512}) {
    packed(trial, {.queries = 2, .keys = 1, .size = size});
    paged(trial, {.queries = 2, .keys = 1, .size = size}, 30);
  }
}

void paged_attention(Trial& trial) {
  // GPUs split a long context among their cores.
  paged(trial, {.queries = 2, .keys = 1}, trial.large ? 4200 : 1100);
  paged(trial, {.size = 128, .window = 40}, 100);
  paged(trial, {}, 0, /*quantized=*/true);
}

void latent_attention(Trial& trial) {
  constexpr int64_t kHeads = 4;
  constexpr int64_t kValues = 64;
  constexpr int64_t kWidth = kValues + 32;
  const int64_t tokens = trial.tokens();
  const int32_t longest = trial.lengths().front();
  const kernel::KeyRows own{
      .rows = trial.random(tokens, kWidth), .positions = trial.positions(), .max_context = longest};
  kernel::LatentAttention forward{.q = trial.random(tokens, kHeads * kWidth),
                                  .keys = own,
                                  .value_dim = kValues,
                                  .scale = 0.3F,
                                  .out = trial.random(tokens, kHeads * kValues),
                                  .log_sum_exp = trial.random_f32(tokens, kHeads)};
  for (const Tensor& chosen : {Tensor(), chosen_keys(trial, own.positions, longest)}) {
    forward.chosen = chosen;
    trial.run({forward}, {forward.out});
    trial.run(kernel::LatentAttentionBackward{forward, trial.like(forward.out), trial.like(forward.q),
                                              trial.random_f32(tokens, kWidth)});
  }

  const Tensor table = block_table(trial, 3, ceil_div<int64_t>(longest, kCacheBlockTokens));
  forward.keys = {trial.random(table.count() * kCacheBlockTokens, kWidth),
                  own.positions,
                  trial.offsets(trial.lengths()),
                  table,
                  longest,
                  longest};
  trial.run(kernel::StoreKeyRows{own.rows, forward.keys});
  trial.run({forward}, {forward.out});

  trial.run(kernel::HeadMatmul{.heads = kHeads,
                               .a = forward.out,
                               .a_step = kValues,
                               .b = trial.weights({.dtype = trial.type}, kHeads * 32, kValues),
                               .b_step = 32,
                               .c = trial.random(tokens, kHeads * 32),
                               .c_step = 32,
                               .transpose_b = true});
}

}  // namespace ferrule::check
