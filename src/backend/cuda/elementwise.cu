#include "backend/cuda/activations.cuh"

namespace ferrule::cuda {
namespace {

template <class T, int N>
__global__ void zero_kernel(kernel::Zero call) {
  begin_kernel();
  for_each_pack<N>(call.out, [&](int64_t row, int64_t col) { store<T>(call.out, row, col, Floats<N>{}); });
}

template <class From, class To, int N>
__global__ void copy_kernel(kernel::Copy call) {
  begin_kernel();
  for_each_pack<N>(call.out,
                   [&](int64_t row, int64_t col) { store<To>(call.out, row, col, load<From, N>(call.x, row, col)); });
}

template <class T, int N>
__global__ void add_kernel(kernel::Add call) {
  begin_kernel();
  for_each_pack<N>(call.out, [&](int64_t row, int64_t col) {
    auto sum = load<T, N>(call.a, row, col);
    const auto b = load<T, N>(call.b, row, col);
    for (int i = 0; i < N; ++i) sum[i] += b[i];
    store<T>(call.out, row, col, sum);
  });
}

template <class T, int N>
__global__ void dropout_kernel(kernel::Dropout call) {
  begin_kernel();
  for_each_pack<N>(call.out, [&](int64_t row, int64_t col) {
    const int key = int_at(call.row_keys, row);
    auto x = load<T, N>(call.x, row, col);
    for (int i = 0; i < N; ++i) {
      x[i] = kernel::dropout_keeps(key, call.site, col + i, call.probability) ? x[i] / (1 - call.probability) : 0;
    }
    store<T>(call.out, row, col, x);
  });
}

template <class T, int N>
__global__ void activate_kernel(kernel::Activate call) {
  begin_kernel();
  for_each_pack<N>(call.out,
                   [&](int64_t row, int64_t col) { store<T>(call.out, row, col, activated<T, N>(call, row, col)); });
}

template <class T, int N>
__global__ void activate_backward_kernel(kernel::ActivateBackward call) {
  begin_kernel();
  for_each_pack<N>(call.dout, [&](int64_t row, int64_t col) {
    const int64_t up_col = call.gate_up.cols - call.dout.cols + col;
    const auto gate = load<T, N>(call.gate_up, row, col);
    const auto up = load<T, N>(call.gate_up, row, up_col);
    auto dout = load<T, N>(call.dout, row, col);
    if (!call.activation.is_gated()) {
      for (int i = 0; i < N; ++i) dout[i] *= 2 * at_least(up[i], 0);
      return store<T>(call.dgate_up, row, col, dout);
    }
    const bool clamps = !is_plain_gate(call.activation);
    const float limit = call.activation.limit;
    auto clamped_gate = gate;
    auto clamped_up = up;
    if (clamps) clamp_inputs(clamped_gate, clamped_up, limit);
    auto [dgate, dup] = gate_backward<T>(Gate::of(call.activation), clamped_gate, clamped_up, dout);
    for (int i = 0; i < N; ++i) {
      if (clamps && gate[i] > limit) dgate[i] = 0;
      if (clamps && fabsf(up[i]) > limit) dup[i] = 0;
    }
    store<T>(call.dgate_up, row, col, dgate);
    store<T>(call.dgate_up, row, up_col, dup);
  });
}

}  // namespace

void enqueue(Context& context, const kernel::Zero& call) {
  // Zero has the same bits in all types of a size.
  with_packs(is_half(call.out.dtype) ? DType::F16 : DType::F32, packed(call.out), [&]<class T>(T, auto width) {
    launch(context, zero_kernel<T, width()>, pack_grid(call.out, width), call);
  });
}

void enqueue(Context& context, const kernel::Copy& call) {
  with_packs(call.x.dtype, packed(call.x, call.out), [&]<class From, class Width>(From, Width) {
    with_float(call.out.dtype, [&]<class To>(To) {
      launch(context, copy_kernel<From, To, Width::value>, pack_grid(call.out, Width::value), call);
    });
  });
}

void enqueue(Context& context, const kernel::Add& call) {
  with_packs(call.out.dtype, packed(call.a, call.b, call.out), [&]<class T>(T, auto width) {
    launch(context, add_kernel<T, width()>, pack_grid(call.out, width), call);
  });
}

void enqueue(Context& context, const kernel::Dropout& call) {
  with_packs(call.out.dtype, packed(call.x, call.out), [&]<class T>(T, auto width) {
    launch(context, dropout_kernel<T, width()>, pack_grid(call.out, width), call);
  });
}

void enqueue(Context& context, const kernel::Activate& call) {
  with_packs(call.out.dtype, packed(call.gate_up, call.out), [&]<class T>(T, auto width) {
    launch(context, activate_kernel<T, width()>, pack_grid(call.out, width), call);
  });
}

void enqueue(Context& context, const kernel::ActivateBackward& call) {
  with_packs(call.dout.dtype, packed(call.gate_up, call.dout, call.dgate_up), [&]<class T>(T, auto width) {
    launch(context, activate_backward_kernel<T, width()>, pack_grid(call.dout, width), call);
  });
}

}  // namespace ferrule::cuda
