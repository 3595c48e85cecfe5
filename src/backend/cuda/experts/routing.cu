#include <cfloat>

#include "backend/cuda/tiles.cuh"

// Choosing experts, with a warp for each token, and sorting the choices.
namespace ferrule::cuda {
namespace {

constexpr int kRouteWarps = 4;
constexpr int kMaxSortThreads = 1024;
// So few tokens are routed and sorted by one block.
constexpr int kFewTokens = 16;
constexpr float kSumFloor = 1e-20F;
// Ranks below those of all experts that can be chosen.
constexpr uint32_t kTaken = 0;
constexpr uint32_t kInDroppedGroup = 1;

// One token's p. The whole warp makes it.
class Probabilities {
 public:
  __device__ Probabilities(const kernel::Route& call, int token)
      : logits_(at<float>(call.logits, token)), sigmoid_(call.sigmoid) {
    if (sigmoid_) return;
#pragma unroll 4
    for (int e = lane_index(); e < call.logits.cols; e += kWarp) largest_ = fmaxf(largest_, logits_[e]);
    largest_ = reduce_lanes(largest_, kWarp, Larger{});
#pragma unroll 4
    for (int e = lane_index(); e < call.logits.cols; e += kWarp) sum_ += expf(logits_[e] - largest_);
    sum_ = reduce_lanes(sum_);
  }

  __device__ float operator[](int expert) const {
    return sigmoid_ ? sigmoid_for<float>(logits_[expert]) : expf(logits_[expert] - largest_) / sum_;
  }

 private:
  const float* logits_;
  bool sigmoid_;
  float largest_ = -FLT_MAX;
  float sum_ = 0;
};

// `ranks` has those of the experts, and then room for those of the groups.
__device__ void drop_groups(const kernel::Route& call, uint32_t* ranks) {
  const auto groups = static_cast<int>(call.groups);
  const int size = static_cast<int>(call.logits.cols) / groups;
  uint32_t* of_groups = ranks + call.logits.cols;
  __syncwarp();
  for (int group = lane_index(); group < groups; group += kWarp) {
    uint32_t best = 0;
    uint32_t second = 0;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = max(second, min(best, ranks[e]));
      best = max(best, ranks[e]);
    }
    of_groups[group] = rank_of(value_of(best) + (size > 1 ? value_of(second) : 0));
  }
  __syncwarp();
  for (int group = lane_index(); group < groups; group += kWarp) {
    int better = 0;
    for (int other = 0; other < groups; ++other) {
      if (of_groups[other] > of_groups[group] || (of_groups[other] == of_groups[group] && other < group)) ++better;
    }
    for (int e = group * size; better >= call.kept_groups && e < (group + 1) * size; ++e) ranks[e] = kInDroppedGroup;
  }
  __syncwarp();
}

size_t route_bytes(const kernel::Route& call, int warps) {
  return warps * (call.logits.cols + call.groups) * sizeof(uint32_t);
}

// Lane k returns the k-th choice.
__device__ int route(const kernel::Route& call, int token) {
  const auto experts = static_cast<int>(call.logits.cols);
  const auto chosen = static_cast<int>(call.experts.cols);
  uint32_t* ranks = &shared_as<uint32_t>() + warp_index() * (experts + call.groups);
  const Probabilities p(call, token);
#pragma unroll 4
  for (int e = lane_index(); e < experts; e += kWarp) {
    ranks[e] = max(rank_of(p[e] + (call.bias.data != nullptr ? *at<float>(call.bias, 0, e) : 0)), kInDroppedGroup + 1);
  }
  if (call.kept_groups < call.groups) drop_groups(call, ranks);
  int own = 0;
  for (int k = 0; k < chosen; ++k) {
    uint32_t best = kTaken;
    int expert = experts;
#pragma unroll 4
    for (int e = lane_index(); e < experts; e += kWarp) {
      if (ranks[e] <= best) continue;
      best = ranks[e];
      expert = e;
    }
    const uint32_t overall = __reduce_max_sync(kAllLanes, best);
    expert = __reduce_min_sync(kAllLanes, best == overall ? expert : experts);
    if (lane_index() == expert % kWarp) ranks[expert] = kTaken;
    if (lane_index() == k) own = expert;
  }
  float weight = lane_index() < chosen ? p[own] : 0;
  if (call.normalize) weight /= reduce_lanes(weight) + kSumFloor;
  if (lane_index() < chosen) {
    *at<int32_t>(call.experts, token, lane_index()) = own;
    *at<float>(call.weights, token, lane_index()) = weight * call.scale;
  }
  return own;
}

__global__ void route_kernel(kernel::Route call) {
  begin_kernel();
  if (const int token = blockIdx.x * kRouteWarps + warp_index(); token < call.logits.rows) route(call, token);
}

// Each choice, and each expert, counts the choices that come before it.
__global__ void __launch_bounds__(kFewTokens* kWarp)
    route_and_sort_kernel(kernel::Route call, kernel::SortChoices sort) {
  __shared__ int choices[kFewTokens * kernel::kMaxChosenExperts];
  begin_kernel();
  const auto chosen = static_cast<int>(call.experts.cols);
  const int count = static_cast<int>(call.experts.rows) * chosen;
  const int index = warp_index() * chosen + lane_index();
  const bool has_choice = lane_index() < chosen && index < count;
  if (warp_index() < call.experts.rows) {
    const int expert = route(call, warp_index());
    if (has_choice) choices[index] = expert;
  }
  __syncthreads();
  const auto before = [&](int expert, int own_index) {
    int found = 0;
#pragma unroll 8
    for (int i = 0; i < count; ++i) found += choices[i] < expert + (i < own_index ? 1 : 0) ? 1 : 0;
    return found;
  };
  if (has_choice) {
    const int place = before(choices[index], index);
    *at<int32_t>(sort.places, 0, index) = place;
    *at<int32_t>(sort.tokens, 0, place) = warp_index();
  }
  for (int e = threadIdx.x; e < sort.offsets.cols; e += blockDim.x) *at<int32_t>(sort.offsets, 0, e) = before(e, 0);
}

// A block for each expert, whose warps each look through one run of all choices.
__global__ void __launch_bounds__(kMaxSortThreads) sort_kernel(kernel::SortChoices call, int count, int run) {
  __shared__ int of_warp[kWarp];
  begin_kernel();
  const int expert = blockIdx.x;
  const int first = warp_index() * run + lane_index();
  const auto choice = [&](int i) { return i < count ? int_at(call.experts, i) : INT_MAX; };
  int lower = 0;
  int equal = 0;
#pragma unroll 8
  for (int i = first; i < first + run; i += kWarp) {
    lower += choice(i) < expert ? 1 : 0;
    equal += choice(i) == expert ? 1 : 0;
  }
  of_warp[warp_index()] = reduce_lanes(equal);
  int place = reduce_block(lower);
  if (threadIdx.x == 0) {
    *at<int32_t>(call.offsets, 0, expert) = place;
    if (expert == 0) *at<int32_t>(call.offsets, 0, gridDim.x) = count;
  }
  place += reduce_lanes(lane_index() < warp_index() ? of_warp[lane_index()] : 0);
  for (int i = first; i < first + run; i += kWarp) {
    const uint32_t own_lanes = __ballot_sync(kAllLanes, choice(i) == expert);
    if ((own_lanes >> lane_index() & 1) != 0) {
      const int own = place + __popc(own_lanes & ((1U << lane_index()) - 1));
      *at<int32_t>(call.places, 0, i) = own;
      *at<int32_t>(call.tokens, 0, own) = i / static_cast<int>(call.experts.cols);
    }
    place += __popc(own_lanes);
  }
}

__global__ void route_backward_kernel(kernel::RouteBackward call) {
  begin_kernel();
  const kernel::Route& forward = call.forward;
  const int token = blockIdx.x * kRouteWarps + warp_index();
  if (token >= forward.logits.rows) return;
  const Probabilities p(forward, token);
  const bool has_choice = lane_index() < forward.experts.cols;
  const int expert = has_choice ? *at<int32_t>(forward.experts, token, lane_index()) : 0;
  const float own = has_choice ? p[expert] : 0;
  float dp = has_choice ? forward.scale * *at<float>(call.dweights, token, lane_index()) : 0;
  if (forward.normalize) {
    const float sum = reduce_lanes(own) + kSumFloor;
    dp = (dp - reduce_lanes(dp * own) / sum) / sum;
  }
  const float mean = reduce_lanes(dp * own);
  float* dlogits = at<float>(call.dlogits, token);
  for (int e = lane_index(); e < forward.logits.cols; e += kWarp) dlogits[e] = forward.sigmoid ? 0 : -p[e] * mean;
  __syncwarp();
  if (has_choice) dlogits[expert] = own * (forward.sigmoid ? dp * (1 - own) : dp - mean);
}

Grid token_grid(const kernel::Route& call, size_t shared_bytes) {
  return {blocks(ceil_div<int64_t>(call.logits.rows, kRouteWarps)), kRouteWarps * kWarp, shared_bytes};
}

}  // namespace

void enqueue(Context& context, const kernel::Route& call) {
  launch(context, route_kernel, token_grid(call, route_bytes(call, kRouteWarps)), call);
}

void enqueue(Context& context, const kernel::RouteBackward& call) {
  launch(context, route_backward_kernel, token_grid(call.forward, 0), call);
}

void enqueue(Context& context, const kernel::SortChoices& call) {
  constexpr int kChoicesEach = 8;
  const auto count = static_cast<int>(call.experts.count());
  const int warps = std::clamp(ceil_div(count, kChoicesEach * kWarp), 1, kMaxSortThreads / kWarp);
  launch(context, sort_kernel, {blocks(call.offsets.cols - 1), warps * kWarp}, call, count,
         round_up(ceil_div(count, warps), kWarp));
}

bool enqueue_fused(Context& context, const kernel::Route& first, const kernel::SortChoices& second) {
  constexpr size_t kMaxSharedBytes = 40 * 1024;
  const auto tokens = static_cast<int>(std::min<int64_t>(first.logits.rows, kFewTokens + 1));
  if (first.experts != second.experts || tokens > kFewTokens || route_bytes(first, tokens) > kMaxSharedBytes)
    return false;
  launch(context, route_and_sort_kernel, {blocks(1), std::max(tokens, kRouteWarps) * kWarp, route_bytes(first, tokens)},
         first, second);
  return true;
}

}  // namespace ferrule::cuda
