#include "backend/cuda/activations.cuh"
#include "backend/cuda/hopper/extended_product.h"
#include "backend/cuda/hopper/instructions.cuh"
#include "backend/cuda/hopper/tensor_map.h"

// A large weight's product, with its adapter's second product as a few more terms of each sum.
//
// The weights are the left factor, so the instruction's width is a tile's number of tokens. That is chosen so that
// the tiles fill whole rounds of the GPU, whatever the batch. Blocks stay for the whole launch, in clusters of two
// that share their tokens. One thread of the first group of four warps feeds a ring, and two more groups multiply.
namespace ferrule::cuda {
namespace {

constexpr int kDepth = 64;  // terms in a stage
constexpr int kRowBytes = kDepth * 2;
constexpr int kBoxOutputs = 64;  // of one instruction
constexpr int kBoxBytes = kBoxOutputs * kRowBytes;
constexpr int kGroups = 2;
constexpr int kGroupThreads = 4 * kWarp;
constexpr int kBandTokens = 2048;  // tiles are taken band by band, so that the input stays in the L2 cache
constexpr int kSharedBytes = 227 * 1024;
constexpr int kAlignment = 1024;  // of a swizzled box
// Below these, on the weight's narrower side, adapted_product.h is quicker.
constexpr int64_t kFewestFeatures = 1024;
constexpr int64_t kFewestValues = 3 << 20;

// A gated pass is a forward one, in which a group's first box lies in the gate's slice and its second in the other.
enum class Pass : uint8_t { Forward, Gated, Backward };

struct Shape {
  int boxes;  // that each group multiplies
  int tokens;

  // Of one slice, in a tile.
  __host__ __device__ constexpr int outputs(Pass pass) const {
    return kGroups * kBoxOutputs * (pass == Pass::Gated ? 1 : boxes);
  }
  constexpr bool suits(Pass pass) const { return pass != Pass::Gated || boxes == 2; }
};
// As large as the registers allow, since smaller tiles are bound by shared memory.
constexpr std::array kShapes = {Shape{2, 128}, Shape{2, 144}, Shape{2, 160}, Shape{2, 176}, Shape{2, 192},
                                Shape{2, 208}, Shape{1, 224}, Shape{1, 240}, Shape{1, 256}};

// Forward each of the adapter's slices has tiles of its own. Backward one slice stands for all.
struct Slice {
  CUtensorMap output;
  CUtensorMap adapter;  // forward b, backward a
  CUtensorMap thin;
  int first_output;
  int outputs;
  int first_rank;
  int first_tile;
};

struct Plan {
  CUtensorMap half_input;
  CUtensorMap weights;
  CUtensorMap gated;
  Slice slices[kernel::LoraWeights::kMaxSlices];
  int slice_count;
  Tensor bias;
  Gate gate;
  int rank_steps;
  int steps;
  int token_tiles;
  int pairs;  // of tiles, for each of those
};

struct TilePlace {
  int slice;
  int token;
  int output;  // within the slice
};

template <int Boxes, int Tokens>
struct Layout {
  static constexpr int kWeightBytes = kGroups * Boxes * kBoxBytes;
  static constexpr int kInputBytes = Tokens * kRowBytes;
  static constexpr int kStageBytes = kWeightBytes + kInputBytes;
  static constexpr int kStages = (kSharedBytes - kAlignment - kGroups * kInputBytes) / kStageBytes;
  static constexpr int kBytes = kStages * kStageBytes + kGroups * kInputBytes;
};

// One side's place in the ring. After the stages each group has a box through which its results leave.
template <class Memory>
struct Ring : RingPlace<Memory::kStages> {
  uint32_t base;
  uint32_t barriers;

  // The barriers lie in the larger of the gaps that aligning leaves.
  __device__ static Ring make() {
    const uint32_t start = shared_address(&shared_as<char>());
    const uint32_t base = round_up<uint32_t>(start, kAlignment);
    return {{}, base, base - start >= kAlignment / 2 ? start : base + Memory::kBytes};
  }
  // The groups' boxes take turns.
  __device__ uint32_t weights(int box = 0, int group = 0) const {
    return base + this->stage * Memory::kStageBytes + (box * kGroups + group) * kBoxBytes;
  }
  __device__ uint32_t input() const { return weights() + Memory::kWeightBytes; }
  __device__ uint32_t passage(int group) const { return base + Memory::kBytes - (group + 1) * Memory::kInputBytes; }
  __device__ Barrier filled() const { return {barriers + 16 * this->stage}; }
  // The workers of both blocks arrive here, since each block fills a part of both stages.
  __device__ Barrier emptied() const { return {filled().address + 8}; }
};

template <int Boxes, int Tokens, Pass Kind, class Body>
__device__ void for_each_tile(const Plan& plan, Body body) {
  constexpr int kBandRows = kBandTokens / Tokens;
  for (int pair = blockIdx.x / 2; pair < plan.token_tiles * plan.pairs; pair += gridDim.x / 2) {
    const int band_row = pair / (kBandRows * plan.pairs) * kBandRows;
    const int rows = min(kBandRows, plan.token_tiles - band_row);
    const int in_band = pair - band_row * plan.pairs;
    const int tile = in_band / rows * 2 + blockIdx.x % 2;
    int slice = 0;
    while (Kind == Pass::Forward && slice + 1 < plan.slice_count && plan.slices[slice + 1].first_tile <= tile) ++slice;
    body(TilePlace{slice, (band_row + in_band % rows) * Tokens,
                   (tile - plan.slices[slice].first_tile) * Shape{Boxes, Tokens}.outputs(Kind)});
  }
}

template <int Boxes, int Tokens, Pass Kind>
__device__ void feed(const Plan& plan, Ring<Layout<Boxes, Tokens>> ring) {
  using Memory = Layout<Boxes, Tokens>;
  const auto start_stage = [&](int first_slice, auto fetch_of_slice) {
    ring.emptied().wait(ring.lap ^ 1);
    ring.filled().arrive_expecting(Memory::kStageBytes);
#pragma unroll
    for (int i = 0; i < (Kind == Pass::Gated ? 2 : 1); ++i)
      fetch_of_slice(plan.slices[first_slice + i], ring.weights(i));
  };
  const auto fetch_left = [&](uint32_t target, const CUtensorMap& map, int output, int term) {
    Kind == Pass::Backward ? fetch_strip(target, map, term, output / kBoxOutputs, ring.filled(), false)
                           : fetch_box(target, map, output, term, ring.filled(), false);
  };
  const int member = blockIdx.x % 2;
  for_each_tile<Boxes, Tokens, Kind>(plan, [&](const TilePlace& tile) {
    for (int term = 0; term < plan.rank_steps * kDepth; term += kDepth, ring.advance()) {
      // Two slices share their thin values, and each adapter reads as zeros at the other's ranks.
      start_stage(tile.slice, [&](const Slice& slice, uint32_t target) {
        fetch_left(target, slice.adapter, tile.output, Kind == Pass::Gated ? term - slice.first_rank : term);
      });
      fetch_box(ring.input(), plan.slices[tile.slice].thin, tile.token, term, ring.filled(), false);
    }
    for (int term = 0; term < plan.steps * kDepth; term += kDepth, ring.advance()) {
      start_stage(tile.slice, [&](const Slice& slice, uint32_t target) {
        fetch_left(target, plan.weights, slice.first_output + tile.output, term);
      });
      fetch_box(ring.input() + member * Memory::kInputBytes / 2, plan.half_input, tile.token + member * Tokens / 2,
                term, ring.filled(), true);
    }
  });
  // The block must outlast the other one's arrivals on its barriers.
  for (int stage = 0; stage < Memory::kStages; ++stage, ring.advance()) ring.emptied().wait(ring.lap ^ 1);
}

template <int Boxes, int Tokens, Pass Kind>
class Worker {
  using Memory = Layout<Boxes, Tokens>;
  static constexpr int kParts = Tokens / kFragment;
  static constexpr bool kBackward = Kind == Pass::Backward;

 public:
  __device__ Worker(const Plan& plan, Ring<Memory> ring, int warp) : plan_(plan), ring_(ring), warp_(warp) {}

  __device__ void run() {
    for_each_tile<Boxes, Tokens, Kind>(plan_, [&](const TilePlace& tile) {
      // With an alias for the inner array, nvcc 13.0 leaves some of these without their zeros.
      Sums sums[Boxes][kParts];
      multiply(sums);
      finish(sums, tile);
    });
    if (stores()) await_store_sources();
  }

 private:
  __device__ int group() const { return warp_ / 4; }
  __device__ static bool stores() { return threadIdx.x % kGroupThreads == 0; }
  __device__ static void release(Barrier emptied) {
    if (lane_index() < 2) emptied.arrive_in_block(lane_index());
  }

  // A stage is released one step late, so that the tensor cores always have work.
  __device__ void multiply(Sums (&sums)[Boxes][kParts]) {
    Barrier previous{};
#pragma unroll 1
    for (int step = 0; step < plan_.rank_steps + plan_.steps; ++step, ring_.advance()) {
      const uint64_t weights = describe(ring_.weights(0, group()), kRowBytes, kBackward ? kBoxBytes : 0);
      const uint64_t input = describe(ring_.input(), kRowBytes, 0);
      ring_.filled().wait(ring_.lap);
      pin(sums[Boxes - 1]);
      begin_products(sums[0]);
#pragma unroll
      for (int k = 0; k < kDepth; k += kFragment) {
#pragma unroll
        for (int box = 0; box < Boxes; ++box) {
          multiply_add_wide<kBackward>(sums[box],
                                       moved(weights, box * kGroups * kBoxBytes + k * (kBackward ? kRowBytes : 2)),
                                       moved(input, k * 2));
        }
      }
      commit_products();
      await_products<1>(sums[0]);
      if (step > 0) release(previous);
      previous = ring_.emptied();
    }
    await_products<0>(sums[0]);
    pin(sums[Boxes - 1]);
    release(previous);
  }

  __device__ void finish(const Sums (&sums)[Boxes][kParts], const TilePlace& tile) const {
    const auto slice_of = [&](int box) -> const Slice& { return plan_.slices[Kind == Pass::Gated ? box : tile.slice]; };
    const auto output_of = [&](int box) {
      return tile.output + ((Kind == Pass::Gated ? 0 : box) * kGroups + group()) * kBoxOutputs;
    };
    Left results[Boxes][kParts];
#pragma unroll
    for (int box = 0; box < Boxes; ++box) {
      const float bias[2] = {bias_of(slice_of(box), output_of(box), 0), bias_of(slice_of(box), output_of(box), 1)};
#pragma unroll
      for (int n = 0; n < kParts; ++n) {
        Sums part = sums[box][n];
        for (int i = 0; i < Sums::kCount; ++i) part[i] += bias[Sums::half(i)];
        results[box][n] = part.rounded<Bf16>();
      }
      pin(results[box]);  // which frees the sums' registers
    }
    write(results[0], slice_of(0).output, tile.token, output_of(0));
    // The first box leaves meanwhile.
    if constexpr (Kind == Pass::Gated) {
#pragma unroll
      for (int i = 0; i < kParts * 4; ++i) {
        uint32_t& pair = results[0][i / 4].pairs[i % 4];
        const float2 gate = widened(pair);
        const float2 up = widened(results[1][i / 4].pairs[i % 4]);
        pair = pair_of<Bf16>(plan_.gate.times<Bf16>(gate.x, up.x), plan_.gate.times<Bf16>(gate.y, up.y));
      }
      write(results[0], plan_.gated, tile.token, output_of(0));
    }
    if constexpr (Boxes == 2) write(results[1], slice_of(1).output, tile.token, output_of(1));
  }

  __device__ static float2 widened(uint32_t pair) {
    return __bfloat1622float2(*reinterpret_cast<const __nv_bfloat162*>(&pair));
  }

  // Of one of the lane's two outputs in a box.
  __device__ float bias_of(const Slice& slice, int box_output, int half) const {
    const int output = box_output + warp_ % 4 * kFragment + Sums::row_of_half(half);
    if (kBackward || plan_.bias.data == nullptr || output >= slice.outputs) return -0.0F;
    return static_cast<float>(*at<Bf16>(plan_.bias, 0, slice.first_output + output));
  }

  __device__ void write(const Left (&box)[kParts], const CUtensorMap& map, int token, int output) const {
    const uint32_t passage = ring_.passage(group());
    const int lane = lane_index();
    const uint32_t own = passage + swizzled<kRowBytes>(lane / 16 * 8 + lane % 8, warp_ % 4 * 2 + lane / 8 % 2);
    if (stores()) await_store_sources();
    sync_threads_at(1 + group(), kGroupThreads);
#pragma unroll
    for (int n = 0; n < kParts; ++n) put_transposed(own + n * kFragment * kRowBytes, box[n]);
    publish_to_copy_engine();
    sync_threads_at(1 + group(), kGroupThreads);
    if (!stores()) return;
    store_box(map, token, output, passage);
    commit_stores();
  }

  const Plan& plan_;
  Ring<Memory> ring_;
  const int warp_;
};

template <int Boxes, int Tokens, Pass Kind>
__global__ void __launch_bounds__((1 + kGroups) * kGroupThreads, 1) __cluster_dims__(2)
    extended_product_kernel(const __grid_constant__ Plan plan) {
  using Memory = Layout<Boxes, Tokens>;
  const auto ring = Ring<Memory>::make();
  if (threadIdx.x < Memory::kStages) {
    const Ring<Memory> own{{static_cast<int>(threadIdx.x)}, ring.base, ring.barriers};
    own.filled().initialize(1);
    own.emptied().initialize(2 * kGroups * kGroupThreads / kWarp);
  } else if (threadIdx.x == kWarp) {
    prefetch_map(plan.half_input);
    prefetch_map(plan.weights);
    for (int i = 0; i < plan.slice_count; ++i) {
      prefetch_map(plan.slices[i].adapter);
      prefetch_map(plan.slices[i].thin);
      prefetch_map(plan.slices[i].output);
    }
  }
  __syncwarp();
  sync_cluster();
  wait_for_predecessor();
  release_successor();
  // The shuffle tells the compiler that all lanes agree.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0) - kGroupThreads / kWarp;
  if (warp < 0) {
    give_up_registers<24>();
    if (warp == -1 && is_elected()) feed<Boxes, Tokens, Kind>(plan, ring);
  } else {
    claim_registers<240>();
    Worker<Boxes, Tokens, Kind>(plan, ring, warp).run();
  }
}

int pairs_of(const AdaptedProduct& product, Pass pass, Shape shape) {
  const auto tiles_of = [&](int64_t outputs) { return ceil_div<int>(outputs, shape.outputs(pass)); };
  if (pass == Pass::Backward) return ceil_div(tiles_of(product.base.c.cols), 2);
  int tiles = 0;
  for (const kernel::LoraSlice& slice : slices_of(product.weights).subspan(pass == Pass::Gated ? 1 : 0))
    tiles += tiles_of(slice.b.rows);
  return ceil_div(tiles, 2);
}

// In clock cycles.
double cost_of(const Gpu& gpu, const AdaptedProduct& product, Pass pass, Shape shape) {
  // The GPU runs at its limit of power, so idle multiprocessors speed up the others by this part of their share.
  constexpr double kRegained = 0.3;
  if (!shape.suits(pass)) return INFINITY;
  const auto [boxes, tokens] = shape;
  const int multiplying = 4 * boxes * tokens;
  const int moving = boxes * (256 + 2 * tokens) + tokens;  // through shared memory
  const int writing = 12 * boxes * tokens;
  const double rounds =
      2.0 * pairs_of(product, pass, shape) * ceil_div<int>(product.base.c.rows, tokens) / gpu.multiprocessors;
  return (kRegained * rounds + (1 - kRegained) * std::ceil(rounds)) *
         static_cast<double>(std::max(multiplying, moving) * (product.base.a.cols / kDepth + 1) + writing);
}

Plan plan_of(const AdaptedProduct& product, const kernel::Activate& activate, Pass pass, Shape shape) {
  const kernel::Matmul& base = product.base;
  const auto left_map = [&](const Tensor& matrix) {
    return pass == Pass::Backward ? strip_map(matrix, kDepth, kBoxOutputs, kGroups * shape.boxes)
                                  : box_map(matrix, shape.outputs(pass), kDepth);
  };
  const auto output_map = [&](const Tensor& matrix) { return box_map(matrix, shape.tokens, kBoxOutputs); };
  Plan plan{.half_input = box_map(base.a, shape.tokens / 2, kDepth),
            .weights = left_map(base.b),
            .gated = activate.out ? output_map(activate.out) : CUtensorMap{},
            .bias = base.bias,
            .gate = Gate::of(activate.activation),
            .steps = ceil_div<int>(base.a.cols, +kDepth),
            .token_tiles = ceil_div<int>(base.c.rows, shape.tokens),
            .pairs = pairs_of(product, pass, shape)};
  int tiles = 0;
  const auto add_slice = [&](const kernel::LoraSlice& slice, int64_t outputs) {
    const Tensor thin = pass == Pass::Forward ? product.thin.col_range(slice.first_rank, slice.b.cols) : product.thin;
    plan.slices[plan.slice_count++] = {.output = output_map(base.c.col_range(slice.first_output, outputs)),
                                       .adapter = left_map(slice.b),
                                       .thin = box_map(thin, shape.tokens, kDepth),
                                       .first_output = static_cast<int>(slice.first_output),
                                       .outputs = static_cast<int>(outputs),
                                       .first_rank = static_cast<int>(slice.first_rank),
                                       .first_tile = tiles};
    plan.rank_steps = std::max(plan.rank_steps, ceil_div<int>(thin.cols, +kDepth));
    tiles += ceil_div<int>(outputs, shape.outputs(pass));
  };
  if (pass == Pass::Backward) {
    add_slice({.b = product.weights.a}, base.c.cols);
  } else {
    for (const kernel::LoraSlice& slice : slices_of(product.weights)) add_slice(slice, slice.b.rows);
  }
  return plan;
}

template <Pass Kind, size_t Index = 0>
void launch_shape(Context& context, const Plan& plan, size_t index) {
  if constexpr (Index < kShapes.size()) {
    constexpr Shape kShape = kShapes[Index];
    if (index != Index) return launch_shape<Kind, Index + 1>(context, plan, index);
    if constexpr (kShape.suits(Kind)) {
      const dim3 grid = blocks(2 * std::min(plan.token_tiles * plan.pairs, context.gpu.multiprocessors / 2));
      launch(context, extended_product_kernel<kShape.boxes, kShape.tokens, Kind>,
             {grid, (1 + kGroups) * kGroupThreads, kSharedBytes}, plan);
    }
  }
}

template <Pass Kind>
void run(Context& context, const AdaptedProduct& product, const kernel::Activate& activate = {}) {
  const auto cost = [&](Shape shape) { return cost_of(context.gpu, product, Kind, shape); };
  const auto best = std::ranges::min_element(kShapes, {}, cost);
  launch_shape<Kind>(context, plan_of(product, activate, Kind, *best), best - kShapes.begin());
}

}  // namespace

bool extends_quicker(const Gpu& gpu, const AdaptedProduct& product) {
  const kernel::Matmul& base = product.base;
  if (base.c.dtype != DType::BF16 || !suits_hopper(gpu, product)) return false;
  const int64_t features = std::min(base.a.cols, base.c.cols);
  return !is_supported(gpu, product) || (features >= kFewestFeatures && base.c.rows * features >= kFewestValues);
}

bool can_activate(const kernel::Activation& activation) { return is_plain_gate(activation); }

void enqueue_extended(Context& context, const AdaptedProduct& product, const kernel::Activate& activate) {
  if (activate.out) return run<Pass::Gated>(context, product, activate);
  product.base.transpose_b ? run<Pass::Forward>(context, product) : run<Pass::Backward>(context, product);
}

}  // namespace ferrule::cuda
