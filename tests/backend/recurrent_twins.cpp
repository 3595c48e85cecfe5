// The recurrent kernels token by token, as backend/kernels/recurrent.h defines them.
#include <numeric>

#include "backend/recurrent_sequences.h"

namespace ferrule::testing {
namespace {

using namespace recurrent;

double inner(const double* a, const double* b, int64_t size) { return std::inner_product(a, a + size, b, 0.0); }
double inner(const Vector& a, const Vector& b) { return inner(a.data(), b.data(), std::ssize(a)); }
double mean_square(const Vector& x) { return inner(x, x) / static_cast<double>(x.size()); }

struct Convolution {
  Convolution(const kernel::CausalConv& call, const Reader& read)
      : taps(call.taps()),
        x(read(call.x)),
        weight(read(call.weight).values),
        bias(call.bias ? read(call.bias).values : Vector(x.cols)) {}

  // Tokens count from the sequence's first row, and those before it are in the state.
  double input(const Sequence& sequence, int64_t token, int64_t col) const {
    return token >= 0 ? x[sequence.first + token][col] : sequence.state[(token + taps - 1) * x.cols + col];
  }

  // The weighted sum, and its slack.
  std::pair<double, double> sum(const Sequence& sequence, int64_t token, int64_t col) const {
    double total = bias[col];
    double size = std::abs(total);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const double term = weight[col * taps + tap] * input(sequence, token - (taps - 1) + tap, col);
      total += term;
      size += std::abs(term);
    }
    return {total, sum_error(taps) * size};
  }

  int64_t taps;
  Matrix x;
  Vector weight;
  Vector bias;
};

// Slack for the gated delta rule must cover every chunked form, so it does not follow any one order of operations.
//
// Unrolled, each result is a sum over tokens of products. A chunked form rounds their factors to the call's type at
// most kRoundings times between the inputs and a result: q, k, the state, the triangular system, its inverse, its
// right-hand side, its solution, and the decayed products of queries and keys. The errors are independent, so they add
// up as a random walk over the terms. Below, a `size` is the sum of the terms' squares, averaged over a head's columns.
// Later steps of the rule never enlarge an error in the state, since they multiply it by matrices of norm at most 1.
constexpr double kRoundings = 8;

// One value head of one sequence.
class DeltaHead {
 public:
  struct Inputs {
    Inputs(const kernel::GatedDelta& call, const Reader& read)
        : q(read(call.q)),
          k(read(call.k)),
          v(read(call.v)),
          b(read(call.b)),
          a(read(call.a)),
          a_log(read(call.a_log)),
          dt_bias(read(call.dt_bias)) {}

    Matrix q, k, v, b, a, a_log, dt_bias;
  };

  struct Token {
    Vector q, k, v;  // q and k are normalized
    double q_norm, k_norm, beta, log_decay, decay_slope;
    Vector residual, out;  // residual = v - S' k
    double state_size;     // the mean square of the decayed state
    double write_size;     // of the terms of beta * residual, given the state
    Vector before;         // the decayed state, if kept
    Vector dout, du;       // du is the gradient of beta * residual
    double dstate_size, dv_size;
  };

  DeltaHead(const kernel::GatedDelta& call, const Inputs& in, const Sequence& sequence, int64_t head, bool keep_states)
      : keys(call.key_dim),
        values(call.value_dim()),
        key_col(head / (call.value_heads() / call.key_heads()) * keys),
        start(sequence.state.begin() + head * keys * values, sequence.state.begin() + (head + 1) * keys * values),
        state(start),
        tokens(sequence.length) {
    for (int64_t t = 0; t < sequence.length; ++t) {
      const int64_t row = sequence.first + t;
      Token& token = tokens[t];
      token.q_norm = normalize(in.q[row] + key_col, 1 / std::sqrt(static_cast<double>(keys)), token.q);
      token.k_norm = normalize(in.k[row] + key_col, 1, token.k);
      token.v.assign(in.v[row] + head * values, in.v[row] + (head + 1) * values);
      token.beta = sigmoid(in.b[row][head]);
      const double step = in.a[row][head] + in.dt_bias[0][head];
      token.log_decay = -std::exp(in.a_log[0][head]) * std::log1p(std::exp(step));
      token.decay_slope = -std::exp(in.a_log[0][head]) * sigmoid(step);

      const double decay = std::exp(token.log_decay);
      for (double& element : state) element *= decay;
      if (keep_states) token.before = state;
      token.state_size = mean_square(state);
      const Vector predicted = times(token.k, state);
      token.residual = token.v;
      for (int64_t j = 0; j < values; ++j) token.residual[j] -= predicted[j];
      add_outer(state, token.beta, token.k, token.residual);
      token.out = times(token.q, state);
      token.write_size = square(token.beta) * (mean_square(token.v) + mean_square(predicted) + token.state_size);
    }
    Vector log_decays;
    for (const Token& token : tokens) log_decays.push_back(token.log_decay);
    decay_error_ = decay_error(log_decays);
    // A step of one token has no chunks to round.
    const DType operands = call.sequences.max_queries == 1 && call.sequences.states ? DType::F32 : call.q.dtype;
    error_ = kWalkFactor * std::sqrt(kRoundings) * roundoff(operands) + 4 * sum_error(keys + values) + decay_error_;
    floor_ = kWalkFactor * std::sqrt(static_cast<double>(keys + values + kLongestChunk)) *
             std::max(underflow(operands), 0x1p-50);
  }

  double slack(double size) const { return error_ * std::sqrt(size) + floor_; }
  // The state that the sequence came with stays float32, and only decays.
  double start_slack(double element) const { return decay_error_ * std::abs(element); }

  // x' S
  Vector times(const Vector& x, const Vector& matrix) const {
    Vector product(values);
    for (int64_t i = 0; i < keys; ++i) {
      for (int64_t j = 0; j < values; ++j) product[j] += x[i] * matrix[i * values + j];
    }
    return product;
  }

  void add_outer(Vector& matrix, double factor, const Vector& left, const Vector& right) const {
    for (int64_t i = 0; i < keys; ++i) {
      const double scaled = factor * left[i];
      for (int64_t j = 0; j < values; ++j) matrix[i * values + j] += scaled * right[j];
    }
  }

  // The square of x . y, and of its terms.
  double overlap(const Vector& x, const Vector& y) const {
    return square(inner(x, y)) + inner(x, x) * inner(y, y) / static_cast<double>(keys);
  }

  // Sums term(s) * the square of the decay between tokens t and s, for s from t back to the start or on to the end.
  template <class Term>
  double decayed_sum(int64_t t, bool onward, const Term& term) const {
    double sum = 0;
    double decay = 1;
    for (int64_t s = t; s >= 0 && s < std::ssize(tokens) && decay > 0x1p-100; s += onward ? 1 : -1) {
      if (onward && s > t) decay *= std::exp(2 * tokens[s].log_decay);
      sum += decay * term(tokens[s]);
      if (!onward) decay *= std::exp(2 * tokens[s].log_decay);
    }
    return sum;
  }

  double decay_from_start(int64_t t) const {
    double sum = 0;
    for (int64_t s = 0; s <= t; ++s) sum += tokens[s].log_decay;
    return std::exp(sum);
  }

  // Of x' S after token t.
  double read_size(const Vector& x, int64_t t) const {
    const double start_size = mean_square(start);
    const double inherited = start_size > 0 ? mean_square(times(x, start)) + inner(x, x) * start_size : 0;
    return square(decay_from_start(t)) * inherited +
           decayed_sum(t, false, [&](const Token& past) { return overlap(x, past.k) * past.write_size; });
  }

  // Of what the tokens up to t wrote into an element of S.
  double written_size(int64_t t) const {
    return decayed_sum(t, false, [&](const Token& past) { return 2 * past.write_size / static_cast<double>(keys); });
  }

  int64_t keys;
  int64_t values;
  int64_t key_col;
  Vector start;
  Vector state;  // after the last token
  std::vector<Token> tokens;

 private:
  // Returns the norm.
  double normalize(const double* x, double factor, Vector& out) const {
    const double norm = std::sqrt(inner(x, x, keys) + kernel::kDeltaNormEps);
    for (int64_t i = 0; i < keys; ++i) out.push_back(factor * x[i] / norm);
    return norm;
  }

  double error_ = 0;
  double decay_error_ = 0;
  double floor_ = 0;
};

// Adds the gradient of x, given that of unit = factor * x / norm and its size.
void add_through_norm(const DeltaHead& head, const Vector& unit, double factor, double norm, const Vector& dunit,
                      double size, Outcome& dx, int64_t row) {
  const double along = inner(unit, dunit) / square(factor);
  for (int64_t i = 0; i < head.keys; ++i) {
    dx.value[row][head.key_col + i] += factor / norm * (dunit[i] - unit[i] * along);
    dx.slack[row][head.key_col + i] += factor / norm * head.slack(size + square(dunit[i]) + square(unit[i] * along));
  }
}

struct DeltaGradients {
  Outcome dq, dk, dv, db, da, da_log, ddt_bias;
};

void add_gradients(DeltaHead& head, int64_t first_row, int64_t index, const Matrix& dout, DeltaGradients& out) {
  using Token = DeltaHead::Token;
  const int64_t length = std::ssize(head.tokens);
  const auto keys = static_cast<double>(head.keys);
  const auto values = static_cast<double>(head.values);
  Vector dstate(head.state.size());
  Vector dlog_decays(length);
  Vector token_sizes(length);
  for (int64_t t = length - 1; t >= 0; --t) {
    Token& token = head.tokens[t];
    const int64_t row = first_row + t;
    token.dout.assign(dout[row] + index * head.values, dout[row] + (index + 1) * head.values);
    head.add_outer(dstate, 1, token.q, token.dout);
    token.du = head.times(token.k, dstate);
    const double written = token.beta * inner(token.residual, token.dout);
    Vector dq(head.keys);
    Vector dk(head.keys);
    for (int64_t i = 0; i < head.keys; ++i) {
      const double* before = &token.before[i * head.values];
      dq[i] = inner(before, token.dout.data(), head.values) + token.k[i] * written;
      dk[i] = token.beta * (inner(&dstate[i * head.values], token.residual.data(), head.values) -
                            inner(before, token.du.data(), head.values));
    }
    token.dstate_size = mean_square(dstate);
    head.add_outer(dstate, -token.beta, token.k, token.du);
    dlog_decays[t] = inner(dstate, token.before);
    const double decay = std::exp(token.log_decay);
    for (double& element : dstate) element *= decay;

    // The state's gradient is written by later tokens as the state is by earlier ones.
    const double beta_squared = square(token.beta);
    const double dout_size = mean_square(token.dout);
    token.dv_size =
        beta_squared * (mean_square(token.du) + token.dstate_size + head.overlap(token.q, token.k) * dout_size);
    const double du_size = head.decayed_sum(t, true, [&](const Token& later) {
      return head.overlap(token.k, later.q) * mean_square(later.dout) + head.overlap(token.k, later.k) * later.dv_size;
    });
    const double dstate_size = head.decayed_sum(
        t, true, [&](const Token& later) { return 2 * (mean_square(later.dout) / keys + later.dv_size) / keys; });
    const double state_size = head.written_size(t);
    const double residual_size = mean_square(token.v) + head.read_size(token.k, t);

    for (int64_t j = 0; j < head.values; ++j) {
      out.dv.set(row, index * head.values + j, token.beta * token.du[j],
                 head.slack(beta_squared * (du_size + square(token.du[j]))));
    }
    add_through_norm(head, token.q, 1 / std::sqrt(keys), token.q_norm, dq, values * state_size * dout_size, out.dq,
                     row);
    add_through_norm(head, token.k, 1, token.k_norm, dk,
                     values * (dstate_size * token.write_size + state_size * token.dv_size +
                               beta_squared * (token.dstate_size * residual_size + token.state_size * du_size)),
                     out.dk, row);
    const double dbeta = inner(token.du, token.residual);
    const double dbeta_size = values * (du_size * (mean_square(token.v) + mean_square(token.residual)) +
                                        mean_square(token.du) * residual_size);
    const double slope = token.beta * (1 - token.beta);
    // 1 - beta cancels, so its error is absolute.
    out.db.set(row, index, dbeta * slope,
               head.slack(square(slope) * (dbeta_size + square(dbeta))) + kFormulaError * token.beta * std::abs(dbeta));
    token_sizes[t] = values * (head.read_size(token.q, t) * dout_size + beta_squared * du_size * mean_square(token.v));
  }

  // Chunked forms get a decay's gradient as a running sum of out . dout - v . dv over the chunk, in which all but the
  // terms that the decay affects cancel. A chunk's tokens share these errors, so they add up in full.
  for (int64_t t = 0; t < length; ++t) {
    const Token& token = head.tokens[t];
    const auto terms = [&](int64_t first) {
      return std::accumulate(token_sizes.begin() + std::max<int64_t>(first, 0),
                             token_sizes.begin() + std::min(length, first + kLongestChunk), 0.0);
    };
    const double slack = head.slack(std::max(terms(t), terms(t + 1 - kLongestChunk)) + square(dlog_decays[t]));
    out.da.set(first_row + t, index, dlog_decays[t] * token.decay_slope, slack * -token.decay_slope);
    out.ddt_bias.value[0][index] += dlog_decays[t] * token.decay_slope;
    out.ddt_bias.slack[0][index] += slack * -token.decay_slope;
    out.da_log.value[0][index] += dlog_decays[t] * token.log_decay;
    out.da_log.slack[0][index] += slack * -token.log_decay;
  }
}

}  // namespace

Outcomes twin(const kernel::CausalConv& call, const Reader& read) {
  const Convolution conv(call, read);
  const int64_t channels = call.x.cols;
  Outcomes outcomes;
  Outcome y("y", call.y);
  for (const Sequence& sequence : sequences_of(call.sequences, (conv.taps - 1) * channels, read, outcomes)) {
    for (int64_t token = 0; token < sequence.length; ++token) {
      for (int64_t col = 0; col < channels; ++col) {
        const auto [sum, slack] = conv.sum(sequence, token, col);
        const double value = call.silu ? sum * sigmoid(sum) : sum;
        y.set(sequence.first + token, col, value,
              call.silu ? kSteepestSilu * slack + exp_error(sum) * std::abs(value) : slack);
      }
    }
    if (!sequence.target) continue;
    Outcome& state = outcomes.emplace_back("state", sequence.target);
    for (int64_t i = 0; i < sequence.target.cols; ++i) {
      state.set(0, i, conv.input(sequence, sequence.length - (conv.taps - 1) + i / channels, i % channels));
    }
  }
  outcomes.push_back(std::move(y));
  return outcomes;
}

Outcomes twin(const kernel::CausalConvBackward& call, const Reader& read) {
  const Convolution conv(call.forward, read);
  const Matrix dy = read(call.dy);
  Outcomes outcomes = {Outcome("dx", call.dx)};
  if (call.dweight) outcomes.push_back(added_to("dweight", call.dweight, dy.rows, read));
  if (call.dbias) outcomes.push_back(added_to("dbias", call.dbias, dy.rows, read));
  for (const Sequence& sequence : sequences_of(call.forward.sequences, (conv.taps - 1) * dy.cols, read, outcomes)) {
    for (int64_t token = 0; token < sequence.length; ++token) {
      for (int64_t col = 0; col < dy.cols; ++col) {
        const auto [sum, sum_slack] = conv.sum(sequence, token, col);
        const double gradient = dy[sequence.first + token][col];
        const double dsum = call.forward.silu ? gradient * silu_slope(sum) : gradient;
        // The second derivative of silu is at most 1/2.
        const double slack = call.forward.silu ? std::abs(gradient) * (sum_slack / 2 + silu_slope_slack(sum)) : 0;
        if (call.dbias) {
          outcomes[2].value[0][col] += dsum;
          outcomes[2].slack[0][col] += slack + sum_error(dy.rows) * std::abs(dsum);
        }
        for (int64_t tap = std::max<int64_t>(0, conv.taps - 1 - token); tap < conv.taps; ++tap) {
          const int64_t row = sequence.first + token - (conv.taps - 1) + tap;
          const int64_t index = col * conv.taps + tap;
          outcomes[0].value[row][col] += dsum * conv.weight[index];
          outcomes[0].slack[row][col] += (slack + sum_error(conv.taps) * std::abs(dsum)) * std::abs(conv.weight[index]);
          if (!call.dweight) continue;
          outcomes[1].value[0][index] += dsum * conv.x[row][col];
          outcomes[1].slack[0][index] += (slack + sum_error(dy.rows) * std::abs(dsum)) * std::abs(conv.x[row][col]);
        }
      }
    }
  }
  return outcomes;
}

Outcomes twin(const kernel::GatedDelta& call, const Reader& read) {
  const DeltaHead::Inputs inputs(call, read);
  Outcomes outcomes;
  Outcome out("out", call.out);
  for (const Sequence& sequence : sequences_of(call.sequences, call.key_dim * call.v.cols, read, outcomes)) {
    Outcome state("state", sequence.target);
    for (int64_t index = 0; index < call.value_heads(); ++index) {
      const DeltaHead head(call, inputs, sequence, index, /*keep_states=*/false);
      for (int64_t t = 0; t < sequence.length; ++t) {
        const DeltaHead::Token& token = head.tokens[t];
        const double size = head.read_size(token.q, t);
        for (int64_t j = 0; j < head.values; ++j) {
          out.set(sequence.first + t, index * head.values + j, token.out[j], head.slack(size + square(token.out[j])));
        }
      }
      const double written = head.written_size(sequence.length - 1);
      const double decay = head.decay_from_start(sequence.length - 1);
      for (int64_t i = 0; sequence.target && i < std::ssize(head.state); ++i) {
        const double kept = decay * head.start[i];
        state.set(0, index * std::ssize(head.state) + i, head.state[i],
                  head.slack(written + square(head.state[i] - kept)) + head.start_slack(kept));
      }
    }
    if (sequence.target) outcomes.push_back(std::move(state));
  }
  outcomes.push_back(std::move(out));
  return outcomes;
}

Outcomes twin(const kernel::GatedDeltaBackward& call, const Reader& read) {
  const kernel::GatedDelta& forward = call.forward;
  const DeltaHead::Inputs inputs(forward, read);
  const Matrix dout = read(call.dout);
  const auto total = [&](const char* name, const Tensor& tensor) {
    return tensor ? added_to(name, tensor, dout.rows, read) : Outcome(name, forward.a_log);
  };
  DeltaGradients out = {{"dq", call.dq},
                        {"dk", call.dk},
                        {"dv", call.dv},
                        {"db", call.db},
                        {"da", call.da},
                        total("da_log", call.da_log),
                        total("ddt_bias", call.ddt_bias)};
  Outcomes outcomes;
  for (const Sequence& sequence : sequences_of(forward.sequences, forward.key_dim * dout.cols, read, outcomes)) {
    for (int64_t index = 0; index < forward.value_heads(); ++index) {
      DeltaHead head(forward, inputs, sequence, index, /*keep_states=*/true);
      add_gradients(head, sequence.first, index, dout, out);
    }
  }
  outcomes = {out.dq, out.dk, out.dv, out.db, out.da};
  if (call.da_log) outcomes.insert(outcomes.end(), {out.da_log, out.ddt_bias});
  return outcomes;
}

}  // namespace ferrule::testing
