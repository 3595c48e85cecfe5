// Mamba-2's kernels token by token, as backend/kernels/recurrent.h and norm.h define them.
#include <numeric>

#include "backend/recurrent_sequences.h"

namespace ferrule::testing {
namespace {

using namespace recurrent;

// Slack for the scan must cover every chunked form, so it does not follow any one order of operations.
//
// Unrolled, each result is a sum of products of inputs and decays. A chunked form rounds their factors to the call's
// type at most kRoundings times: a weighted input, the state, its gradient, and the decayed products of b and c. The
// errors are independent, so they add up as a random walk. A result's `size`, the sum of its terms' squares, is what
// the same recurrence gives for squared inputs and decays.
constexpr double kRoundings = 4;

struct Sized {
  double value = 0;
  double size = 0;

  static Sized of(double exact) { return {exact, exact * exact}; }
  Sized operator*(const Sized& other) const { return {value * other.value, size * other.size}; }
  Sized operator+(const Sized& other) const { return {value + other.value, size + other.size}; }
  void operator+=(const Sized& other) { *this = *this + other; }
};

using State = std::vector<Sized>;

struct ScanInputs {
  ScanInputs(const kernel::SelectiveScan& call, const Reader& read)
      : x(read(call.x)),
        b(read(call.b)),
        c(read(call.c)),
        dt(read(call.dt)),
        a_log(read(call.a_log)),
        dt_bias(read(call.dt_bias)),
        skip(read(call.skip)) {}

  Matrix x, b, c, dt, a_log, dt_bias, skip;
};

// One head of one sequence.
struct ScanHead {
  ScanHead(const kernel::SelectiveScan& call, const ScanInputs& in, const Sequence& sequence, int64_t head)
      : in(in),
        head(head),
        first_row(sequence.first),
        keys(call.state_dim),
        width(call.head_dim()),
        key_col(head / (call.heads() / call.groups()) * keys),
        rate(-std::exp(in.a_log[0][head])),
        skip(Sized::of(in.skip[0][head])) {
    for (int64_t t = 0; t < sequence.length; ++t) log_decays.push_back(rate * step(t));
    // A step of one token has no chunks to round.
    const DType operands = call.sequences.max_queries == 1 && call.sequences.states ? DType::F32 : call.x.dtype;
    float_error = 4 * sum_error(keys + width) + decay_error(log_decays);
    error = kWalkFactor * std::sqrt(kRoundings) * roundoff(operands) + float_error;
    // Near zero, rounding errs as it does for a number of this size. Decays below 2^-40 may count as that, or as 0.
    tiny = {0, square(std::max(underflow(operands), 0x1p-40) / roundoff(operands))};
  }

  double step_input(int64_t t) const { return in.dt[first_row + t][head] + in.dt_bias[0][head]; }
  double step(int64_t t) const { return std::log1p(std::exp(step_input(t))); }
  Sized decay(int64_t t) const { return Sized::of(std::exp(log_decays[t])); }
  Sized x(int64_t t, int64_t j) const { return Sized::of(in.x[first_row + t][head * width + j]); }
  Sized b(int64_t t, int64_t i) const { return Sized::of(in.b[first_row + t][key_col + i]); }
  Sized c(int64_t t, int64_t i) const { return Sized::of(in.c[first_row + t][key_col + i]); }
  State written(int64_t t) const {
    State u;
    for (int64_t j = 0; j < width; ++j) u.push_back(Sized::of(step(t)) * x(t, j) + tiny);
    return u;
  }

  // Moves the state past token t, and returns its output.
  State advance(State& state, int64_t t) const {
    const Sized factor = decay(t);
    const State u = written(t);
    State out;
    for (int64_t j = 0; j < width; ++j) out.push_back(skip * x(t, j));
    for (int64_t i = 0; i < keys; ++i) {
      for (int64_t j = 0; j < width; ++j) {
        Sized& element = state[i * width + j];
        element = factor * element + b(t, i) * u[j] + tiny;
        out[j] += c(t, i) * element;
      }
    }
    return out;
  }

  double slack(const Sized& result) const { return error * std::sqrt(result.size + square(result.value) + tiny.size); }

  const ScanInputs& in;
  int64_t head, first_row, keys, width, key_col;
  double rate;
  Sized skip;
  Vector log_decays;
  double float_error = 0;
  double error = 0;
  Sized tiny;
};

struct ScanGradients {
  Outcome dx, db, dc, ddt, da_log, ddt_bias, dskip;
};

void add(Outcome& outcome, int64_t row, int64_t col, double value, double slack) {
  outcome.value[row][col] += value;
  outcome.slack[row][col] += slack;
}

void add_gradients(const ScanHead& head, const Matrix& douts, ScanGradients& out) {
  const int64_t length = std::ssize(head.log_decays);
  const int64_t width = head.width;
  const auto dout = [&](int64_t t, int64_t j) { return Sized::of(douts[head.first_row + t][head.head * width + j]); };
  std::vector<State> states = {State(head.keys * width)};  // before each token, and after the last
  Vector reaching(length);                                 // the size of all terms that reach a token
  for (int64_t t = 0; t < length; ++t) {
    states.push_back(states.back());
    const State result = head.advance(states.back(), t);
    for (int64_t j = 0; j < width; ++j) reaching[t] += (result[j] * dout(t, j)).size;
  }
  State dstate(states[0].size());
  for (int64_t t = length - 1; t >= 0; --t) {
    const int64_t row = head.first_row + t;
    const Sized decay = head.decay(t);
    const State u = head.written(t);
    State du(width);
    Sized dlog_decay;
    for (int64_t i = 0; i < head.keys; ++i) {
      Sized db;
      Sized dc;
      for (int64_t j = 0; j < width; ++j) {
        Sized& element = dstate[i * width + j];
        element += head.c(t, i) * (dout(t, j) + head.tiny) + head.tiny;
        dc += states[t + 1][i * width + j] * dout(t, j);
        db += element * u[j];
        du[j] += element * head.b(t, i);
        element = element * decay;
        dlog_decay += element * states[t][i * width + j];
      }
      add(out.db, row, head.key_col + i, db.value, head.slack(db));
      add(out.dc, row, head.key_col + i, dc.value, head.slack(dc));
    }
    Sized dstep;
    for (int64_t j = 0; j < width; ++j) {
      const Sized dx = (Sized::of(head.step(t)) + head.tiny) * du[j] + head.skip * dout(t, j);
      out.dx.set(row, head.head * width + j, dx.value, head.slack(dx));
      dstep += head.x(t, j) * du[j];
      const double term = head.x(t, j).value * dout(t, j).value;
      add(out.dskip, 0, head.head, term, sum_error(douts.rows * width) * std::abs(term));
    }
    // A chunked form may get this gradient as a float32 sum over its chunk, in which the other terms cancel.
    const double nearby =
        std::accumulate(reaching.begin() + t, reaching.begin() + std::min(length, t + kLongestChunk), 0.0);
    const double dlog_slack = head.slack(dlog_decay) + head.float_error * std::sqrt(nearby);
    const double slope = sigmoid(head.step_input(t));
    const double ddt = (dstep.value + head.rate * dlog_decay.value) * slope;
    const double slack =
        (head.slack(dstep) - head.rate * dlog_slack) * slope + exp_error(head.step_input(t)) * std::abs(ddt);
    out.ddt.set(row, head.head, ddt, slack);
    add(out.ddt_bias, 0, head.head, ddt, slack);
    add(out.da_log, 0, head.head, dlog_decay.value * head.log_decays[t], dlog_slack * -head.log_decays[t]);
  }
}

// One group of one row of GatedGroupNorm.
struct NormGroup {
  NormGroup(const kernel::GatedGroupNorm& call, const double* x, const double* gates) {
    double squares = 0;
    double steepest = 0;
    for (int64_t i = 0; i < call.group_size; ++i) {
      normed.push_back(x[i] * gates[i] * sigmoid(gates[i]));
      squares += square(normed.back());
      steepest = std::max(steepest, std::abs(gates[i]));
    }
    scale = 1 / std::sqrt(squares / static_cast<double>(call.group_size) + call.eps);
    for (double& value : normed) value *= scale;
    error = sum_error(call.group_size) + 2 * exp_error(steepest);
  }

  Vector normed;
  double scale = 0;
  double error = 0;  // relative, of each normed value
};

}  // namespace

Outcomes twin(const kernel::SelectiveScan& call, const Reader& read) {
  const ScanInputs inputs(call, read);
  Outcomes outcomes;
  Outcome out("out", call.out);
  for (const Sequence& sequence : sequences_of(call.sequences, call.state_dim * call.x.cols, read, outcomes)) {
    Outcome target("state", sequence.target);
    for (int64_t index = 0; index < call.heads(); ++index) {
      const ScanHead head(call, inputs, sequence, index);
      const int64_t size = head.keys * head.width;
      const double* start = &sequence.state[index * size];
      State state(size);
      std::transform(start, start + size, state.begin(), Sized::of);
      for (int64_t t = 0; t < sequence.length; ++t) {
        const State result = head.advance(state, t);
        for (int64_t j = 0; j < head.width; ++j)
          out.set(sequence.first + t, index * head.width + j, result[j].value, head.slack(result[j]));
      }
      // The state that the sequence came with stays float32, and only decays.
      const double decay = std::exp(std::accumulate(head.log_decays.begin(), head.log_decays.end(), 0.0));
      for (int64_t i = 0; sequence.target && i < size; ++i) {
        const double kept = decay * start[i];
        const Sized written = {state[i].value - kept, std::max(state[i].size - square(kept), 0.0)};
        target.set(0, index * size + i, state[i].value, head.slack(written) + head.float_error * std::abs(kept));
      }
    }
    if (sequence.target) outcomes.push_back(std::move(target));
  }
  outcomes.push_back(std::move(out));
  return outcomes;
}

Outcomes twin(const kernel::SelectiveScanBackward& call, const Reader& read) {
  const kernel::SelectiveScan& forward = call.forward;
  const ScanInputs inputs(forward, read);
  const Matrix dout = read(call.dout);
  const auto total = [&](const char* name, const Tensor& tensor) {
    return tensor ? added_to(name, tensor, dout.rows, read) : Outcome(name, forward.a_log);
  };
  ScanGradients out = {{"dx", call.dx},
                       {"db", call.db},
                       {"dc", call.dc},
                       {"ddt", call.ddt},
                       total("da_log", call.da_log),
                       total("ddt_bias", call.ddt_bias),
                       total("dskip", call.dskip)};
  Outcomes outcomes;
  for (const Sequence& sequence : sequences_of(forward.sequences, 0, read, outcomes)) {
    for (int64_t index = 0; index < forward.heads(); ++index)
      add_gradients(ScanHead(forward, inputs, sequence, index), dout, out);
  }
  outcomes = {out.dx, out.db, out.dc, out.ddt};
  if (call.da_log) outcomes.insert(outcomes.end(), {out.da_log, out.ddt_bias, out.dskip});
  return outcomes;
}

Outcomes twin(const kernel::GatedGroupNorm& call, const Reader& read) {
  const Matrix x = read(call.x);
  const Matrix gates = read(call.gate);
  const Matrix weight = read(call.weight);
  Outcome y("y", call.y);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t first = 0; first < x.cols; first += call.group_size) {
      const NormGroup group(call, x[row] + first, gates[row] + first);
      for (int64_t i = 0; i < call.group_size; ++i) {
        const double value = weight[0][first + i] * group.normed[i];
        y.set(row, first + i, value, group.error * std::abs(value));
      }
    }
  }
  return {y};
}

Outcomes twin(const kernel::GatedGroupNormBackward& call, const Reader& read) {
  const Matrix x = read(call.forward.x);
  const Matrix gates = read(call.forward.gate);
  const Matrix weight = read(call.forward.weight);
  const Matrix dy = read(call.dy);
  const int64_t size = call.forward.group_size;
  Outcomes outcomes = {Outcome("dx", call.dx), Outcome("dgate", call.dgate)};
  if (call.dweight) outcomes.push_back(added_to("dweight", call.dweight, x.rows, read));
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t first = 0; first < x.cols; first += size) {
      const NormGroup group(call.forward, x[row] + first, gates[row] + first);
      double mean = 0;
      double mean_magnitude = 0;
      for (int64_t i = 0; i < size; ++i) {
        const double term = dy[row][first + i] * weight[0][first + i] * group.normed[i] / static_cast<double>(size);
        mean += term;
        mean_magnitude += std::abs(term);
      }
      for (int64_t col = first; col < first + size; ++col) {
        const double normed = group.normed[col - first];
        const double gate = gates[row][col];
        const double direct = dy[row][col] * weight[0][col];
        const double dgated = group.scale * (direct - normed * mean);
        const double slack = 3 * group.error * group.scale * (std::abs(direct) + std::abs(normed) * mean_magnitude);
        outcomes[0].set(row, col, dgated * gate * sigmoid(gate), slack * std::abs(gate) * sigmoid(gate));
        outcomes[1].set(
            row, col, dgated * x[row][col] * silu_slope(gate),
            std::abs(x[row][col]) * (slack * std::abs(silu_slope(gate)) + std::abs(dgated) * silu_slope_slack(gate)));
        const double term = dy[row][col] * normed;
        if (call.dweight) add(outcomes[2], 0, col, term, (group.error + sum_error(x.rows)) * std::abs(term));
      }
    }
  }
  return outcomes;
}

}  // namespace ferrule::testing
