#include "backend/cuda/hopper/adapted_product.h"
#include "backend/cuda/hopper/instructions.cuh"
#include "backend/cuda/hopper/tensor_map.h"

// The adapter's first matrix rides along as 16 more columns of each tile of the weights, so a block's last 16 sums
// become its tokens' thin values. One more step multiplies those by the adapter's second matrix. That repeats the
// thin product in every block, but spares two kernels and their passes over the activations.
//
// Blocks stay for the whole launch, in clusters of two whose tiles share one factor. In each block three warps feed
// a ring of stages, with the input, the weights and the adapter, and two groups of four warps multiply.
namespace ferrule::cuda {
namespace {

constexpr int kTokens = 128;  // of a tile
constexpr int kDepth = 64;    // terms in a stage
constexpr int kWorkerWarps = kTokens / kFragment;
constexpr int kThreads = (kWorkerWarps + 3) * kWarp;
constexpr int kRowBytes = kDepth * 2;
constexpr int kStoreCols = 32;
constexpr int kBandTokens = 2048;  // tiles are taken band by band, so that the input stays in the L2 cache
constexpr int kSharedBytes = 227 * 1024;
constexpr int kNarrow = 128;  // columns of a tile
constexpr int kWide = 192;

// A cluster's two tiles have the same tokens and share the input, or else the same columns and share the weights.
constexpr bool shares_input(int width) { return width == kNarrow; }

// The shared memory of a block whose tiles have `Width` columns.
template <int Width, bool Backward>
struct Layout {
  // The backward pass reads the weights transposed, as strips of boxes. The adapter's columns get a box of their own,
  // and with wide tiles only a small one leaves room for four stages.
  static constexpr int kBoxCols = !Backward || Width == kNarrow ? 64 : 32;
  static constexpr int kBoxRowBytes = kBoxCols * 2;
  static constexpr int kInputBytes = kTokens * kRowBytes;
  static constexpr int kWeightBytes = Width * kRowBytes;
  static constexpr int kStageBytes = kInputBytes + kWeightBytes + (Backward ? kBoxCols : kFragment) * kRowBytes;
  static constexpr int kOutputBytes = kTokens * Width * 2;
  static constexpr int kAlignment = 1024;  // of a swizzled box
  static constexpr int kStages = (kSharedBytes - kOutputBytes - 2 * kAlignment) / kStageBytes;
};

struct Slice {
  CUtensorMap output;    // forward, the slice's columns; backward, all
  Tensor first_matrix;   // forward, the slice's rows of a; backward, its b
  Tensor second_matrix;  // the other
  int first_output;
  int outputs;
  int first_tile;  // forward only, where no tile spans two slices
  int first_rank;
  int rank;
  float scale;
};

struct Plan {
  CUtensorMap input;
  CUtensorMap weights;
  Slice slices[kernel::LoraWeights::kMaxSlices];
  int slice_count;
  Tensor thin;
  Tensor bias;
  int depth;
  bool constant_weights;  // and adapter
  int pair_rows;
  int pair_cols;
};

// A tile's sums run over one slice forward, and over each in turn backward.
struct TilePlace {
  int token;
  int col;  // within the output's map
  int first_slice;
  int end_slice;
};

template <int Width, bool Backward, class Body>
__device__ void for_each_tile(const Plan& plan, Body body) {
  const int member = blockIdx.x % 2;
  const int band_rows = kBandTokens / kTokens / (shares_input(Width) ? 1 : 2);
  for (int pair = blockIdx.x / 2; pair < plan.pair_rows * plan.pair_cols; pair += gridDim.x / 2) {
    const int band_row = pair / (band_rows * plan.pair_cols) * band_rows;
    const int rows = min(band_rows, plan.pair_rows - band_row);
    const int in_band = pair - band_row * plan.pair_cols;
    int row = band_row + in_band % rows;
    int col = in_band / rows;
    int& paired = shares_input(Width) ? col : row;
    paired = 2 * paired + member;
    int slice = 0;
    while (!Backward && slice + 1 < plan.slice_count && plan.slices[slice + 1].first_tile <= col) ++slice;
    body(TilePlace{row * kTokens, (col - plan.slices[slice].first_tile) * Width, slice,
                   Backward ? plan.slice_count : slice + 1});
  }
}

// One side's place in the ring of stages.
template <class Memory>
struct Ring : RingPlace<Memory::kStages> {
  uint32_t base;

  __device__ uint32_t input() const { return base + this->stage * Memory::kStageBytes; }
  __device__ uint32_t weights() const { return input() + Memory::kInputBytes; }
  __device__ uint32_t output() const { return base + Memory::kStages * Memory::kStageBytes; }
  __device__ Barrier filled() const { return {output() + Memory::kOutputBytes + 16 * this->stage}; }
  // The workers of both blocks arrive here, since either block may refill the stage in both.
  __device__ Barrier emptied() const { return {filled().address + 8}; }
};

// Calls fill(tile, slice, term) as each stage falls empty, and finish(tile, slice) for a slice's last one.
// `term` counts from the slice's start.
template <int Width, bool Backward, class Fill, class Finish>
__device__ void for_each_stage(const Plan& plan, Ring<Layout<Width, Backward>>& ring, Fill fill, Finish finish) {
  for_each_tile<Width, Backward>(plan, [&](const TilePlace& tile) {
    for (int index = tile.first_slice; index < tile.end_slice; ++index) {
      const Slice& slice = plan.slices[index];
      for (int term = 0; term < (Backward ? slice.outputs : plan.depth); term += kDepth) {
        ring.emptied().wait(ring.lap ^ 1);
        fill(tile, slice, term);
        ring.advance();
      }
      ring.emptied().wait(ring.lap ^ 1);
      finish(tile, slice);
      ring.advance();
    }
  });
}

// One thread feeds the input, or the weights. The blocks take turns to fetch the one that they share.
template <int Width, bool Backward, bool Input>
__device__ void feed_factor(const Plan& plan, Ring<Layout<Width, Backward>> ring) {
  using Memory = Layout<Width, Backward>;
  constexpr bool kShared = shares_input(Width) == Input;
  for_each_stage(
      plan, ring,
      [&](const TilePlace& tile, const Slice& slice, int term) {
        ring.filled().arrive_expecting(Input ? Memory::kInputBytes : Memory::kWeightBytes);
        if (kShared && term / kDepth % 2 != blockIdx.x % 2) return;
        if (Backward) term += slice.first_output;
        if constexpr (Input) {
          fetch_box(ring.input(), plan.input, tile.token, term, ring.filled(), kShared);
        } else if constexpr (Backward) {
          fetch_strip(ring.weights(), plan.weights, term, tile.col / Memory::kBoxCols, ring.filled(), kShared);
        } else {
          fetch_box(ring.weights(), plan.weights, slice.first_output + tile.col, term, ring.filled(), kShared);
        }
      },
      [&](const TilePlace&, const Slice&) { ring.filled().arrive_expecting(0); });
}

// A warp lays out `Rows` x `Cols` elements of a matrix as the copy engine would, with zeros past its edges.
template <class Memory, int Rows, int Cols>
__device__ void fetch_thin(uint32_t target, const Tensor& matrix, int first_row, int first_col) {
  constexpr int kBoxPacks = Memory::kBoxCols / kPack;
  const uint16_t* corner = at<uint16_t>(matrix, first_row, first_col);
  const int rows = static_cast<int>(matrix.rows) - first_row;
  const int cols = static_cast<int>(matrix.cols) - first_col;
  const auto stride = static_cast<int>(matrix.stride);
#pragma unroll
  for (int first = 0; first < Rows * Cols / kPack; first += kWarp) {
    const unsigned index = first + lane_index();
    const int row = index / (Cols / kPack);
    const int pack = index % (Cols / kPack);
    fetch_pack(target + pack / kBoxPacks * kDepth * Memory::kBoxRowBytes +
                   swizzled<Memory::kBoxRowBytes>(row, pack % kBoxPacks),
               corner + row * stride + pack * kPack, row < rows && pack * kPack < cols);
  }
}

// The copy engine is slow to pad rows as short as the adapter's, so a whole warp feeds those.
template <int Width, bool Backward>
__device__ void feed_adapter(const Plan& plan, Ring<Layout<Width, Backward>> ring) {
  using Memory = Layout<Width, Backward>;
  for_each_stage(
      plan, ring,
      [&](const TilePlace&, const Slice& slice, int term) {
        const uint32_t riders = ring.weights() + Memory::kWeightBytes;
        Backward ? fetch_thin<Memory, kDepth, kFragment>(riders, slice.first_matrix, term, 0)
                 : fetch_thin<Memory, kFragment, kDepth>(riders, slice.first_matrix, 0, term);
        ring.filled().arrive_after_fetches();
      },
      [&](const TilePlace& tile, const Slice& slice) {
        Backward ? fetch_thin<Memory, kFragment, Width>(ring.weights(), slice.second_matrix, 0, tile.col)
                 : fetch_thin<Memory, Width, kFragment>(ring.weights(), slice.second_matrix, tile.col, 0);
        ring.filled().arrive_after_fetches();
      });
}

template <class T, int Width, bool Backward>
class Worker {
  using Memory = Layout<Width, Backward>;
  static constexpr int kParts = Width / kFragment;

 public:
  __device__ Worker(const Plan& plan, Ring<Memory> ring) : plan_(plan), ring_(ring) {}

  __device__ void run() {
    for_each_tile<Width, Backward>(plan_, [&](const TilePlace& tile) {
      Sums sums[kParts + 1];
      for (int index = tile.first_slice; index < tile.end_slice; ++index) {
        const Slice& slice = plan_.slices[index];
        sums[kParts] = {};
        multiply(sums, Backward ? slice.outputs : plan_.depth);
        add_adapter(sums, slice, tile);
      }
      write(sums, plan_.slices[tile.first_slice], tile);
    });
    if (lane_index() == 0) await_store_sources();
  }

 private:
  // The stage's weights from term `k` on.
  __device__ uint64_t weights(int k) const {
    constexpr int kBoxRowBytes = Memory::kBoxRowBytes;
    return Backward ? describe(ring_.weights() + k * kBoxRowBytes, kBoxRowBytes, kDepth * kBoxRowBytes)
                    : describe(ring_.weights() + k * 2, kRowBytes, 0);
  }

  __device__ static void release(Barrier emptied) {
    if (lane_index() < 2) emptied.arrive_in_block(lane_index());
  }

  // A stage is released one step late, so that the tensor cores always have work.
  __device__ void multiply(Sums (&sums)[kParts + 1], int terms) {
    Barrier previous{};
    for (int term = 0; term < terms; term += kDepth) {
      ring_.filled().wait(ring_.lap);
      begin_products(sums);
#pragma unroll
      for (int k = 0; k < kDepth; k += kFragment) {
        const uint32_t input = ring_.input() + warp_ / 4 * (Memory::kInputBytes / 2) + k * 2;
        multiply_add<T, Backward>(sums, describe(input, kRowBytes, 0), weights(k));
      }
      commit_products();
      await_products<1>(sums);
      if (term > 0) release(previous);
      previous = ring_.emptied();
      ring_.advance();
    }
    await_products<0>(sums);
    release(previous);
  }

  // The last 16 sums take in stale data here, and are not used again.
  __device__ void add_adapter(Sums (&sums)[kParts + 1], const Slice& slice, const TilePlace& tile) {
    Sums thin = sums[kParts];
    const Left unscaled = thin.template rounded<T>();
    for (int i = 0; i < Sums::kCount; ++i) thin[i] *= slice.scale;
    const Left scaled = thin.template rounded<T>();
    for (int i = 0; i < Sums::kCount; i += 2) {
      const int token = tile.token + warp_ * kFragment + Sums::row(i);
      if (tile.col == 0 && token < plan_.thin.rows && Sums::col(i) < slice.rank) {
        *reinterpret_cast<uint32_t*>(at<T>(plan_.thin, token, slice.first_rank + Sums::col(i))) =
            (Backward ? scaled : unscaled).pairs[i / 2];
      }
    }
    ring_.filled().wait(ring_.lap);
    begin_products(sums);
    multiply_add<T, Backward>(sums, scaled, weights(0));
    commit_products();
    await_products<0>(sums);
    release(ring_.emptied());
    ring_.advance();
  }

  // Each warp hands its own rows to the copy engine, and goes on to the next tile.
  __device__ void write(Sums (&sums)[kParts + 1], const Slice& slice, const TilePlace& tile) const {
    constexpr int kBoxBytes = kFragment * kStoreCols * 2;
    if (!Backward && plan_.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kParts * Sums::kCount; ++i) {
        const int col = tile.col + i / Sums::kCount * kFragment + Sums::col(i % Sums::kCount);
        if (col < slice.outputs) {
          sums[i / Sums::kCount][i % Sums::kCount] +=
              static_cast<float>(*at<T>(plan_.bias, 0, slice.first_output + col));
        }
      }
    }
    const uint32_t boxes = ring_.output() + warp_ * (Memory::kOutputBytes / kWorkerWarps);
    const int row = lane_index() % kFragment;
    if (lane_index() == 0) await_store_sources();
    __syncwarp();
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
      const int pack = n % 2 * 2 + lane_index() / kFragment;
      put_fragment(boxes + n / 2 * kBoxBytes + swizzled<kStoreCols * 2>(row, pack), sums[n].template rounded<T>());
    }
    publish_to_copy_engine();
    __syncwarp();
    if (lane_index() != 0) return;
#pragma unroll
    for (int box = 0; box < Width / kStoreCols; ++box) {
      store_box(slice.output, tile.token + warp_ * kFragment, tile.col + box * kStoreCols, boxes + box * kBoxBytes);
    }
    commit_stores();
  }

  const Plan& plan_;
  Ring<Memory> ring_;
  // The shuffle tells the compiler that all lanes agree.
  const int warp_ = __shfl_sync(kAllLanes, warp_index(), 0);
};

template <class T, int Width, bool Backward>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(2)
    adapted_product_kernel(const __grid_constant__ Plan plan) {
  using Memory = Layout<Width, Backward>;
  const Ring<Memory> ring{{}, round_up<uint32_t>(shared_address(&shared_as<char>()), Memory::kAlignment)};
  if (threadIdx.x < Memory::kStages) {
    const Ring<Memory> own{{static_cast<int>(threadIdx.x)}, ring.base};
    own.filled().initialize(2 + kWarp);
    own.emptied().initialize(2 * kWorkerWarps);
  } else if (threadIdx.x == kWarp) {
    prefetch_map(plan.input);
    prefetch_map(plan.weights);
    for (int i = 0; i < plan.slice_count; ++i) prefetch_map(plan.slices[i].output);
  }
  __syncwarp();
  sync_cluster();
  const int feeder = __shfl_sync(kAllLanes, warp_index(), 0) - kWorkerWarps;
  if (feeder <= 0 || !plan.constant_weights) {
    wait_for_predecessor();
    release_successor();
  }
  if (feeder < 0) {
    Worker<T, Width, Backward>(plan, ring).run();
  } else if (feeder == 2) {
    feed_adapter(plan, ring);
  } else if (is_elected()) {
    feeder == 0 ? feed_factor<Width, Backward, true>(plan, ring) : feed_factor<Width, Backward, false>(plan, ring);
  }
  // The other block's workers may still arrive on this one's barriers.
  __syncwarp();
  sync_cluster();
}

struct Tiling {
  int width;
  int pair_rows;
  int pair_cols;

  int pairs() const { return pair_rows * pair_cols; }
};

Tiling tiling_of(const AdaptedProduct& product, int width) {
  const int rows = ceil_div<int>(product.base.c.rows, kTokens);
  int cols = 0;
  if (product.base.transpose_b) {
    for (const kernel::LoraSlice& slice : slices_of(product.weights)) cols += ceil_div<int>(slice.b.rows, width);
  } else {
    cols = ceil_div<int>(product.base.c.cols, width);
  }
  return shares_input(width) ? Tiling{width, rows, ceil_div(cols, 2)} : Tiling{width, ceil_div(rows, 2), cols};
}

int clusters_of(const Gpu& gpu) { return gpu.multiprocessors / 2; }

// Shared memory's bandwidth bounds a tile's time, and on an H100 a wide one takes 4/3 as long as a narrow one.
Tiling best_tiling(const Gpu& gpu, const AdaptedProduct& product) {
  const Tiling narrow = tiling_of(product, kNarrow);
  const Tiling wide = tiling_of(product, kWide);
  return 3 * ceil_div(narrow.pairs(), clusters_of(gpu)) <= 4 * ceil_div(wide.pairs(), clusters_of(gpu)) ? narrow : wide;
}

template <int Width, bool Backward>
void launch_tiles(Context& context, const AdaptedProduct& product, const Tiling& tiling) {
  constexpr int kBoxCols = Layout<Width, Backward>::kBoxCols;
  const kernel::Matmul& base = product.base;
  Plan plan{
      .input = box_map(base.a, kTokens, kDepth),
      .weights = Backward ? strip_map(base.b, kDepth, kBoxCols, Width / kBoxCols) : box_map(base.b, Width, kDepth),
      .thin = product.thin,
      .bias = base.bias,
      .depth = static_cast<int>(base.a.cols),
      .constant_weights = context.is_constant(base.b) && context.is_constant(product.weights.a),
      .pair_rows = tiling.pair_rows,
      .pair_cols = tiling.pair_cols};
  int tiles = 0;
  for (const kernel::LoraSlice& slice : slices_of(product.weights)) {
    const Tensor a = product.weights.a.row_range(slice.first_rank, slice.b.cols);
    const Tensor output = Backward ? base.c : base.c.col_range(slice.first_output, slice.b.rows);
    plan.slices[plan.slice_count++] = {.output = box_map(output, kFragment, kStoreCols),
                                       .first_matrix = Backward ? slice.b : a,
                                       .second_matrix = Backward ? a : slice.b,
                                       .first_output = static_cast<int>(slice.first_output),
                                       .outputs = static_cast<int>(slice.b.rows),
                                       .first_tile = tiles,
                                       .first_rank = static_cast<int>(slice.first_rank),
                                       .rank = static_cast<int>(slice.b.cols),
                                       .scale = slice.scale};
    plan.constant_weights &= context.is_constant(slice.b);
    tiles += ceil_div<int>(slice.b.rows, Width);
  }
  const dim3 grid = blocks(2 * std::min(tiling.pairs(), clusters_of(context.gpu)));
  with_half(base.a.dtype, [&]<class T>(T) {
    launch(context, adapted_product_kernel<T, Width, Backward>, {grid, kThreads, kSharedBytes}, plan);
  });
}

}  // namespace

bool suits_hopper(const Gpu& gpu, const AdaptedProduct& product) {
  const kernel::Matmul& base = product.base;
  const bool backward = !base.transpose_b;
  if (!gpu.hopper || !base.b || !is_half(base.c.dtype) || base.transpose_a || base.accumulate || base.alpha != 1 ||
      base.c.rows < kTokens || (backward && (base.bias || base.c.cols % kDepth != 0)) ||
      !packed(base.a, base.b, base.c, product.weights.a, product.thin)) {
    return false;
  }
  // The second call's output may reuse memory that only the first call reads.
  if (overlap(product.thin, base.b) || overlap(product.thin, base.bias)) return false;
  int64_t covered = 0;
  for (const kernel::LoraSlice& slice : slices_of(product.weights)) {
    if (slice.first_output != covered || (!backward && covered % kDepth != 0) || !packed(slice.b)) return false;
    covered += slice.b.rows;
  }
  return covered == base.b.rows;
}

bool is_supported(const Gpu& gpu, const AdaptedProduct& product) {
  const auto rides = [](const kernel::LoraSlice& slice) {
    return slice.b.cols <= kFragment && slice.first_output % kDepth == 0;
  };
  return suits_hopper(gpu, product) && std::ranges::all_of(slices_of(product.weights), rides);
}

int idle_multiprocessors(const Gpu& gpu, const AdaptedProduct& product) {
  const int pairs = best_tiling(gpu, product).pairs();
  return 2 * (round_up(pairs, clusters_of(gpu)) - pairs);
}

void enqueue(Context& context, const AdaptedProduct& product) {
  const Tiling tiling = best_tiling(context.gpu, product);
  const bool narrow = tiling.width == kNarrow;
  const auto forward = narrow ? launch_tiles<kNarrow, false> : launch_tiles<kWide, false>;
  const auto backward = narrow ? launch_tiles<kNarrow, true> : launch_tiles<kWide, true>;
  (product.base.transpose_b ? forward : backward)(context, product, tiling);
}

}  // namespace ferrule::cuda
