#include <cstring>

#include "backend/cpu/kernels.h"
#include "backend/cpu/matmul/tiles.h"
#include "backend/cpu/sequences.h"
#include "backend/cpu/softmax.h"

// Each gradient is summed by one task, in a fixed order. As a rule a task takes one key head of a whole sequence, and
// gets dq, dk and dv from one pass over the scores. A sequence too long for that to keep all threads busy is shared
// out twice, by queries for dq and by keys for dk and dv, which costs seven products instead of five.
namespace ferrule::cpu {
namespace {

constexpr int64_t kBlockKeys = 240;
constexpr int64_t kBlockQueries = 120;
// Short strips waste little above the causal diagonal.
constexpr int64_t kStrip = 12;

// Ranges are of positions in the sequence that starts at first_row.
struct Part {
  int64_t first_row;
  Range queries;
  Range keys;
  bool gives_dq;
  bool gives_dk_dv;
};

// The longest sequence that one task takes whole: a thread's share of all tokens and key heads.
int64_t longest_whole(const kernel::AttentionInputs& in, int threads) {
  return std::min(in.q.rows, std::max(kBlockKeys, in.q.rows * Heads(in).keys / threads));
}

// The positions of the queries that see any of these keys.
Range queries_seeing(Range keys, Range queries, int64_t window) {
  return {std::max(queries.first, keys.first),
          window == 0 ? queries.end : std::min(queries.end, keys.end + window - 1)};
}

class Parts {
 public:
  // Only a sequence longer than a block is split, so there are never more parts than tokens.
  Parts(Carver& carver, const kernel::AttentionInputs& in) : parts_(carver.take<Part>(in.q.rows)) {}

  void add(int64_t first_row, int64_t length, const kernel::AttentionInputs& in, int threads) {
    const Range all = {0, length};
    if (length <= longest_whole(in, threads)) {
      parts_[size_++] = {first_row, all, all, true, true};
      return;
    }
    // The costly ones first: early keys and late queries.
    const int64_t blocks = ceil_div(length, kBlockKeys);
    for (int64_t block = 0; block < blocks; ++block) {
      const Range queries = share(length, blocks, blocks - 1 - block, kStrip);
      parts_[size_++] = {first_row, all, share(length, blocks, block, kStrip), false, true};
      parts_[size_++] = {first_row, queries, visible_keys(queries, in.window), true, false};
    }
  }

  int64_t size() const { return size_; }
  const Part& operator[](int64_t index) const { return parts_[index]; }

 private:
  Part* parts_;
  int64_t size_ = 0;
};

struct Buffers {
  Buffers(Carver& carver, const kernel::AttentionInputs& in, int threads) {
    const Heads heads(in);
    const int64_t size = padded(heads.size);
    const int64_t keys = padded(std::min(kBlockKeys, in.q.rows));
    const int64_t queries = std::min(kBlockQueries, in.q.rows);
    k_transposed = carver.take<float>(keys * size);
    v_transposed = carver.take<float>(keys * size);
    k = carver.take<float>(keys * size);
    right = carver.take<float>(queries * size);
    left = carver.take<float>(std::max(queries * keys, kStrip * size));
    scores = carver.take(DType::F32, kStrip, keys);
    dweights = carver.take(DType::F32, kStrip, keys);
    weights = carver.take(DType::F32, queries, keys);
    dscores = carver.take(DType::F32, queries, keys);
    dk = carver.take(DType::F32, keys, size);
    dv = carver.take(DType::F32, keys, size);
    dq = carver.take(DType::F32, longest_whole(in, threads) * heads.group, size);
  }

  float* k_transposed;
  float* v_transposed;
  float* k;
  float* right;
  float* left;
  Tensor scores;
  Tensor dweights;
  Tensor weights;
  Tensor dscores;
  Tensor dk;
  Tensor dv;
  Tensor dq;
};

// One key head of one part.
class Task {
 public:
  Task(const kernel::AttentionBackward& call, const Part& part, int64_t key_head, const Buffers& buffers)
      : call_(call),
        in_(call.forward.in),
        part_(part),
        heads_(in_),
        key_head_(key_head),
        pairs_(multiplies_pairs(in_.q.dtype)),
        buffers_(buffers) {
    if (pairs_) buffers_.weights.dtype = buffers_.dscores.dtype = DType::BF16;
  }

  void run() const {
    const int64_t length = part_.queries.size();
    if (part_.gives_dq) clear(buffers_.dq, length * heads_.group);
    const int64_t blocks = ceil_div(part_.keys.size(), kBlockKeys);
    for (int64_t block = 0; block < blocks; ++block) {
      const Range keys = share(part_.keys.size(), blocks, block, kStrip);
      pass_over_keys({part_.keys.first + keys.first, part_.keys.first + keys.end});
    }
    for (int64_t member = 0; part_.gives_dq && member < heads_.group; ++member) {
      finish(buffers_.dq.row_range(member * length, length), rows(call_.dq, query_head(member), part_.queries));
    }
  }

 private:
  static void clear(const Tensor& sums, int64_t rows) { std::memset(sums.data, 0, sums.row_range(0, rows).bytes()); }

  int64_t query_head(int64_t member) const { return key_head_ * heads_.group + member; }

  Tensor rows(const Tensor& tensor, int64_t head, Range positions) const {
    return heads_.of(tensor, head).row_range(part_.first_row + positions.first, positions.size());
  }

  Panels by_keys(float* data, Range keys) const { return {data, keys.size(), words_in(heads_.size, pairs_), pairs_}; }
  Panels by_features(float* data, Range depth) const {
    return {data, heads_.size, words_in(depth.size(), pairs_), pairs_};
  }

  void pass_over_keys(Range keys) const {
    pack_transposed(rows(in_.k, key_head_, keys), by_keys(buffers_.k_transposed, keys));
    pack_transposed(rows(in_.v, key_head_, keys), by_keys(buffers_.v_transposed, keys));
    if (part_.gives_dq) pack(rows(in_.k, key_head_, keys), by_features(buffers_.k, keys));
    clear(buffers_.dk, keys.size());
    clear(buffers_.dv, keys.size());
    const Range seeing = queries_seeing(keys, part_.queries, in_.window);
    for (int64_t first = seeing.first; first < seeing.end; first += kBlockQueries) {
      const Range queries = {first, std::min(seeing.end, first + kBlockQueries)};
      const int64_t seen = std::min(keys.end, queries.end) - keys.first;
      for (int64_t member = 0; member < heads_.group; ++member) {
        for (int64_t done = 0; done < queries.size(); done += kStrip) {
          pass_strip(member, {first + done, std::min(queries.end, first + done + kStrip)}, keys, done, seen);
        }
        if (!part_.gives_dk_dv) continue;
        add_to_keys(buffers_.weights, rows(call_.dout, query_head(member), queries), queries, keys, buffers_.dv);
        add_to_keys(buffers_.dscores, rows(in_.q, query_head(member), queries), queries, keys, buffers_.dk);
      }
    }
    if (!part_.gives_dk_dv) return;
    finish(buffers_.dk, rows(call_.dk, key_head_, keys));
    finish(buffers_.dv, rows(call_.dv, key_head_, keys));
  }

  // Fills `cols` columns of the weights and dscores from row `slot` on, and adds to dq.
  void pass_strip(int64_t member, Range queries, Range keys, int64_t slot, int64_t cols) const {
    const int64_t head = query_head(member);
    const auto strip = [&](const Tensor& tensor, int64_t row, int64_t width) {
      return tensor.row_range(row, queries.size()).col_range(0, width);
    };
    const int64_t seen = std::min(keys.end, queries.end) - keys.first;
    const Tensor scores = strip(buffers_.scores, 0, seen);
    const SoftmaxGradient gradient = {
        .dweights = strip(buffers_.dweights, 0, seen),
        .out = rows(call_.forward.out, head, queries),
        .dout = rows(call_.dout, head, queries),
        .log_sum_exp = call_.forward.log_sum_exp.as<float>(head) + part_.first_row + queries.first,
        .weights = strip(buffers_.weights, slot, padded(cols)),
        .dscores = strip(buffers_.dscores, slot, padded(cols))};
    const int64_t words = words_in(heads_.size, pairs_);
    const Range next = {queries.end, std::min(part_.queries.end, queries.end + kStrip)};
    Lookahead ahead;
    for (const Tensor& tensor : {in_.q, call_.dout, call_.forward.out}) ahead.add(rows(tensor, head, next));
    multiply(lines_of(rows(in_.q, head, queries), pairs_, buffers_.left), by_keys(buffers_.k_transposed, keys), words,
             scores, false, ahead);
    multiply(lines_of(gradient.dout, pairs_, buffers_.left), by_keys(buffers_.v_transposed, keys), words,
             gradient.dweights, false);
    softmax_backward({scores, queries.first, keys.first, in_.window, in_.scale}, gradient);
    if (!part_.gives_dq) return;
    const int64_t dq_row = member * part_.queries.size() + queries.first - part_.queries.first;
    multiply(lines_of(gradient.dscores, pairs_, nullptr), by_features(buffers_.k, keys), words_in(seen, pairs_),
             strip(buffers_.dq, dq_row, heads_.size), true);
  }

  // sums [keys, features] += factors' source, leaving out the queries that come before each strip of keys.
  void add_to_keys(const Tensor& factors, const Tensor& source, Range queries, Range keys, const Tensor& sums) const {
    const int64_t seen = std::min(keys.end, queries.end) - keys.first;
    const Lines left =
        lines_of_transposed(factors.row_range(0, queries.size()).col_range(0, padded(seen)), pairs_, buffers_.left);
    const Panels right = by_features(buffers_.right, queries);
    pack(source, right);
    for (int64_t key = 0; key < seen; key += kStrip) {
      const int64_t skipped = std::max<int64_t>(0, keys.first + key - queries.first) / (pairs_ ? 2 : 1);
      multiply(left.from(key, skipped), right.from_word(skipped), right.words - skipped,
               sums.row_range(key, std::min(kStrip, seen - key)).col_range(0, heads_.size), true);
    }
  }

  const kernel::AttentionBackward& call_;
  const kernel::AttentionInputs& in_;
  Part part_;
  Heads heads_;
  int64_t key_head_;
  bool pairs_;
  Buffers buffers_;
};

}  // namespace

size_t scratch_bytes(const kernel::AttentionBackward& call, int threads) {
  return bytes_of<Parts>(call.forward.in) + threads * bytes_of<Buffers>(call.forward.in, threads);
}

void run(const kernel::AttentionBackward& call, const Team& team) {
  const kernel::AttentionInputs& in = call.forward.in;
  auto parts = team.buffers<Parts>(0, in);
  for_each_sequence(in.positions,
                    [&](int64_t first_row, int64_t length) { parts.add(first_row, length, in, team.threads); });
  const Team workers = team.after(bytes_of<Parts>(in));
  const int64_t key_heads = Heads(in).keys;
  workers.for_each(parts.size() * key_heads, [&](int64_t task, int thread) {
    Task(call, parts[task / key_heads], task % key_heads, workers.buffers<Buffers>(thread, in, team.threads)).run();
  });
  if (!call.dsinks) return;
  const Heads heads(in);
  team.for_each_row(call.dsinks.cols, in.q.rows * heads.size, [&](int64_t head) {
    call.dsinks.as<float>()[head] += sink_gradient(in.sinks.as<float>()[head], heads.of(call.forward.out, head),
                                                   heads.of(call.dout, head), call.forward.log_sum_exp.as<float>(head));
  });
}

}  // namespace ferrule::cpu
