#include <algorithm>
#include <numeric>

#include "backend/estimates.h"
#include "backend/finite_differences.h"
#include "backend/rig.h"
#include "core/error.h"

namespace ferrule::testing {
namespace {

using kernel::kCacheBlockTokens;

int64_t first_visible(int64_t position, int64_t window) {
  return window == 0 ? 0 : std::max<int64_t>(0, position + 1 - window);
}

int64_t key_column(const kernel::AttentionInputs& in, int64_t head) {
  return head / (in.q.cols / in.k.cols) * in.head_dim;
}

Matrix sinks_of(const kernel::AttentionInputs& in, const Reader& read) {
  return in.sinks ? read(in.sinks) : Matrix(0, 0);
}

// One query head's attention over the given rows of keys and values, which a device may hold with a relative error.
// Returns the log of its divisor.
Estimate attend(const kernel::AttentionInputs& in, const Matrix& q, const Matrix& k, const Matrix& v,
                const Matrix& sinks, int64_t token, int64_t head, const std::vector<int64_t>& rows, Outcome& out,
                double error = 0) {
  const int64_t size = in.head_dim;
  std::vector<Estimate> products;
  for (const int64_t row : rows)
    products.push_back(dot(q[token] + head * size, k[row] + key_column(in, head), size, error));
  if (in.sinks) products.push_back({sinks[0][head] / in.scale, 0});
  const SoftmaxEstimate softmax(products, in.scale, in.q.dtype, error);
  for (size_t i = 0; i < rows.size(); ++i) {
    add_scaled(out, token, head * size, softmax.shares[i], v[rows[i]] + key_column(in, head), size);
  }
  return softmax.log_divisor;
}

std::vector<int64_t> visible_rows(int64_t token, double position, int64_t window) {
  const auto last = static_cast<int64_t>(position);
  std::vector<int64_t> rows(last + 1 - first_visible(last, window));
  std::iota(rows.begin(), rows.end(), token + 1 - std::ssize(rows));
  return rows;
}

constexpr double kLargestCode = 127;

double scale_of(const double* head, int64_t size) {
  double peak = 0;
  for (int64_t i = 0; i < size; ++i) peak = std::max(peak, std::abs(head[i]));
  return peak / kLargestCode;
}

// The keys and values that attention sees in a cache.
class PlainCache {
 public:
  PlainCache(const kernel::PagedAttention& call, const Reader& read)
      : halves{Matrix(call.cache.rows, call.in.k.cols), Matrix(call.cache.rows, call.in.k.cols)},
        cache_(call.cache),
        width_(2 * call.in.k.cols),
        size_(call.in.head_dim) {
    const Matrix stored = read(cache_);
    for (int64_t row = 0; row < stored.rows; ++row) {
      for (int64_t col = 0; col < width_; ++col) at(row, col) = stored[row][col];
      for (int64_t col = 0; is_quantized() && col < width_; ++col) {
        at(row, col) = double{record_at<float>(stored, row, scale_col(col))} * record_at<int8_t>(stored, row, col);
      }
    }
  }

  bool is_quantized() const { return cache_.dtype == DType::U8; }

  // Takes a token's [k | v], and adds what its row must then hold.
  void store(int64_t row, const std::vector<double>& values, Outcomes& outcomes) {
    const Tensor stored = cache_.row_range(row, 1);
    Outcome elements("a cache row", stored.col_range(0, width_));
    for (int64_t col = 0; col < width_; ++col) at(row, col) = elements.value[0][col] = values[col];
    if (is_quantized()) {
      Outcome scales("its scales", {stored.address(0, scale_col(0)), DType::F32, 1, width_ / size_, width_ / size_});
      for (int64_t col = 0; col < width_; ++col) {
        const double scale = scale_of(&values[col - col % size_], size_);
        const double code = scale == 0 ? 0 : std::round(values[col] / scale);
        scales.set(0, col / size_, scale, kFormulaError * scale);
        elements.set(0, col, code < 0 ? code + 256 : std::abs(code));
        at(row, col) = code * scale;
      }
      outcomes.push_back(scales);
    }
    outcomes.push_back(elements);
    outcomes.push_back(anything_in(stored));
  }

  std::array<Matrix, 2> halves;

 private:
  double& at(int64_t row, int64_t col) { return halves[2 * col / width_][row][col % (width_ / 2)]; }
  int64_t scale_col(int64_t col) const { return round_up<int64_t>(width_, 4) + 4 * (col / size_); }

  Tensor cache_;
  int64_t width_;
  int64_t size_;
};

}  // namespace

Outcomes twin(const kernel::Attention& call, const Reader& read) {
  const Matrix q = read(call.in.q);
  const Matrix k = read(call.in.k);
  const Matrix v = read(call.in.v);
  const Matrix sinks = sinks_of(call.in, read);
  const Matrix positions = read(call.in.positions);
  Outcome out("out", call.out);
  Outcome log_sum_exp("log_sum_exp", call.log_sum_exp);
  for (int64_t head = 0; head < q.cols / call.in.head_dim; ++head) {
    for (int64_t token = 0; token < q.rows; ++token) {
      const auto rows = visible_rows(token, positions[0][token], call.in.window);
      const Estimate divisor = attend(call.in, q, k, v, sinks, token, head, rows, out);
      log_sum_exp.set(head, token, divisor.value, divisor.slack);
    }
  }
  return {log_sum_exp, out};
}

// It starts from the forward call's stored results, as the devices do.
Outcomes twin(const kernel::AttentionBackward& call, const Reader& read) {
  const kernel::AttentionInputs& in = call.forward.in;
  const Matrix q = read(in.q);
  const Matrix k = read(in.k);
  const Matrix v = read(in.v);
  const Matrix positions = read(in.positions);
  const Matrix out = read(call.forward.out);
  const Matrix log_sum_exp = read(call.forward.log_sum_exp);
  const Matrix dout = read(call.dout);
  const int64_t size = in.head_dim;
  Outcome dq("dq", call.dq);
  Outcome dk("dk", call.dk);
  Outcome dv("dv", call.dv);
  const Matrix sinks = sinks_of(in, read);
  Outcomes outcomes;
  if (call.dsinks) outcomes.push_back(added_to("dsinks", call.dsinks, q.rows, read));
  for (int64_t head = 0; head < q.cols / size; ++head) {
    const int64_t q_col = head * size;
    const int64_t k_col = key_column(in, head);
    for (int64_t token = 0; token < q.rows; ++token) {
      const Estimate mean = dot(dout[token] + q_col, out[token] + q_col, size);
      const double divisor = log_sum_exp[head][token];
      if (call.dsinks) {
        const double share = std::exp(sinks[0][head] - divisor);
        const double error = exp_error(sinks[0][head]) + exp_error(divisor) + sum_error(q.rows);
        outcomes[0].value[0][head] -= share * mean.value;
        outcomes[0].slack[0][head] += share * (mean.slack + error * std::abs(mean.value));
      }
      for (const int64_t row : visible_rows(token, positions[0][token], in.window)) {
        const ScoreGradient gradient(dot(q[token] + q_col, k[row] + k_col, size), in.scale, divisor,
                                     dot(dout[token] + q_col, v[row] + k_col, size), mean, in.q.dtype, q.rows);
        add_scaled(dv, row, k_col, gradient.share, dout[token] + q_col, size);
        add_scaled(dq, token, q_col, gradient.dscore, k[row] + k_col, size);
        add_scaled(dk, row, k_col, gradient.dscore, q[token] + q_col, size);
      }
    }
  }
  outcomes.insert(outcomes.end(), {dq, dk, dv});
  return outcomes;
}

Outcomes twin(const kernel::PagedAttention& call, const Reader& read) {
  const kernel::AttentionInputs& in = call.in;
  const Matrix q = read(in.q);
  const Matrix positions = read(in.positions);
  const Matrix offsets = read(call.offsets);
  const Matrix blocks = read(call.block_table);
  const Matrix k = read(in.k);
  const Matrix v = read(in.v);
  const Matrix sinks = sinks_of(in, read);
  PlainCache cache(call, read);
  const double error = cache.is_quantized() ? roundoff(in.q.dtype) + kFormulaError : 0;
  Outcomes outcomes;
  Outcome out("out", call.out);
  for (int64_t sequence = 0; sequence < blocks.rows; ++sequence) {
    const auto cache_row = [&](int64_t position) {
      return static_cast<int64_t>(blocks[sequence][position / kCacheBlockTokens]) * kCacheBlockTokens +
             position % kCacheBlockTokens;
    };
    const auto end = static_cast<int64_t>(offsets[0][sequence + 1]);
    for (auto token = static_cast<int64_t>(offsets[0][sequence]); token < end; ++token) {
      const auto position = static_cast<int64_t>(positions[0][token]);
      std::vector<double> fresh(k[token], k[token + 1]);
      fresh.insert(fresh.end(), v[token], v[token + 1]);
      cache.store(cache_row(position), fresh, outcomes);
      std::vector<int64_t> rows;
      for (int64_t seen = first_visible(position, in.window); seen <= position; ++seen) rows.push_back(cache_row(seen));
      for (int64_t head = 0; head < q.cols / in.head_dim; ++head) {
        attend(in, q, cache.halves[0], cache.halves[1], sinks, token, head, rows, out, error);
      }
    }
  }
  outcomes.push_back(out);
  return outcomes;
}

namespace {

struct Heads {
  int64_t queries;
  int64_t keys;
  int64_t size;
  int64_t window = 0;
  Layout layout = Layout::Dense;
  bool sinks = false;

  int64_t joined_cols() const { return (queries + 2 * keys) * size; }
  Tensor q(const Tensor& qkv) const { return qkv.col_range(0, queries * size); }
  Tensor k(const Tensor& qkv) const { return qkv.col_range(queries * size, keys * size); }
  Tensor v(const Tensor& qkv) const { return qkv.col_range((queries + keys) * size, keys * size); }

  // Scores spread by 2, so that a few keys matter much and an error in any of them shows.
  kernel::AttentionInputs inputs(const Tensor& qkv, const Tensor& positions, const Tensor& sink_scores = {}) const {
    return {q(qkv), k(qkv), v(qkv), positions, size, 2 / std::sqrt(static_cast<float>(size)), window, sink_scores};
  }
  std::string describe() const {
    return format_text("{}/{} heads of {}, window {}, sinks: {}", queries, keys, size, window, sinks);
  }
};

// So widely spread that some sinks take most of their softmax, and some almost nothing.
constexpr double kSinkDeviation = 4;

std::vector<int32_t> packed_positions(const std::vector<int32_t>& lengths) {
  std::vector<int32_t> positions;
  for (const int32_t length : lengths) {
    for (int32_t position = 0; position < length; ++position) positions.push_back(position);
  }
  return positions;
}

TEST_P(KernelTest, AttentionForwardAndBackward) {
  const std::vector<std::pair<Heads, std::vector<int32_t>>> cases = {
      {{1, 1, 1}, {1}},
      {{4, 2, 2, 0, Layout::Ragged}, {3, 1, 9}},
      {{3, 1, 7, 4, Layout::Ragged}, {70, 2}},
      {{2, 2, 16, 1}, {20}},
      {{2, 1, 64, 0, Layout::Ragged}, {67, 5}},
      {{3, 1, 64}, {1, 63, 64, 65, 1, 1, 200}},
      {{4, 2, 128, 0, Layout::Padded}, {129, 1, 17, 128}},
      {{2, 1, 128}, {3, 330, 1, 1, 1}},
      {{2, 2, 64, 100}, {300, 40}},
      {{2, 1, 128, 33, Layout::Padded}, {10, 200}},
      {{2, 1, 64}, std::vector<int32_t>(150, 1)},
      {{2, 1, 80}, {70}},
      {{2, 1, 256}, {5, 70}},
      {{4, 2, 256, 0, Layout::Padded}, {31, 1, 33, 140}},
      {{1, 1, 256, 45}, {3, 270}},
      {{3, 1, 136}, {17, 130}},
      {{1, 1, 8}, {1100, 30}},
      {{1, 1, 8, 600}, {7, 1100}},
      {{2, 1, 512}, {5, 150, 1}},
      {{8, 2, 512, 20, Layout::Padded}, {33, 2}},
      {{3, 1, 264, 70}, {140}},
      {{1, 1, 510, 0, Layout::Ragged}, {18, 3}},
      {{3, 1, 7, 4, Layout::Ragged, true}, {70, 2}},
      {{8, 1, 64, 128, Layout::Dense, true}, {1, 170}},
      {{4, 2, 128, 0, Layout::Padded, true}, {40, 1, 30}},
      {{2, 1, 256, 0, Layout::Dense, true}, {40}},
      {{2, 1, 512, 0, Layout::Dense, true}, {40}},
      {{2, 1, 8, 9, Layout::Dense, true}, {1100}},
  };
  for (const auto& [heads, lengths] : cases) {
    const std::vector<int32_t> positions = packed_positions(lengths);
    const int64_t tokens = std::ssize(positions);
    SCOPED_TRACE(format_text("{}, {} tokens", heads.describe(), tokens));
    start_case(heads.layout);
    const auto per_head = [&] { return heads.sinks ? random(1, heads.queries, kSinkDeviation, DType::F32) : Tensor(); };
    const kernel::Attention forward = {
        heads.inputs(random(tokens, heads.joined_cols()), integers(positions), per_head()),
        output(tokens, heads.queries * heads.size),
        output(1, heads.queries * tokens, DType::F32).reshaped(heads.queries, tokens)};
    check(forward);
    const Tensor dqkv = output(tokens, heads.joined_cols());
    check(kernel::AttentionBackward{forward, random(tokens, forward.out.cols), heads.q(dqkv), heads.k(dqkv),
                                    heads.v(dqkv), per_head()});
  }
}

TEST_P(KernelTest, AttentionTwinsMatchFiniteDifferences) {
  start_case(Layout::Dense);
  const kernel::Attention forward = {{random(5, 6), random(5, 3), random(5, 3), integers(packed_positions({4, 1})), 3,
                                      0.5F, 3, random(1, 2, 1, DType::F32)},
                                     output(5, 6),
                                     output(2, 5, DType::F32)};
  const kernel::AttentionBackward backward = {forward,      random(5, 6), output(5, 6),
                                              output(5, 3), output(5, 3), random(1, 2, 0, DType::F32)};
  const Outcomes results = twin(forward, [this](const Tensor& tensor) { return read(tensor); });
  const Reader with_exact_results = [&](const Tensor& tensor) {
    const auto result = std::ranges::find(results, tensor, &Outcome::tensor);
    return result == results.end() ? read(tensor) : result->value;
  };
  const kernel::AttentionInputs& in = forward.in;
  expect_twins_agree(backward, backward.dout,
                     {{in.q, backward.dq}, {in.k, backward.dk}, {in.v, backward.dv}, {in.sinks, backward.dsinks}},
                     with_exact_results);
}

// The exponential of the first sink overflows, and that of the second underflows. Both are frozen, as under LoRA.
TEST_P(KernelTest, AttentionWithExtremeSinks) {
  const Heads heads = {2, 1, 64};
  start_case(Layout::Dense);
  const Tensor sinks = output(1, 2, DType::F32);
  write(sinks, [](int64_t, int64_t head) { return head == 0 ? 120 : -120; });
  const kernel::Attention forward = {
      heads.inputs(random(20, heads.joined_cols()), integers(packed_positions({20})), sinks), output(20, 128),
      output(2, 20, DType::F32)};
  check(forward);
  const Tensor dqkv = output(20, heads.joined_cols());
  check(kernel::AttentionBackward{forward, random(20, 128), heads.q(dqkv), heads.k(dqkv), heads.v(dqkv)});
}

TEST_P(KernelTest, AttentionTakesItsSequencesFromDeviceMemory) {
  const Heads heads = {2, 1, 64};
  start_case(Layout::Dense);
  const Tensor positions = integers(packed_positions({100, 60}));
  const auto pack = [&](const std::vector<int32_t>& lengths) {
    write(positions, [values = packed_positions(lengths)](int64_t, int64_t token) { return values[token]; });
  };
  const kernel::Attention forward = {heads.inputs(random(160, heads.joined_cols()), positions), output(160, 128),
                                     output(2, 160, DType::F32)};
  check_again_after(forward, [&] { pack({5, 150, 1, 1, 3}); });
  const Tensor dqkv = output(160, heads.joined_cols());
  check_again_after(kernel::AttentionBackward{forward, random(160, 128), heads.q(dqkv), heads.k(dqkv), heads.v(dqkv)},
                    [&] {
                      pack({160});
                      check(forward);
                    });
}

TEST_P(KernelTest, AttentionWithScoresWhoseExponentialsOverflow) {
  const Heads heads = {2, 1, 64};
  start_case(Layout::Dense);
  const kernel::Attention forward = {heads.inputs(random(90, heads.joined_cols(), 6), integers(packed_positions({90}))),
                                     output(90, 128), output(2, 90, DType::F32)};
  check(forward);
  const Tensor dqkv = output(90, heads.joined_cols());
  check(kernel::AttentionBackward{forward, random(90, 128), heads.q(dqkv), heads.k(dqkv), heads.v(dqkv)});
}

struct PagedCase {
  Heads heads;
  std::vector<int32_t> cached;              // tokens that each sequence starts with
  std::vector<std::vector<int32_t>> steps;  // its new tokens in each call
  bool shared = false;                      // a second layer attends over the same keys and values
};

// Gives each sequence the blocks that it will need, out of order, and -1 past those. The last block stays free.
std::vector<int32_t> shuffled_blocks(const PagedCase& test, int64_t table_cols) {
  std::vector<int32_t> table(test.cached.size() * table_cols, -1);
  std::vector<size_t> slots;
  for (size_t sequence = 0; sequence < test.cached.size(); ++sequence) {
    int64_t length = test.cached[sequence];
    for (const auto& step : test.steps) length += step[sequence];
    for (int64_t i = 0; i < ceil_div(length, kCacheBlockTokens); ++i) slots.push_back(sequence * table_cols + i);
  }
  std::ranges::sort(slots, {}, [](size_t slot) { return random_bits(9, slot); });
  for (size_t block = 0; block < slots.size(); ++block) table[slots[block]] = static_cast<int32_t>(block);
  return table;
}

std::vector<PagedCase> paged_cases() {
  return {
      {{1, 1, 1}, {0}, {{1}, {1}}},
      {{4, 2, 2, 0, Layout::Ragged}, {0, 0, 62}, {{5, 0, 3}, {1, 1, 1}}},
      {{3, 1, 7, 5, Layout::Ragged}, {0, 130}, {{70, 2}, {1, 1}}},
      {{3, 1, 64}, {0}, {{100}, {28}, {1}, {70}}},
      {{4, 2, 128, 0, Layout::Padded}, {0, 63, 10, 200}, {{130, 1, 0, 17}, {1, 1, 1, 1}, {0, 1, 1, 0}}},
      {{4, 2, 128}, {1100}, {{1}, {9}}},
      {{9, 3, 64}, {1023, 0, 300}, {{1, 1, 1}, {1, 1, 1}}},
      {{2, 1, 128, 100}, {1030, 20}, {{1, 1}, {70, 100}, {1, 1}}},
      {{2, 2, 64, 64}, {2200}, {{1}, {3}}},
      {{16, 1, 64}, {150}, {{1}, {2}}},
      {{7, 1, 80}, {70}, {{20}, {1}}},
      {{2, 1, 256}, {70}, {{20}, {1}}},
      {{8, 1, 256, 0, Layout::Padded}, {0, 31, 330}, {{35, 1, 2}, {1, 1, 1}, {1, 0, 1}}},
      {{2, 2, 256, 70}, {260, 63}, {{1, 1}, {67, 3}, {1, 1}}},
      {{17, 1, 200}, {95}, {{1}, {9}}},
      {{1, 1, 8}, {700}, {{600}}},
      {{4, 2, 32},
       {5, 900, 0, 64, 31, 300, 17, 16, 127, 2, 1, 77, 200, 15, 63, 640, 33, 9},
       {std::vector<int32_t>(18, 1), {1, 1, 40, 1, 0, 1, 2, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 3}}},
      {{6, 3, 5, 40}, {3, 500, 39, 40, 41}, {{1, 1, 1, 1, 1}, {1, 30, 1, 0, 1}}},
      {{8, 1, 512}, {0, 15, 330}, {{19, 1, 2}, {1, 1, 1}, {1, 0, 1}}},
      {{4, 2, 512, 40, Layout::Padded}, {130}, {{1}, {70}, {1}}},
      {{17, 1, 264}, {47}, {{1}, {5}}},
      {{2, 1, 510, 0, Layout::Ragged}, {20}, {{3}, {1}}},
      {{3, 1, 7, 5, Layout::Ragged, true}, {0, 130}, {{9, 2}, {1, 1}}},
      {{16, 2, 64, 128, Layout::Dense, true}, {0, 200, 63}, {{1, 1, 1}, {20, 3, 0}, {1, 1, 1}}},
      {{8, 1, 64, 0, Layout::Padded, true}, {1100, 0}, {{1, 1}, {5, 2}}},
      {{2, 1, 256, 0, Layout::Dense, true}, {300}, {{1}, {3}}},
      {{2, 1, 512, 0, Layout::Dense, true}, {300, 0}, {{1, 1}, {3, 1}}},
      {{4, 2, 64, 70}, {0, 260}, {{66, 2}, {1, 1}}, true},
      {{4, 1, 512}, {70}, {{3}, {1}}, true},
  };
}

class PagedTest : public KernelTest {
 protected:
  void check_steps(const PagedCase& test, bool quantized) {
    constexpr int64_t kTableCols = 40;
    const Heads& heads = test.heads;
    SCOPED_TRACE(heads.describe());
    start_case(heads.layout);
    const std::vector<int32_t> table = shuffled_blocks(test, kTableCols);
    const Tensor block_table = integers(table, std::ssize(test.cached));
    const int64_t rows = (std::ranges::max(table) + 2) * kCacheBlockTokens;
    const int64_t width = 2 * heads.keys * heads.size;
    // Where nothing is stored, the scales of a quantized cache are NaN.
    const Tensor cache = quantized ? dense_output(rows, kernel::quantized_cache_cols(width, heads.size), DType::U8)
                                   : output(rows, width);
    std::vector<int32_t> lengths = test.cached;
    for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
      for (int64_t first = 0; first < lengths[sequence]; first += kCacheBlockTokens) {
        const int64_t block = table[sequence * kTableCols + first / kCacheBlockTokens];
        fill(cache.row_range(block * kCacheBlockTokens, std::min(kCacheBlockTokens, lengths[sequence] - first)), heads,
             block);
      }
    }
    for (const std::vector<int32_t>& step : test.steps) {
      std::vector<int32_t> positions;
      std::vector<int32_t> offsets = {0};
      for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
        // A block that lies wholly before the window may have been freed.
        for (int64_t i = 0; i < first_visible(lengths[sequence], heads.window) / kCacheBlockTokens; ++i) {
          write(cache.row_range(table[sequence * kTableCols + i] * kCacheBlockTokens, kCacheBlockTokens),
                [&](int64_t, int64_t) { return quantized ? 255 : std::nan(""); });
        }
        for (int32_t i = 0; i < step[sequence]; ++i) positions.push_back(lengths[sequence]++);
        offsets.push_back(static_cast<int32_t>(positions.size()));
      }
      const int64_t tokens = offsets.back();
      SCOPED_TRACE(format_text("{} tokens from position {}", tokens, positions.front()));
      const Tensor qkv = random(tokens, heads.joined_cols());
      if (quantized) avoid_ties(qkv, heads.size);
      if (quantized && tokens > 2) write(heads.k(qkv).row_range(1, 1), [](int64_t, int64_t) { return 0; });
      const Tensor sinks = heads.sinks ? random(1, heads.queries, kSinkDeviation, DType::F32) : Tensor();
      const kernel::PagedAttention call{heads.inputs(qkv, integers(positions), sinks),
                                        cache,
                                        integers(offsets),
                                        block_table,
                                        std::ranges::max(step),
                                        std::ranges::max(lengths),
                                        output(tokens, heads.queries * heads.size)};
      check(call);
      if (!test.shared) continue;
      kernel::PagedAttention second = call;
      second.in.q = random(tokens, call.out.cols);
      second.out = output(tokens, call.out.cols);
      check(second);
      check_as_list({call, second});
    }
  }

 private:
  void fill(const Tensor& rows, const Heads& heads, uint64_t key) {
    const auto uniform = [&](int64_t row, int64_t col) { return random_uniform(key, row * rows.cols + col); };
    if (rows.dtype != DType::U8)
      return write(rows, [&](int64_t row, int64_t col) { return 3.5 * (uniform(row, col) - 0.5); });
    write(rows, [&](int64_t row, int64_t col) {
      return static_cast<uint8_t>(static_cast<int>(255 * uniform(row, col)) - 127);
    });
    const Tensor scales = {rows.address(0, round_up<int64_t>(2 * heads.keys * heads.size, 4)), DType::F32, rows.rows,
                           2 * heads.keys, rows.stride / 4};
    write(scales, [&](int64_t row, int64_t col) { return (0.5 + 2 * uniform(row, col)) / kLargestCode; });
  }

  // A value halfway between two codes may get either.
  void avoid_ties(const Tensor& qkv, int64_t size) {
    const Matrix values = read(qkv);
    write(qkv, [&](int64_t row, int64_t col) {
      const double code = values[row][col] / scale_of(values[row] + col - col % size, size);
      return std::abs(code - std::round(code)) > 0.499 ? 0 : values[row][col];
    });
  }
};

INSTANTIATE_TEST_SUITE_P(On, PagedTest, ::testing::ValuesIn(platforms()), ::testing::PrintToStringParamName());

TEST_P(PagedTest, Attention) {
  for (const PagedCase& test : paged_cases()) check_steps(test, false);
}

TEST_P(PagedTest, AttentionOnAQuantizedCache) {
  for (const PagedCase& test : paged_cases()) check_steps(test, true);
}

TEST_P(KernelTest, DecodingTakesItsPositionFromDeviceMemory) {
  const Heads heads = {4, 2, 64};
  start_case(Layout::Dense);
  const Tensor position = integers({3});
  const kernel::PagedAttention call = {.in = heads.inputs(random(1, heads.joined_cols()), position),
                                       .cache = random(8 * kCacheBlockTokens, 256),
                                       .offsets = integers({0, 1}),
                                       .block_table = integers({5, 2, 7, 0, 1, 6, 3, 4}),
                                       .max_queries = 1,
                                       .max_context = 8 * kCacheBlockTokens,
                                       .out = output(1, 256)};
  check_again_after(call, [&] { write(position, 0, 0, 500); });
}

TEST_P(KernelTest, AttentionScratchGrowsWithSizes) {
  for (const Heads heads : {Heads{16, 8, 128}, Heads{3, 1, 10}}) {
    const auto forward = [&](int64_t tokens) {
      return kernel::Attention{heads.inputs(shape(tokens, heads.joined_cols()), shape(1, tokens, DType::I32)),
                               shape(tokens, heads.queries * heads.size), shape(heads.queries, tokens, DType::F32)};
    };
    expect_scratch_grows_with(10000, forward);
    expect_scratch_grows_with(10000, [&](int64_t tokens) {
      const kernel::Attention call = forward(tokens);
      return kernel::AttentionBackward{call, call.out, call.in.q, call.in.k, call.in.v};
    });
    const auto paged = [&](int64_t sequences, int64_t queries, int64_t context) {
      const kernel::Attention call = forward(sequences * queries);
      return kernel::PagedAttention{call.in,
                                    shape(1 << 20, 2 * call.in.k.cols),
                                    shape(1, sequences + 1, DType::I32),
                                    shape(sequences, ceil_div(context, kCacheBlockTokens), DType::I32),
                                    queries,
                                    context,
                                    call.out};
    };
    expect_scratch_grows_with(300, [&](int64_t sequences) { return paged(sequences, 1, 4096); });
    expect_scratch_grows_with(4096, [&](int64_t queries) { return paged(1, queries, 4096); });
    expect_scratch_grows_with(40000, [&](int64_t context) { return paged(2, 1, context); });
  }
}

}  // namespace
}  // namespace ferrule::testing
