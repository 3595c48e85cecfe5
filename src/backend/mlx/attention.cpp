#include "backend/mlx/attention.h"

#include <mlx/fast.h>
#include <mlx/primitives.h>
#include <mlx/transforms.h>

#include <limits>
#include <map>

#include "backend/mlx/kernels.h"

namespace ferrule::mlx {
namespace {

using kernel::AttentionInputs;

// MLX has one fused kernel for up to this many queries, and another for more.
constexpr int64_t kFewQueries = 8;
// Copies of the scores that attention in plain ops makes.
constexpr int kForwardCopies = 5;
constexpr int kBackwardCopies = 12;

int64_t heads_of(const AttentionInputs& in) { return in.q.cols / in.head_dim; }

array mlx_attention(const AttentionInputs& in, const array& q, const array& k, const array& v,
                    const std::optional<array>& sinks) {
  // The keys start at the first that the first query sees, so a single query needs no mask.
  const int window = in.window != 0 && k.shape(2) > in.window ? static_cast<int>(in.window) : -1;
  return mx::fast::scaled_dot_product_attention(q, k, v, in.scale, window, q.shape(2) > 1 ? "causal" : "", std::nullopt,
                                                sinks ? std::optional(mx::astype(*sinks, q.dtype())) : std::nullopt);
}

// Whether MLX takes a FlashAttention kernel, which holds no scores. It tells by the op that it builds. Heads above 128
// may take a blocked form that does hold some.
bool is_fused(const AttentionInputs& in, int64_t queries, const Options& options) {
  if (!options.metal || (queries > kFewQueries && in.head_dim > 128)) return false;
  queries = queries > kFewQueries ? 64 : queries;
  thread_local std::map<std::array<int64_t, 7>, bool> known;
  const auto [entry, is_new] = known.try_emplace(
      {in.q.cols, in.k.cols, in.head_dim, in.window, in.sinks ? 1 : 0, static_cast<int64_t>(in.q.dtype), queries});
  if (is_new) {
    const mx::Dtype type = type_of(in.q.dtype);
    const int64_t keys = in.window != 0 ? in.window + queries - 1 : 1024;
    const array k = mx::zeros(dims(1, in.k.cols / in.head_dim, keys, in.head_dim), type);
    const array out = mlx_attention(in, mx::zeros(dims(1, heads_of(in), queries, in.head_dim), type), k, k,
                                    in.sinks ? std::optional(mx::zeros(dims(heads_of(in)))) : std::nullopt);
    entry->second = std::string_view(out.primitive().name()) == "ScaledDotProductAttention";
  }
  return entry->second;
}

// What attention in plain ops holds for so many keys: widened copies, which the CPU back end's products repeat for each
// query head.
size_t key_bytes(const AttentionInputs& in, int64_t keys, bool widens, const Options& options) {
  return float_bytes(keys * 2 * ((widens ? in.k.cols : 0) + (options.metal ? 0 : in.q.cols)));
}

size_t query_bytes(const AttentionInputs& in, int64_t keys, int copies) {
  return copies * float_bytes(heads_of(in) * keys + in.q.cols);
}

// With a window, longer chunks would mostly compute scores that are masked.
int64_t longest_chunk(const AttentionInputs& in, int64_t length) {
  return in.window == 0 ? length : std::min(length, std::max<int64_t>(in.window, 256));
}

int64_t most_keys(const AttentionInputs& in, int64_t end, int64_t queries) {
  return end - first_visible(end - queries, in.window);
}

Piece visible_to(const AttentionInputs& in, Piece queries) {
  const int64_t first = first_visible(queries.first, in.window);
  return {first, queries.first + queries.count - first};
}

std::optional<array> read_sinks(LazyMemory& memory, const AttentionInputs& in) {
  return in.sinks ? std::optional(memory.read_flat(in.sinks)) : std::nullopt;
}

// Of q, k, v and the sinks, to which MLX's backward kernel gives no gradient.
array attention_with_sinks(const AttentionInputs& in, const Arrays& inputs) {
  const array& q = inputs[0];
  const int queries = q.shape(2);
  const int keys = inputs[1].shape(2);
  const array grouped = mx::reshape(q * in.scale, dims(q.shape(0), inputs[1].shape(1), -1, queries, in.head_dim));
  const array scores = mx::matmul(grouped, mx::swapaxes(mx::expand_dims(inputs[1], 2), 3, 4));
  const array distance = mx::expand_dims(mx::arange(keys - queries, keys), 1) - mx::arange(keys);
  const array is_visible = distance >= 0 && distance < static_cast<int>(in.window != 0 ? in.window : keys);
  const array masked = mx::where(is_visible, scores, array(-std::numeric_limits<float>::infinity()));
  return mx::reshape(mx::matmul(softmax_with_sinks(masked, inputs[3]), mx::expand_dims(inputs[2], 2)), q.shape());
}

// A sequence's sums of dk and dv, before and after a chunk is added, and the chunk's own share of them.
size_t gradient_bytes(const AttentionInputs& in, int64_t length, const Options& options) {
  return 6 * float_bytes(length * in.k.cols) + 3 * key_bytes(in, length, true, options) +
         2 * float_bytes(length * in.q.cols);
}

// In float32, as sums over many queries need.
void attend_backward(const kernel::AttentionBackward& call, const SequenceGroup& group, LazyMemory& memory) {
  const AttentionInputs& in = call.forward.in;
  const int64_t count = group.sequences.count;
  const auto read = [&](const Tensor& all, Piece tokens) {
    return wide(read_heads(memory, group.rows(tokens).rows(all), count, in.head_dim));
  };
  const auto attention = [&](const Arrays& inputs) -> Arrays {
    return {in.sinks ? attention_with_sinks(in, inputs) : mlx_attention(in, inputs[0], inputs[1], inputs[2], {})};
  };
  const int64_t longest = count > 1 ? group.length : longest_chunk(in, group.length);
  const size_t bytes_each = count * query_bytes(in, most_keys(in, group.length, longest), kBackwardCopies);
  const int64_t step = count > 1 ? longest : std::min(longest, memory.half_batch(bytes_each));

  Arrays sums;
  for (int64_t first = 0; first < group.length; first += step) {
    const Piece queries{first, std::min(step, group.length - first)};
    const Piece keys = visible_to(in, queries);
    memory.expect(queries.count * bytes_each + count * gradient_bytes(in, group.length, memory.options()));
    Arrays inputs = {read(in.q, queries), read(in.k, keys), read(in.v, keys)};
    if (in.sinks) inputs.push_back(memory.read_flat(in.sinks));
    const Arrays gradients = mx::vjp(attention, inputs, Arrays{read(call.dout, queries)}).second;
    if (in.sinks) memory.add_to(call.dsinks, gradients[3]);
    memory.write(group.rows(queries).rows(call.dq), swap_heads_and_tokens(gradients[0]));
    if (queries.count == group.length) {
      sums = {gradients[1], gradients[2]};
      break;
    }
    const int64_t heads = in.k.cols / in.head_dim;
    if (sums.empty()) sums.assign(2, mx::zeros(dims(1, heads, group.length, in.head_dim)));
    for (size_t i = 0; i < sums.size(); ++i) {
      sums[i] = memory.keep(mx::slice_update_add(sums[i], gradients[i + 1], dims(0, 0, keys.first, 0),
                                                 dims(1, heads, keys.first + keys.count, in.head_dim)));
    }
  }
  memory.write(group.rows().rows(call.dk), swap_heads_and_tokens(sums[0]));
  memory.write(group.rows().rows(call.dv), swap_heads_and_tokens(sums[1]));
}

}  // namespace

array swap_heads_and_tokens(const array& values) { return mx::swapaxes(values, 1, 2); }

array read_heads(LazyMemory& memory, const Tensor& rows, int64_t sequences, int64_t head_dim) {
  if (rows.rows == sequences) return memory.read(rows, dims(sequences, rows.cols / head_dim, 1, head_dim));
  return swap_heads_and_tokens(
      memory.read(rows, dims(sequences, rows.rows / sequences, rows.cols / head_dim, head_dim)));
}

array softmax_with_sinks(const array& scores, const std::optional<array>& sinks) {
  if (!sinks) return mx::softmax(scores, -1);
  mx::Shape column = scores.shape();
  column.back() = 1;
  const array own = mx::broadcast_to(mx::reshape(*sinks, dims(scores.shape(-4), scores.shape(-3), 1, 1)), column);
  const int axis = static_cast<int>(scores.ndim()) - 1;
  return part(mx::softmax(mx::concatenate({scores, own}, axis), axis), axis, 0, scores.shape(-1));
}

void attend(LazyMemory& memory, const AttentionInputs& in, const SequenceGroup& group, int64_t position,
            const std::function<KeysAndValues(Piece positions)>& read, const Tensor& out) {
  const Options& options = memory.options();
  const int64_t count = group.sequences.count;
  int64_t step = group.length;
  if (count == 1 && is_fused(in, group.length, options)) {
    step = memory.half_batch(query_bytes(in, 0, kForwardCopies));
  } else if (count == 1) {
    const int64_t longest = longest_chunk(in, group.length);
    const int64_t keys = most_keys(in, position + group.length, longest);
    step = std::min(longest, memory.half_batch(query_bytes(in, keys, kForwardCopies)));
  }
  for (int64_t first = 0; first < group.length; first += step) {
    const Piece queries{first, std::min(step, group.length - first)};
    const Piece keys = visible_to(in, {position + first, queries.count});
    const bool fused = is_fused(in, queries.count, options);
    // Plain ops would round the scores to 16 bits. Decoding bears that, since widening would copy the cache each step.
    const bool widens = !fused && group.length > 1 && in.q.dtype != DType::F32;
    memory.expect(count * (queries.count * query_bytes(in, fused ? 0 : keys.count, kForwardCopies) +
                           (fused ? 0 : key_bytes(in, keys.count, widens, options))));
    const array q = read_heads(memory, group.rows(queries).rows(in.q), count, in.head_dim);
    const auto [k, v] = read(keys);
    const std::optional<array> sinks = read_sinks(memory, in);
    const array result =
        widens ? mlx_attention(in, wide(q), wide(k), wide(v), sinks) : mlx_attention(in, q, k, v, sinks);
    memory.write(group.rows(queries).rows(out), queries.count == 1 ? result : swap_heads_and_tokens(result));
  }
}

size_t attention_bytes(const AttentionInputs& in, int64_t keys, const Options& options) {
  // A sequence's last chunk may be too short for the kernel that the others take.
  return key_bytes(in, keys, in.q.dtype != DType::F32, options) +
         (options.metal ? kFewQueries : 1) * query_bytes(in, keys, kForwardCopies);
}

void run(const kernel::Attention& call, LazyMemory& memory) {
  const AttentionInputs& in = call.in;
  const auto bytes_of = [&](int64_t length) {
    return length * query_bytes(in, length, kForwardCopies) + key_bytes(in, length, true, memory.options());
  };
  for (const SequenceGroup& group : group_sequences(memory, in.positions, {}, bytes_of)) {
    const auto read = [&](Piece positions) {
      const Piece rows = group.rows(positions);
      return KeysAndValues{read_heads(memory, rows.rows(in.k), group.sequences.count, in.head_dim),
                           read_heads(memory, rows.rows(in.v), group.sequences.count, in.head_dim)};
    };
    attend(memory, in, group, 0, read, call.out);
  }
}

size_t fixed_bytes(const kernel::Attention& call, const Options& options) {
  return attention_bytes(call.in, call.in.q.rows, options);
}

void run(const kernel::AttentionBackward& call, LazyMemory& memory) {
  const AttentionInputs& in = call.forward.in;
  const auto bytes_of = [&](int64_t length) {
    return length * query_bytes(in, length, kBackwardCopies) + gradient_bytes(in, length, memory.options());
  };
  for (const SequenceGroup& group : group_sequences(memory, in.positions, {}, bytes_of))
    attend_backward(call, group, memory);
}

size_t fixed_bytes(const kernel::AttentionBackward& call, const Options& options) {
  const AttentionInputs& in = call.forward.in;
  return gradient_bytes(in, in.q.rows, options) + query_bytes(in, in.q.rows, kBackwardCopies);
}

}  // namespace ferrule::mlx
