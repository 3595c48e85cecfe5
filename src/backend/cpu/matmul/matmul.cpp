#include "backend/cpu/kernels.h"
#include "backend/cpu/matmul/dequantize.h"
#include "backend/cpu/matmul/few_rows.h"
#include "backend/cpu/matmul/integer_products.h"
#include "backend/cpu/matmul/tiles.h"
#include "backend/head_products.h"
#include "backend/lora_products.h"

// A task owns a block of c. It packs a piece of b that fits the second-level cache, runs all its rows of a past it,
// and goes on to the next piece of the depth. Each sum keeps one order, whatever the blocks and threads.
namespace ferrule::cpu {
namespace {

constexpr int64_t kPieceWords = 256;
constexpr int64_t kBlockCols = 256;
constexpr int64_t kBlockRows = 1056;
// Shallow products take wider blocks, so as to run along the rows of c.
constexpr int64_t kWidestBlock = 1024;
// The rows of a that are made ready at once. A transposed a comes in longer runs.
constexpr int64_t kStripRows = 24;
constexpr int64_t kTransposedStripRows = 96;

int64_t depth_of(const kernel::Matmul& call) { return call.transpose_a ? call.a.rows : call.a.cols; }

struct Buffers {
  Buffers(Carver& carver, const kernel::Matmul& call) {
    const int64_t words = padded(std::min(kPieceWords, depth_of(call)));
    const int64_t cols = padded(std::min(kWidestBlock, call.c.cols));
    const int64_t rows = std::min(kBlockRows, call.c.rows);
    const int64_t strip = std::min(kTransposedStripRows, rows);
    left = carver.take<float>(padded(strip) * words);
    const int64_t piece = std::min(kPieceWords * kBlockCols, words * cols);
    right = carver.take<float>(piece);
    decoded = carver.take<float>(call.quantized_b ? piece : 0);
    sums = carver.take<float>(std::max(strip * cols, rows * std::min(kBlockCols, cols)));
  }

  float* left;
  float* right;
  float* decoded;
  float* sums;
};

// The part of an operand for some rows or columns of c and a range of the depth.
Tensor piece_of(const Tensor& operand, bool depth_in_rows, Range lines, Range depth) {
  if (depth_in_rows) std::swap(lines, depth);
  return operand.row_range(lines.first, lines.size()).col_range(depth.first, depth.size());
}

// b's part for some columns of c and a range of the depth, as it is stored.
Tensor stored_piece(const kernel::Matmul& call, Range cols, Range depth) {
  if (!call.quantized_b) return piece_of(call.b, !call.transpose_b, cols, depth);
  Range& along_rows = call.transpose_b ? depth : cols;
  const int bits = call.quantized_b.format.bits;
  along_rows = {along_rows.first * bits / 8, along_rows.end * bits / 8};
  return piece_of(call.quantized_b.codes, !call.transpose_b, cols, depth);
}

// The values of that part. Quantized ones are decoded to `room`, at a cost that all the block's rows share.
Tensor values_of_piece(const kernel::Matmul& call, Range cols, Range depth, bool pairs, float* room) {
  if (!call.quantized_b) return stored_piece(call, cols, depth);
  const Range b_rows = call.transpose_b ? cols : depth;
  const Range b_cols = call.transpose_b ? depth : cols;
  const Tensor values = {reinterpret_cast<std::byte*>(room), pairs ? DType::BF16 : DType::F32, b_rows.size(),
                         b_cols.size(), b_cols.size()};
  dequantize(call.quantized_b.row_range(b_rows.first, b_rows.size()), b_cols.first, values);
  return values;
}

// Up to `size` from `first` on, and nothing from `end` on.
Range next(int64_t first, int64_t size, int64_t end) { return {first, std::min(end, first + size)}; }

void multiply_block(const kernel::Matmul& call, Range rows, Range cols, const Buffers& buffers) {
  const bool pairs = multiplies_pairs(call.a.dtype);
  const int64_t depth = depth_of(call);
  const int64_t piece_depth = pairs ? 2 * kPieceWords : kPieceWords;
  const int64_t strip_rows = call.transpose_a ? kTransposedStripRows : kStripRows;
  const int64_t strips = ceil_div(rows.size(), strip_rows);
  const Tensor block = {reinterpret_cast<std::byte*>(buffers.sums), DType::F32, rows.size(), cols.size(),
                        padded(cols.size())};
  const Finish how = finish_of(call, cols.first, cols.size());
  for (Range piece = next(0, piece_depth, depth); piece.size() > 0; piece = next(piece.end, piece_depth, depth)) {
    const Panels right = {buffers.right, cols.size(), words_in(piece.size(), pairs), pairs};
    (call.transpose_b ? pack_transposed : pack)(values_of_piece(call, cols, piece, pairs, buffers.decoded), right);
    const Range next_piece = next(piece.end, piece_depth, depth);
    const Tensor next_b = stored_piece(call, cols, next_piece);
    for (int64_t index = 0; index < strips; ++index) {
      const Range strip = next(rows.first + index * strip_rows, strip_rows, rows.end);
      const Tensor a = piece_of(call.a, call.transpose_a, strip, piece);
      const Tensor c = piece_of(call.c, false, strip, cols);
      // With one piece no sums outlast their strip.
      const Tensor sums = block.row_range(depth <= piece_depth ? 0 : index * strip_rows, strip.size());
      Lookahead ahead;
      if (depth > piece_depth)
        ahead.add(piece_of(block, false, next((index + 1) * strip_rows, strip_rows, block.rows), {0, block.cols}));
      if (piece.end == depth) ahead.add(c);
      ahead.add(index + 1 < strips
                    ? piece_of(call.a, call.transpose_a, next(strip.end, strip_rows, rows.end), piece)
                    : piece_of(call.a, call.transpose_a, next(rows.first, strip_rows, rows.end), next_piece));
      const Range b_rows = share(next_b.rows, strips, index);
      ahead.add(next_b.row_range(b_rows.first, b_rows.size()));
      multiply((call.transpose_a ? lines_of_transposed : lines_of)(a, pairs, buffers.left), right, right.words, sums,
               piece.first > 0, ahead);
      if (piece.end == depth) finish(sums, c, how);
    }
  }
}

struct Grid {
  int64_t rows;
  int64_t cols;
};

// Blocks as large as the buffers allow, since each packs b anew, but enough of them to load the threads evenly.
Grid choose_grid(const kernel::Matmul& call, int threads) {
  const int64_t words = words_in(depth_of(call), multiplies_pairs(call.a.dtype));
  const int64_t widest = std::clamp(kPieceWords / words * kBlockCols, kBlockCols, kWidestBlock);
  Grid grid = {ceil_div(call.c.rows, kBlockRows), ceil_div(call.c.cols, widest)};
  constexpr int64_t kLeastTaskProducts = 1 << 19;
  const int64_t most_tasks = std::min<int64_t>(call.c.count() * words / kLeastTaskProducts, int64_t{8} * threads);
  while (grid.rows * grid.cols < most_tasks && grid.rows * grid.cols % threads != 0) {
    const int64_t height = call.c.rows / grid.rows;
    const int64_t width = call.c.cols / grid.cols;
    if (width > kPanelStep && (width > height || height < 2 * kStripRows)) {
      ++grid.cols;
    } else if (height >= 2 * kStripRows) {
      ++grid.rows;
    } else {
      break;
    }
  }
  return grid;
}

struct LowGradient {
  LowGradient(Carver& carver, const kernel::LoraBackward& call)
      : dlow(carver.take(call.low.dtype, call.low.rows, call.low.cols)) {}

  Tensor dlow;
};

size_t largest_scratch(const std::vector<kernel::Matmul>& products, int threads) {
  size_t bytes = 0;
  for (const kernel::Matmul& product : products) bytes = std::max(bytes, scratch_bytes(product, threads));
  return bytes;
}

}  // namespace

size_t scratch_bytes(const kernel::Matmul& call, int threads) {
  if (multiplies_integers(call)) {
    return std::max(integer_rows_scratch_bytes(call, threads), integer_tiles_scratch_bytes(call, threads));
  }
  const size_t blocks = threads * bytes_of<Buffers>(call);
  if (!call.transpose_b) return blocks;
  return std::max(blocks, few_rows_scratch_bytes(call, threads));
}

void run(const kernel::Matmul& call, const Team& team) {
  if (multiplies_integers(call)) {
    return call.a.rows <= kFewIntegerRows ? multiply_integer_rows(call, team) : multiply_integer_tiles(call, team);
  }
  if (call.transpose_b && call.a.rows <= kFewRows) return multiply_few_rows(call, team);
  const Grid grid = choose_grid(call, team.threads);
  team.for_each(grid.rows * grid.cols, [&](int64_t task, int thread) {
    multiply_block(call, share(call.c.rows, grid.rows, task % grid.rows, kStripRows),
                   share(call.c.cols, grid.cols, task / grid.rows, kPanelStep), team.buffers<Buffers>(thread, call));
  });
}

size_t scratch_bytes(const kernel::Lora& call, int threads) { return largest_scratch(as_products(call), threads); }

void run(const kernel::Lora& call, const Team& team) {
  for (const kernel::Matmul& product : as_products(call)) run(product, team);
}

size_t scratch_bytes(const kernel::LoraBackward& call, int threads) {
  return bytes_of<LowGradient>(call) + largest_scratch(as_products(call, call.low), threads);
}

void run(const kernel::LoraBackward& call, const Team& team) {
  const Team workers = team.after(bytes_of<LowGradient>(call));
  for (const kernel::Matmul& product : as_products(call, team.buffers<LowGradient>(0, call).dlow)) {
    run(product, workers);
  }
}

size_t scratch_bytes(const kernel::HeadMatmul& call, int threads) {
  return threads * scratch_bytes(head_product(call, 0), 1);
}

// A head's product is too small to share out, so each thread does whole ones.
void run(const kernel::HeadMatmul& call, const Team& team) {
  const size_t bytes = scratch_bytes(call, 1);
  team.for_each(call.heads,
                [&](int64_t head, int thread) { run(head_product(call, head), team.alone(thread, bytes)); });
}

}  // namespace ferrule::cpu
