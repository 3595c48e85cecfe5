#include "backend/cuda/recurrent/plain.cuh"
#include "backend/cuda/recurrent/ssd.h"

// Mamba-2 token by token, in float32. Decoding and prefill run the same code, so they give the same bits.
namespace ferrule::cuda {
namespace {

using namespace plain;

Shape shape_of(const kernel::SelectiveScan& call) {
  return {static_cast<int>(call.state_dim), static_cast<int>(call.head_dim()), static_cast<int>(call.heads()),
          group_of(call)};
}

struct Saved : SavedStates {
  HeadGradientParts dskip;

  Saved(ScratchParts& scratch, const kernel::SelectiveScan& call)
      : SavedStates(scratch, shape_of(call), call.x.rows), dskip(scratch, chunks, call.heads()) {}
};

struct Token {
  KeyVector b;
  KeyVector c;
  float step;
  float decay;
  bool starts_sequence;

  __device__ Token(const kernel::SelectiveScan& call, const Shape& shape, const DecayRule& rule, int row, int head)
      : step(rule.step(get(call.dt, row, head))),
        decay(expf(rule.rate * step)),
        starts_sequence(int_at(call.sequences.positions, row) == 0) {
    const int first = head / shape.group * shape.key_dim;
    b.fill(shape.key_dim, [&](int i) { return get(call.b, row, first + i); });
    c.fill(shape.key_dim, [&](int i) { return get(call.c, row, first + i); });
  }

  // Moves one column of the state past this token.
  __device__ void advance(KeyVector& column, float x) const {
    if (starts_sequence) column = {};
    column.scale(decay);
    column.add(b, step * x);
  }
};

__global__ void __launch_bounds__(kScanWarps* kWarp) plain_ssd_kernel(kernel::SelectiveScan call, Shape shape) {
  begin_kernel();
  const Scan scan(call.sequences, shape);
  if (scan.cols <= 0) return;
  const DecayRule rule(call, scan.head);
  const float skip = *at<float>(call.skip, 0, scan.head);
  const int first = scan.head * shape.value_dim;
  KeyVector state[kCols];
  scan.read_state(call.sequences, shape, state);
  for (int row = scan.begin; row < scan.end; ++row) {
    const Token token(call, shape, rule, row, scan.head);
    scan.for_each_col([&](int c, int col) {
      const float x = get(call.x, row, first + col);
      token.advance(state[c], x);
      const float out = fmaf(skip, x, state[c].dot(token.c));
      if (threadIdx.x % kWarp == 0) put(call.out, row, first + col, out);
    });
  }
  scan.write_state(call.sequences, shape, state);
}

__global__ void __launch_bounds__(kScanWarps* kWarp)
    plain_ssd_scans_kernel(kernel::SelectiveScanBackward call, Shape shape, Saved saved) {
  begin_kernel();
  const kernel::SelectiveScan& forward = call.forward;
  const Scan scan(forward.sequences, shape);
  if (scan.cols <= 0) return;
  const DecayRule rule(forward, scan.head);
  const float skip = *at<float>(forward.skip, 0, scan.head);
  const int first = scan.head * shape.value_dim;
  const auto save = [&](const KeyVector& column, float* all, int row, int col) {
    column.write(all + Saved::offset(shape, row / kChunk, scan.head, col), shape.key_dim, 1);
  };
  KeyVector state[kCols];
  for (int row = scan.begin; row < scan.end; ++row) {
    const Token token(forward, shape, rule, row, scan.head);
    scan.for_each_col([&](int c, int col) {
      if (row % kChunk == 0) save(state[c], saved.states, row, col);
      token.advance(state[c], get(forward.x, row, first + col));
    });
  }
  KeyVector dstate[kCols];
  for (int row = scan.end - 1; row >= scan.begin; --row) {
    const Token token(forward, shape, rule, row, scan.head);
    scan.for_each_col([&](int c, int col) {
      if (row % kChunk == kChunk - 1 || row == forward.x.rows - 1) save(dstate[c], saved.dstates, row, col);
      const float dout = get(call.dout, row, first + col);
      dstate[c].add(token.c, dout);
      const float du = dstate[c].dot(token.b);
      dstate[c].scale(token.decay);
      if (token.starts_sequence) dstate[c] = {};
      if (threadIdx.x % kWarp != 0) return;
      *at<float>(saved.du, row, first + col) = du;
      put(call.dx, row, first + col, fmaf(skip, dout, token.step * du));
    });
  }
}

// A block for each chunk and group, with a thread for each row of the state. An element of the state has a recurrence
// of its own, which the thread runs forward and then backward.
__global__ void __launch_bounds__(kernel::kMaxScanStateDim)
    plain_ssd_gradients_kernel(kernel::SelectiveScanBackward call, Shape shape, Saved saved) {
  struct alignas(16) Input {
    float u;  // step * x
    float dout;
    float decay;
  };
  __shared__ Input inputs[kChunk];
  begin_kernel();
  const kernel::SelectiveScan& forward = call.forward;
  const int chunk = blockIdx.x;
  const int first = chunk * kChunk;
  const int rows = static_cast<int>(forward.x.rows) - first;
  const bool has_row = threadIdx.x < shape.key_dim;
  const int key_col = blockIdx.y * shape.key_dim + threadIdx.x;
  float b[kChunk];
  float c[kChunk];
  float db[kChunk] = {};
  float dc[kChunk] = {};
#pragma unroll
  for (int t = 0; t < kChunk; ++t) {
    b[t] = has_row && t < rows ? get(forward.b, first + t, key_col) : 0;
    c[t] = has_row && t < rows ? get(forward.c, first + t, key_col) : 0;
  }

  // The first warp also looks after the tokens, one in each lane.
  const int row = first + threadIdx.x;
  const bool has_token = threadIdx.x < min(rows, kChunk);
  for (int head = blockIdx.y * shape.group; head < (blockIdx.y + 1) * shape.group; ++head) {
    const DecayRule rule(forward, head);
    const float dt = has_token ? get(forward.dt, row, head) : 0;
    const float step = rule.step(dt);
    const float decay = !has_token ? 1 : int_at(forward.sequences.positions, row) == 0 ? 0 : expf(rule.rate * step);
    float dstep = 0;
    float dskip = 0;
    float dlog_decays[kChunk] = {};
    for (int col = 0; col < shape.value_dim; ++col) {
      Input own{.decay = decay};
      if (const int value_col = head * shape.value_dim + col; has_token) {
        const float x = get(forward.x, row, value_col);
        own.u = step * x;
        own.dout = get(call.dout, row, value_col);
        dstep += x * *at<float>(saved.du, row, value_col);
        dskip += x * own.dout;
      }
      const int64_t offset = Saved::offset(shape, chunk, head, col) + threadIdx.x;
      float state = has_row ? saved.states[offset] : 0;
      float dstate = has_row ? saved.dstates[offset] : 0;
      __syncthreads();
      if (threadIdx.x < kChunk) inputs[threadIdx.x] = own;
      __syncthreads();
      float decayed[kChunk];
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        const Input input = inputs[t];
        decayed[t] = state * input.decay;
        state = decayed[t] + b[t] * input.u;
        dc[t] += state * input.dout;
      }
      __syncwarp();  // reading the inputs again is cheaper than keeping them in registers
#pragma unroll
      for (int t = kChunk - 1; t >= 0; --t) {
        const Input input = inputs[t];
        dstate += c[t] * input.dout;
        db[t] += dstate * input.u;
        dlog_decays[t] += dstate * decayed[t];
        dstate *= input.decay;
      }
    }
    const float dlog_decay = reduce_each(dlog_decays);
    if (threadIdx.x >= kChunk) continue;
    const float ddt = has_token ? (dstep + dlog_decay * rule.rate) * rule.step_slope(dt) : 0;
    saved.parts.put(chunk, head, has_token ? dlog_decay * rule.rate * step : 0, ddt);
    saved.dskip.put(chunk, head, dskip);
    if (has_token) put(call.ddt, row, head, ddt);
  }
#pragma unroll
  for (int t = 0; t < kChunk; ++t) {
    if (!has_row || t >= rows) break;
    put(call.db, first + t, key_col, db[t]);
    put(call.dc, first + t, key_col, dc[t]);
  }
}

}  // namespace

void enqueue_plain_ssd(Context& context, const kernel::SelectiveScan& call) {
  const Shape shape = shape_of(call);
  launch(context, plain_ssd_kernel, scan_grid(call.sequences, shape), call, shape);
}

size_t plain_ssd_bytes(const kernel::SelectiveScanBackward& call) {
  ScratchParts scratch;
  const Saved saved(scratch, call.forward);
  return scratch.bytes();
}

void enqueue_plain_ssd(Context& context, const kernel::SelectiveScanBackward& call) {
  const kernel::SelectiveScan& forward = call.forward;
  const Shape shape = shape_of(forward);
  ScratchParts scratch(context.scratch.data());
  const Saved saved(scratch, forward);
  launch(context, plain_ssd_scans_kernel, scan_grid(forward.sequences, shape), call, shape, saved);
  launch(context, plain_ssd_gradients_kernel, {blocks(saved.chunks, forward.groups()), round_up(shape.key_dim, kWarp)},
         call, shape, saved);
  saved.parts.add_to(context, call);
  saved.dskip.add_to(context, call.dskip);
}

}  // namespace ferrule::cuda
