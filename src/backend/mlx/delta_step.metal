// The gated delta rule on states in their slots, token by token. A thread owns one column of one head's state, so
// threads share nothing, and neighbours touch neighbouring addresses. This file is both Metal and C++.

struct Strides {
  long row;
  long col;
};

struct DeltaParameters {
  Strides q, k, v, b, a, a_log, dt_bias;
  long state_stride;
  long key_dim;
  long value_dim;
  long value_heads;
  long heads_per_key;
  float eps;
};

template <typename T>
float element(const device T* values, constant Strides& strides, long row, long col) {
  return float(values[row * strides.row + col * strides.col]);
}

inline float softplus(float x) {
  // Metal has no log1p. The quotient corrects the rounding of 1 + small.
  const float small = metal::precise::exp(-metal::precise::fabs(x));
  const float sum = 1.0F + small;
  return metal::precise::fmax(x, 0.0F) + (sum == 1.0F ? small : metal::precise::log(sum) * small / (sum - 1.0F));
}

// Each sequence has four entries: its first row, the row after its last, its source slot or -1, and its target slot.
template <typename T>
[[kernel]] void delta_step(const device T* q [[buffer(0)]],
                           const device T* k [[buffer(1)]],
                           const device T* v [[buffer(2)]],
                           const device T* b [[buffer(3)]],
                           const device T* a [[buffer(4)]],
                           const device float* a_log [[buffer(5)]],
                           const device float* dt_bias [[buffer(6)]],
                           const device int* sequences [[buffer(7)]],
                           device float* states [[buffer(8)]],
                           device T* out [[buffer(9)]],
                           constant DeltaParameters& p [[buffer(10)]],
                           uint3 at [[thread_position_in_grid]]) {
  const long head = at.y;
  const long column = head * p.value_dim + long(at.x);
  const long key_column = head / p.heads_per_key * p.key_dim;
  const device int* own = sequences + 4 * long(at.z);
  const long within_state = head * p.key_dim * p.value_dim + long(at.x);
  bool is_zero = own[2] < 0;
  device float* target = states + own[3] * p.state_stride + within_state;
  const device float* source = is_zero ? target : states + own[2] * p.state_stride + within_state;
  const float rate = metal::precise::exp(element(a_log, p.a_log, 0, head));

  for (long row = own[0]; row < own[1]; ++row) {
    float q_squares = 0.0F;
    float k_squares = 0.0F;
    float recalled = 0.0F;
    for (long i = 0; i < p.key_dim; ++i) {
      const float query = element(q, p.q, row, key_column + i);
      const float key = element(k, p.k, row, key_column + i);
      q_squares += query * query;
      k_squares += key * key;
      recalled += is_zero ? 0.0F : source[i * p.value_dim] * key;
    }
    const float k_scale = 1.0F / metal::precise::sqrt(k_squares + p.eps);
    const float decay =
        metal::precise::exp(-rate * softplus(element(a, p.a, row, head) + element(dt_bias, p.dt_bias, 0, head)));
    const float beta = 1.0F / (1.0F + metal::precise::exp(-element(b, p.b, row, head)));
    const float change = k_scale * beta * (element(v, p.v, row, column) - decay * k_scale * recalled);

    float sum = 0.0F;
    for (long i = 0; i < p.key_dim; ++i) {
      const float before = is_zero ? 0.0F : source[i * p.value_dim];
      const float after = decay * before + element(k, p.k, row, key_column + i) * change;
      target[i * p.value_dim] = after;
      sum += after * element(q, p.q, row, key_column + i);
    }
    out[row * p.value_heads * p.value_dim + column] =
        T(sum / metal::precise::sqrt((q_squares + p.eps) * float(p.key_dim)));
    source = target;
    is_zero = false;
  }
}
