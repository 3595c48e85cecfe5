#include "backend/cuda/experts/experts.h"
#include "backend/cuda/experts/grouped.cuh"
#include "backend/cuda/slow_paths.h"

namespace ferrule::cuda {
namespace grouped {
namespace {

constexpr int kPlainRows = 8;
constexpr int kPlainWarps = 8;
constexpr int kTileRows = 64;
constexpr int kWarps = kFeeders / kWarp;
constexpr int kWarpParts = kOutputs / kWarps / kFragment;

int64_t most_tiles(const Call& call, int tile_rows) {
  return std::min(call.c.rows, call.c.rows / tile_rows + experts_of(call));
}

// A thread for each expert.
__global__ void __launch_bounds__(kernel::kMaxExperts)
    list_kernel(Call call, TileList list, int tile_rows, int row_step) {
  __shared__ int of_warp[kWarp];
  begin_kernel();
  const Rows own = threadIdx.x < experts_of(call) ? rows_of(call, threadIdx.x) : Rows{};
  const int count = ceil_div(own.count, tile_rows);
  int end = scan_lanes(count);
  if (lane_index() == kWarp - 1) of_warp[warp_index()] = end;
  __syncthreads();
  for (int warp = 0; warp < warp_index(); ++warp) end += of_warp[warp];
  for (int i = 0, done = 0; i < count; ++i) {
    const int rows = min(own.count - done, round_up(ceil_div(own.count - done, count - i), row_step));
    list.tiles[end - count + i] = {own.expert, own.weight_row, own.first + done, rows};
    done += rows;
  }
  if (threadIdx.x == blockDim.x - 1) *list.counts = {end, 0};
}

// For any type, format and alignment. A warp makes one output of a tile's rows.
template <class T>
__global__ void plain_kernel(Call call, TileList list, unsigned tile_blocks) {
  quantized::list_elements(call.b.format);
  begin_kernel();
  const int output = blockIdx.x % tile_blocks * kPlainWarps + warp_index();
  if (blockIdx.x / tile_blocks >= list.counts->tiles || output >= call.c.cols) return;
  const Rows tile = list.tiles[blockIdx.x / tile_blocks];
  const auto weight_at = [&](int row, int col) {
    if (!call.b.format.quantized()) return static_cast<float>(*at<T>(call.b.codes, row, col));
    const float2 scaling = quantized::scaling_at(call.b, row, col);
    return quantized::weight_of(code_at(at<uint8_t>(call.b.codes, row), call.b.format.bits, col), scaling.x, scaling.y);
  };
  const T* inputs[kPlainRows];
  for (int i = 0; i < kPlainRows; ++i) {
    inputs[i] = at<T>(call.a, source_row(call.a_rows, tile.first + min(i, tile.count - 1)));
  }
  float sums[kPlainRows] = {};
#pragma unroll 1
  for (int term = lane_index(); term < call.a.cols; term += kWarp) {
    const float weight =
        weight_at(tile.weight_row + (call.transpose_b ? output : term), call.transpose_b ? term : output);
    for (int i = 0; i < kPlainRows; ++i) sums[i] += weight * static_cast<float>(inputs[i][term]);
  }
#pragma unroll
  for (int i = 0; i < kPlainRows; ++i) {
    const float sum = reduce_lanes(sums[i]);
    if (lane_index() == 0 && i < tile.count) finish<1, T>(call, tile, i, output, {sum});
  }
}

template <class T>
union Shared {
  struct {
    ValueStage<T> weights;
    Tile<T, kTileRows, kDepth> input;
  } stages[2];
  Passage passages[kWarps];
};

template <class T>
__global__ void __launch_bounds__(kFeeders, 3) tiled_kernel(const __grid_constant__ Plan plan, unsigned tile_blocks) {
  constexpr int kPassRows = kFeeders / (kDepth / kPack);
  auto& shared = shared_as<Shared<T>>();
  const Call& call = plan.call;
  quantized::list_elements(call.b.format);
  begin_kernel();
  if (blockIdx.x / tile_blocks >= plan.list.counts->tiles) return;
  const Rows tile = plan.list.tiles[blockIdx.x / tile_blocks];
  const int first_output = blockIdx.x % tile_blocks * kOutputs;
  const int warp_output = warp_index() * kWarpParts * kFragment;
  const int own_row = threadIdx.x / (kDepth / kPack);
  const int own_col = threadIdx.x % (kDepth / kPack) * kPack;
  int sources[kTileRows / kPassRows];
  for (int i = 0; i < kTileRows / kPassRows; ++i) {
    sources[i] = source_row(call.a_rows, tile.first + min(own_row + i * kPassRows, tile.count - 1));
  }

  Sums sums[kWarpParts][kTileRows / kFragment];
  pipeline<2>(
      ceil_div(static_cast<int>(call.a.cols), int{kDepth}),
      [&](int step, int stage) {
        const int col = step * kDepth + own_col;
#pragma unroll
        for (int i = 0; i < kTileRows / kPassRows; ++i) {
          const int row = own_row + i * kPassRows;
          fetch_pack(shared_address(&shared.stages[stage].input.values[row][own_col]), at<T>(call.a, sources[i], col),
                     row < tile.count && col < call.a.cols);
        }
        shared.stages[stage].weights.fetch(plan, tile.weight_row, first_output, step * kDepth);
      },
      [&](int, int stage) {
        if (first_output + warp_output >= call.c.cols) return;
        Left weights[kWarpParts][kDepthParts];
#pragma unroll
        for (int m = 0; m < kWarpParts; ++m)
          shared.stages[stage].weights.read(plan, warp_output + m * kFragment, weights[m]);
#pragma unroll
        for (int n = 0; n < kTileRows / kFragment; ++n) {
          if (n * kFragment >= tile.count) break;
#pragma unroll
          for (int k = 0; k < kDepthParts; ++k) {
            const Right input = shared.stages[stage].input.right(n * kFragment, k * kFragment);
            for (int m = 0; m < kWarpParts; ++m) multiply_add<T>(sums[m][n], weights[m][k], input);
          }
        }
      });
#pragma unroll
  for (int n = 0; n < kTileRows / kFragment; ++n) {
#pragma unroll
    for (int m = 0; m < kWarpParts; ++m) {
      shared.passages[warp_index()].template write<T>(call, tile, n * kFragment,
                                                      first_output + warp_output + m * kFragment, sums[m][n]);
    }
  }
}

void multiply_plainly(Context& context, const Call& call) {
  const TileList list = list_tiles(context, call, kPlainRows, kPlainRows);
  const auto tile_blocks = ceil_div<unsigned>(call.c.cols, kPlainWarps);
  with_float(call.a.dtype, [&]<class T>(T) {
    launch(context, plain_kernel<T>, {blocks(int64_t{list.most} * tile_blocks), kPlainWarps * kWarp}, call, list,
           tile_blocks);
  });
}

void multiply_values(Context& context, const Call& call) {
  const Plan plan{call, list_tiles(context, call, kTileRows, kTileRows)};
  const auto tile_blocks = ceil_div<unsigned>(call.c.cols, kOutputs);
  with_half(call.a.dtype, [&]<class T>(T) {
    launch(context, tiled_kernel<T>, {blocks(int64_t{plan.list.most} * tile_blocks), kFeeders, sizeof(Shared<T>)}, plan,
           tile_blocks);
  });
}

bool fits_tensor_cores(const Call& call) {
  return is_half(call.a.dtype) && packed(call.a, call.c, call.bias) &&
         (call.b.format.quantized() || packed(call.b.codes));
}

}  // namespace

TileList list_tiles(Context& context, const Call& call, int tile_rows, int row_step) {
  auto* counts = reinterpret_cast<TileList::Counts*>(context.scratch.data());
  const TileList list{counts, reinterpret_cast<Rows*>(counts + 1), static_cast<int>(most_tiles(call, tile_rows))};
  launch(context, list_kernel, {blocks(1), round_up(experts_of(call), kWarp)}, call, list, tile_rows, row_step);
  return list;
}

size_t list_bytes(const Call& call) {
  return round_up<size_t>(sizeof(TileList::Counts) + most_tiles(call, kPlainRows) * sizeof(Rows), 256);
}

}  // namespace grouped

size_t scratch_bytes(const kernel::GroupedMatmul& call) {
  return grouped::list_bytes(call) + grouped::arranged_bytes(call);
}

std::string slow_path(const kernel::GroupedMatmul& call) {
  return grouped::fits_tensor_cores(call) ? "" : kPlainExperts;
}

void enqueue(Context& context, const kernel::GroupedMatmul& call) {
  using namespace grouped;
  if (call.c.rows == 0) return;
  if (!fits_tensor_cores(call)) return multiply_plainly(context, call);
  if (suits_few_rows(context.gpu, call)) return multiply_few_rows(context, {&call, 1});
  if (has_decoder(call)) return multiply_codes(context, {&call, 1});
  if (context.gpu.hopper && multiply_codes_backward_on_hopper(context, call)) return;
  // Hopper's kernel has one group of warps for decoding, which only high tiles keep from being the bottleneck.
  const bool waits_for_decoding = call.b.format.quantized() && call.c.rows < 2 * kTileRows * experts_of(call);
  context.gpu.hopper && !waits_for_decoding ? multiply_values_on_hopper(context, call) : multiply_values(context, call);
}

// As the gate and up projections are: side by side in one tensor.
bool enqueue_fused(Context& context, const kernel::GroupedMatmul& first, const kernel::GroupedMatmul& second) {
  using namespace grouped;
  Call beside = first;
  beside.b = second.b;
  beside.bias = second.bias;
  beside.c.data = first.c.address(0, first.c.cols);
  if (second != beside || first.c.rows == 0 || first.c.stride < 2 * first.c.cols || first.b.format != second.b.format ||
      !fits_tensor_cores(first) || !fits_tensor_cores(second) || has_decoder(first) != has_decoder(second) ||
      !(suits_few_rows(context.gpu, first) || has_decoder(first))) {
    return false;
  }
  const std::array calls = {first, second};
  suits_few_rows(context.gpu, first) ? multiply_few_rows(context, calls) : multiply_codes(context, calls);
  return true;
}

bool enqueue_fused(Context& context, const kernel::Activate& first, const kernel::GroupedMatmul& second) {
  using namespace grouped;
  if (first.out != second.a || second.a_rows || second.c.rows != first.out.rows || second.c.rows == 0 ||
      !packed(first.gate_up) || !fits_tensor_cores(second) || suits_few_rows(context.gpu, second) ||
      !has_decoder(second)) {
    return false;
  }
  multiply_codes(context, {&second, 1}, first);
  return true;
}

}  // namespace ferrule::cuda
