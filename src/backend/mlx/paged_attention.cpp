#include <algorithm>

#include "backend/mlx/attention.h"
#include "backend/mlx/kernels.h"

namespace ferrule::mlx {
namespace {

using kernel::kCacheBlockTokens;
using kernel::PagedAttention;

constexpr float kLargestCode = 127;

bool is_quantized(const PagedAttention& call) { return call.cache.dtype == DType::U8; }

// [k | v], or their codes.
Tensor elements_of(const PagedAttention& call) { return call.cache.col_range(0, 2 * call.in.k.cols); }

Tensor scales_of(const PagedAttention& call) {
  const int64_t width = 2 * call.in.k.cols;
  return {call.cache.address(0, round_up<int64_t>(width, 4)), DType::F32, call.cache.rows, width / call.in.head_dim,
          call.cache.stride / 4};
}

// One sequence's row of the block table.
struct Blocks {
  const int32_t* table;

  int32_t row_of(int64_t position) const {
    return static_cast<int32_t>(table[position / kCacheBlockTokens] * kCacheBlockTokens + position % kCacheBlockTokens);
  }
  Piece rows_of(Piece positions) const { return {row_of(positions.first), positions.count}; }
  bool are_consecutive(Piece positions) const {
    const int32_t* end = table + (positions.first + positions.count - 1) / kCacheBlockTokens + 1;
    return std::adjacent_find(table + positions.first / kCacheBlockTokens, end,
                              [](int32_t block, int32_t next) { return next != block + 1; }) == end;
  }
};

void store_new_rows(const PagedAttention& call, const std::vector<int32_t>& cache_rows, LazyMemory& memory) {
  const int64_t width = call.in.k.cols;
  memory.in_pieces(call.in.k.rows, (is_quantized(call) ? 14 : 2) * float_bytes(width), [&](Piece piece) {
    const array rows(cache_rows.data() + piece.first, dims(piece.count));
    const array k = memory.read(piece.rows(call.in.k));
    const array v = memory.read(piece.rows(call.in.v));
    if (!is_quantized(call))
      return memory.store({{k, call.cache.col_range(0, width), rows}, {v, call.cache.col_range(width, width), rows}});
    const array heads = wide(mx::reshape(mx::concatenate({k, v}, 1), dims(piece.count, -1, call.in.head_dim)));
    const array scales = mx::max(mx::abs(heads), 2, /*keepdims=*/true) / kLargestCode;
    const array codes = mx::astype(mx::round(heads / mx::where(scales > 0.0F, scales, array(1.0F))), mx::int8);
    memory.store(
        {{mx::flatten(codes, 1, 2), elements_of(call), rows}, {mx::squeeze(scales, 2), scales_of(call), rows}});
  });
}

size_t gathered_bytes(const PagedAttention& call, int64_t keys) {
  return static_cast<size_t>(keys * 2 * call.in.k.cols) * (size_of(call.in.k.dtype) + (is_quantized(call) ? 9 : 0));
}

// A copy of the positions' rows, in order and decoded: [1, 2 * key heads, positions, head_dim].
array gather_rows(const PagedAttention& call, const Blocks& blocks, Piece positions, LazyMemory& memory) {
  memory.expect(gathered_bytes(call, positions.count));
  std::vector<int32_t> listed(positions.count);
  for (int64_t i = 0; i < positions.count; ++i) listed[i] = blocks.row_of(positions.first + i);
  const array rows = int_array(listed);
  array heads =
      mx::reshape(mx::take(memory.read(elements_of(call)), rows, 0), dims(1, positions.count, -1, call.in.head_dim));
  if (is_quantized(call)) {
    const array scales = mx::expand_dims(mx::take(memory.read(scales_of(call)), rows, 0), 2);
    const Formula decode = [](const Arrays& in) -> Arrays { return {wide(in[0]) * in[1]}; };
    heads = memory.apply(decode, call.in.q.dtype, {mx::view(heads, mx::int8), scales});
  }
  return memory.keep(swap_heads_and_tokens(heads));
}

// Decodes one token whose blocks are scattered, without copying them: gather_mm reads whole blocks in place. The ends
// of the range are products of their own, since the other rows of their blocks may hold NaN.
class ScatteredBlocks {
 public:
  ScatteredBlocks(const PagedAttention& call, const Blocks& blocks, Piece positions) : call_(call), blocks_(blocks) {
    const int64_t end = positions.first + positions.count;
    const int64_t first_whole = ceil_div(positions.first, kCacheBlockTokens);
    whole_ = {first_whole, end / kCacheBlockTokens - first_whole};
    ends_ = {{positions.first, first_whole * kCacheBlockTokens - positions.first},
             {end - end % kCacheBlockTokens, end % kCacheBlockTokens}};
    std::erase_if(ends_, [](Piece piece) { return piece.count == 0; });
    if (whole_.count == 0) return;
    const auto [lowest, highest] = std::ranges::minmax(std::span(blocks.table + whole_.first, whole_.count));
    span_ = {lowest, highest + 1 - lowest};
  }

  // The CPU back end's gather_mm takes only float32, and copies all blocks from the first to the last.
  bool can_run(const Options& options) const {
    return options.metal || whole_.count == 0 ||
           (call_.cache.dtype == DType::F32 && span_bytes() <= options.batch_bytes / 2);
  }

  void attend(int64_t row, int64_t keys, LazyMemory& memory) const {
    const kernel::AttentionInputs& in = call_.in;
    const int64_t size = in.head_dim;
    const int64_t heads = in.k.cols / size;
    const int64_t group = in.q.cols / in.k.cols;
    memory.expect(float_bytes(8 * heads * group * keys + 2 * (whole_.count + 4) * in.q.cols) +
                  (memory.options().metal ? 0 : span_bytes()));
    const auto cached = [&](int64_t half, Piece rows, int64_t blocks) {
      return read_heads(memory, rows.rows(call_.cache.col_range(half * in.k.cols, in.k.cols)), blocks, size);
    };
    const Piece span_rows{span_.first * kCacheBlockTokens, span_.count * kCacheBlockTokens};
    const std::optional<array> matrices = whole_.count > 0 ? std::optional(matrix_indices(heads)) : std::nullopt;

    const array q = memory.read(in.q.row_range(row, 1), dims(heads, group, size));
    Arrays scores;
    for (const Piece& end : ends_)
      scores.push_back(mx::matmul(q, mx::swapaxes(cached(0, blocks_.rows_of(end), 1), 2, 3)));
    if (matrices) {
      const array products = mx::gather_mm(mx::expand_dims(q, 1), mx::swapaxes(cached(0, span_rows, span_.count), 2, 3),
                                           std::nullopt, matrices);
      scores.push_back(mx::reshape(mx::swapaxes(products, 1, 2), dims(1, heads, group, -1)));
    }
    const array scaled = mx::reshape(wide(mx::concatenate(scores, 3)) * in.scale, dims(heads, group, 1, keys));
    const std::optional<array> sinks = in.sinks ? std::optional(memory.read_flat(in.sinks)) : std::nullopt;
    const array shares = mx::astype(mx::squeeze(softmax_with_sinks(scaled, sinks), 2), q.dtype());

    Arrays sums;
    int64_t first = 0;
    for (const Piece& end : ends_) {
      sums.push_back(mx::matmul(part(shares, 2, first, end.count), cached(1, blocks_.rows_of(end), 1)));
      first += end.count;
    }
    if (matrices) {
      const array by_block =
          mx::reshape(part(shares, 2, first, keys - first), dims(heads, group, whole_.count, kCacheBlockTokens));
      sums.push_back(mx::swapaxes(
          mx::gather_mm(mx::swapaxes(by_block, 1, 2), cached(1, span_rows, span_.count), std::nullopt, matrices), 0,
          1));
    }
    memory.write(call_.out.row_range(row, 1), mx::sum(wide(mx::concatenate(sums, 0)), 0));
  }

 private:
  size_t span_bytes() const { return float_bytes(span_.count * kCacheBlockTokens * call_.cache.cols); }

  // [key heads, whole blocks]: where each is among the span's matrices [blocks, key heads].
  array matrix_indices(int64_t heads) const {
    std::vector<uint32_t> indices;
    for (int64_t head = 0; head < heads; ++head) {
      for (const int32_t block : std::span(blocks_.table + whole_.first, whole_.count))
        indices.push_back(static_cast<uint32_t>((block - span_.first) * heads + head));
    }
    return array(indices.data(), dims(heads, whole_.count));
  }

  const PagedAttention& call_;
  Blocks blocks_;
  std::vector<Piece> ends_;  // positions
  Piece whole_{};            // entries of the table
  Piece span_{};             // blocks of the cache
};

void attend_sequence(const PagedAttention& call, const Blocks& blocks, Piece rows, int64_t position,
                     LazyMemory& memory) {
  const kernel::AttentionInputs& in = call.in;
  const SequenceGroup group{{0, 1}, rows.first, rows.count, position == 0};
  const int64_t first = first_visible(position, in.window);
  const Piece seen{first, position + rows.count - first};
  if (!is_quantized(call) && blocks.are_consecutive(seen)) {
    const auto read = [&](Piece positions) {
      const Tensor own = blocks.rows_of(positions).rows(call.cache);
      return KeysAndValues{read_heads(memory, own.col_range(0, in.k.cols), 1, in.head_dim),
                           read_heads(memory, own.col_range(in.k.cols, in.k.cols), 1, in.head_dim)};
    };
    return attend(memory, in, group, position, read, call.out);
  }
  if (!is_quantized(call) && rows.count == 1) {
    const ScatteredBlocks scattered(call, blocks, seen);
    if (scattered.can_run(memory.options())) return scattered.attend(rows.first, seen.count, memory);
  }
  const Arrays halves = mx::split(gather_rows(call, blocks, seen, memory), 2, 1);
  const auto read = [&](Piece positions) {
    return KeysAndValues{part(halves[0], 2, positions.first - first, positions.count),
                         part(halves[1], 2, positions.first - first, positions.count)};
  };
  attend(memory, in, group, position, read, call.out);
}

}  // namespace

void run(const PagedAttention& call, LazyMemory& memory) {
  const int32_t* positions = memory.read_on_host(call.in.positions);
  const int32_t* offsets = memory.read_on_host(call.offsets);
  const int32_t* table = memory.read_on_host(call.block_table);
  const auto blocks_of = [&](int64_t sequence) { return Blocks{table + sequence * call.block_table.stride}; };

  std::vector<int32_t> cache_rows;
  for (int64_t sequence = 0; sequence < call.block_table.rows; ++sequence) {
    for (int64_t row = offsets[sequence]; row < offsets[sequence + 1]; ++row)
      cache_rows.push_back(blocks_of(sequence).row_of(positions[row]));
  }
  store_new_rows(call, cache_rows, memory);
  for (int64_t sequence = 0; sequence < call.block_table.rows; ++sequence) {
    const Piece rows{offsets[sequence], offsets[sequence + 1] - offsets[sequence]};
    if (rows.count > 0) attend_sequence(call, blocks_of(sequence), rows, positions[rows.first], memory);
  }
}

size_t fixed_bytes(const PagedAttention& call, const Options& options) {
  const int64_t keys =
      call.in.window != 0 ? std::min(call.max_context, call.in.window + call.max_queries) : call.max_context;
  return gathered_bytes(call, keys) + attention_bytes(call.in, keys, options);
}

std::string slow_path(const PagedAttention& call, const Options& /*options*/) {
  return is_quantized(call) ? "an 8-bit KV cache is decoded again for each step" : "";
}

}  // namespace ferrule::mlx
