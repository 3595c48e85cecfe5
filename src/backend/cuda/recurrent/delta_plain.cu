#include "backend/cuda/recurrent/delta.cuh"
#include "backend/cuda/recurrent/plain.cuh"

// Gated DeltaNet token by token, in float32. Decoding and prefill run the same code, so they give the same bits.
namespace ferrule::cuda {
namespace {

using namespace plain;

struct DeltaShape : Shape {
  float query_scale;
};

DeltaShape shape_of(const kernel::GatedDelta& call) {
  return {{static_cast<int>(call.key_dim), static_cast<int>(call.value_dim()), static_cast<int>(call.value_heads()),
           group_of(call)},
          1 / std::sqrt(static_cast<float>(call.key_dim))};
}

struct Saved : SavedStates {
  Tensor u;  // like v

  Saved(ScratchParts& scratch, const kernel::GatedDelta& call)
      : SavedStates(scratch, shape_of(call), call.v.rows), u(scratch.take_matrix(call.v.rows, call.v.cols)) {}
};

struct Token {
  KeyVector q;
  KeyVector k;
  float beta;
  float decay;
  bool starts_sequence;

  __device__ Token(const kernel::GatedDelta& call, const DeltaShape& shape, const DecayRule& rule, int row, int head)
      : beta(sigmoid_for<float>(get(call.b, row, head))),
        decay(expf(rule.log_decay(get(call.a, row, head)))),
        starts_sequence(int_at(call.sequences.positions, row) == 0) {
    const int first = head / shape.group * shape.key_dim;
    q.fill(shape.key_dim, [&](int i) { return get(call.q, row, first + i); });
    k.fill(shape.key_dim, [&](int i) { return get(call.k, row, first + i); });
    q.scale(inverse_norm(q.dot(q)) * shape.query_scale);
    k.scale(inverse_norm(k.dot(k)));
  }

  // Moves one column of the state past this token, and returns its U.
  __device__ float advance(KeyVector& column, float v) const {
    if (starts_sequence) column = {};
    column.scale(decay);
    const float u = beta * (v - column.dot(k));
    column.add(k, u);
    return u;
  }
};

__global__ void __launch_bounds__(kScanWarps* kWarp) plain_delta_kernel(kernel::GatedDelta call, DeltaShape shape) {
  begin_kernel();
  const kernel::Recurrence& sequences = call.sequences;
  const Scan scan(sequences, shape);
  if (scan.cols <= 0) return;
  const DecayRule rule(call, scan.head);
  KeyVector state[kCols];
  scan.read_state(sequences, shape, state);
  for (int row = scan.begin; row < scan.end; ++row) {
    const Token token(call, shape, rule, row, scan.head);
    scan.for_each_col([&](int c, int col) {
      token.advance(state[c], get(call.v, row, scan.head * shape.value_dim + col));
      const float out = state[c].dot(token.q);
      if (threadIdx.x % kWarp == 0) put(call.out, row, scan.head * shape.value_dim + col, out);
    });
  }
  scan.write_state(sequences, shape, state);
}

__global__ void __launch_bounds__(kScanWarps* kWarp)
    plain_delta_scans_kernel(kernel::GatedDeltaBackward call, DeltaShape shape, Saved saved) {
  begin_kernel();
  const kernel::GatedDelta& forward = call.forward;
  const Scan scan(forward.sequences, shape);
  if (scan.cols <= 0) return;
  const DecayRule rule(forward, scan.head);
  const int first = scan.head * shape.value_dim;
  const auto save = [&](const KeyVector& column, float* all, int row, int col) {
    column.write(all + Saved::offset(shape, row / kChunk, scan.head, col), shape.key_dim, 1);
  };
  KeyVector state[kCols];
  for (int row = scan.begin; row < scan.end; ++row) {
    const Token token(forward, shape, rule, row, scan.head);
    scan.for_each_col([&](int c, int col) {
      if (row % kChunk == 0) save(state[c], saved.states, row, col);
      const float u = token.advance(state[c], get(forward.v, row, first + col));
      if (threadIdx.x % kWarp == 0) *at<float>(saved.u, row, first + col) = u;
    });
  }
  KeyVector dstate[kCols];
  for (int row = scan.end - 1; row >= scan.begin; --row) {
    const Token token(forward, shape, rule, row, scan.head);
    scan.for_each_col([&](int c, int col) {
      if (row % kChunk == kChunk - 1 || row == forward.v.rows - 1) save(dstate[c], saved.dstates, row, col);
      dstate[c].add(token.q, get(call.dout, row, first + col));
      const float du = dstate[c].dot(token.k);
      dstate[c].add(token.k, -token.beta * du);
      dstate[c].scale(token.decay);
      if (token.starts_sequence) dstate[c] = {};
      if (threadIdx.x % kWarp != 0) return;
      *at<float>(saved.du, row, first + col) = du;
      put(call.dv, row, first + col, token.beta * du);
    });
  }
}

// One element of the query or key of each token in a chunk, divided by its norm, and the gradient of that.
struct UnitElements {
  float values[kChunk];
  float gradients[kChunk] = {};
  float factor;  // of token threadIdx.x % kWarp

  __device__ UnitElements(const Tensor& tensor, int first, int rows, int col) {
    float squares[kChunk];
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      values[t] = t < rows ? get(tensor, first + t, col) : 0;
      squares[t] = values[t] * values[t];
    }
    factor = inverse_norm(reduce_each(squares));
#pragma unroll
    for (int t = 0; t < kChunk; ++t) values[t] *= __shfl_sync(kAllLanes, factor, t);
  }

  __device__ void write_gradient(const Tensor& tensor, int first, int rows, int col) const {
    float terms[kChunk];
#pragma unroll
    for (int t = 0; t < kChunk; ++t) terms[t] = values[t] * gradients[t];
    const float dot = reduce_each(terms);
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      const float value =
          (gradients[t] - values[t] * __shfl_sync(kAllLanes, dot, t)) * __shfl_sync(kAllLanes, factor, t);
      if (t < rows) put(tensor, first + t, col, value);
    }
  }
};

// A block for each chunk and key head, with a thread for each row of the state. Since U and its gradient are known, an
// element of the state has a recurrence of its own, which the thread runs forward and then backward.
__global__ void __launch_bounds__(kernel::kMaxDeltaHeadDim)
    plain_delta_gradients_kernel(kernel::GatedDeltaBackward call, DeltaShape shape, Saved saved) {
  struct alignas(16) Step {
    float u;
    float dv;
    float dout;  // times the queries' scale
    float decay;
  };
  __shared__ Step steps[kChunk];
  begin_kernel();
  const kernel::GatedDelta& forward = call.forward;
  const int chunk = blockIdx.x;
  const int first = chunk * kChunk;
  const int rows = static_cast<int>(forward.v.rows) - first;
  const bool has_row = threadIdx.x < shape.key_dim;
  const int key_col = blockIdx.y * shape.key_dim + threadIdx.x;
  UnitElements q(forward.q, first, has_row ? rows : 0, key_col);
  UnitElements k(forward.k, first, has_row ? rows : 0, key_col);

  // The first warp also looks after the tokens, one in each lane.
  const int row = first + threadIdx.x;
  const bool has_token = threadIdx.x < min(rows, kChunk);
  for (int head = blockIdx.y * shape.group; head < (blockIdx.y + 1) * shape.group; ++head) {
    const DecayRule rule(forward, head);
    const float a = has_token ? get(forward.a, row, head) : 0;
    const float b = has_token ? get(forward.b, row, head) : 0;
    const float decay = !has_token ? 1 : int_at(forward.sequences.positions, row) == 0 ? 0 : expf(rule.log_decay(a));
    float u_du = 0;
    float dlog_decays[kChunk] = {};
    for (int col = 0; col < shape.value_dim; ++col) {
      Step own{.decay = decay};
      if (const int value_col = head * shape.value_dim + col; has_token) {
        const float du = *at<float>(saved.du, row, value_col);
        own.u = *at<float>(saved.u, row, value_col);
        own.dv = sigmoid_for<float>(b) * du;
        own.dout = get(call.dout, row, value_col) * shape.query_scale;
        u_du += own.u * du;
      }
      const int64_t offset = Saved::offset(shape, chunk, head, col) + threadIdx.x;
      float state = has_row ? saved.states[offset] : 0;
      float dstate = has_row ? saved.dstates[offset] : 0;
      __syncthreads();
      if (threadIdx.x < kChunk) steps[threadIdx.x] = own;
      __syncthreads();
      float decayed[kChunk];
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        const Step step = steps[t];
        decayed[t] = state * step.decay;
        state = decayed[t] + k.values[t] * step.u;
        q.gradients[t] += state * step.dout;
      }
      __syncwarp();  // reading the steps again is cheaper than keeping them in registers
#pragma unroll
      for (int t = kChunk - 1; t >= 0; --t) {
        const Step step = steps[t];
        dstate += q.values[t] * step.dout;
        k.gradients[t] += dstate * step.u - decayed[t] * step.dv;
        dstate -= k.values[t] * step.dv;
        dlog_decays[t] += dstate * decayed[t];
        dstate *= step.decay;
      }
    }
    const float dlog_decay = reduce_each(dlog_decays);
    if (threadIdx.x >= kChunk) continue;
    const float da = has_token ? dlog_decay * rule.slope(a) : 0;
    saved.parts.put(chunk, head, has_token ? dlog_decay * rule.log_decay(a) : 0, da);
    if (!has_token) continue;
    put(call.da, row, head, da);
    put(call.db, row, head, u_du * sigmoid_for<float>(-b));
  }
  q.write_gradient(call.dq, first, has_row ? rows : 0, key_col);
  k.write_gradient(call.dk, first, has_row ? rows : 0, key_col);
}

}  // namespace

void enqueue_plain_delta(Context& context, const kernel::GatedDelta& call) {
  launch(context, plain_delta_kernel, scan_grid(call.sequences, shape_of(call)), call, shape_of(call));
}

size_t plain_delta_bytes(const kernel::GatedDeltaBackward& call) {
  ScratchParts scratch;
  const Saved saved(scratch, call.forward);
  return scratch.bytes();
}

void enqueue_plain_delta(Context& context, const kernel::GatedDeltaBackward& call) {
  const kernel::GatedDelta& forward = call.forward;
  const DeltaShape shape = shape_of(forward);
  ScratchParts scratch(context.scratch.data());
  const Saved saved(scratch, forward);
  launch(context, plain_delta_scans_kernel, scan_grid(forward.sequences, shape), call, shape, saved);
  launch(context, plain_delta_gradients_kernel,
         {blocks(saved.chunks, forward.key_heads()), round_up(shape.key_dim, kWarp)}, call, shape, saved);
  saved.parts.add_to(context, call);
}

}  // namespace ferrule::cuda
