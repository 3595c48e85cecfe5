#include "jobs/untrained_tokens.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <utility>

#include "checkpoint/weight_samples.h"
#include "text/reply/markup.h"
#include "text/unicode.h"

namespace ferrule {
namespace {

using Row = std::vector<float>;

constexpr int64_t kOrdinaryRows = 128;
constexpr size_t kMostAddedRows = 512;
constexpr int64_t kMostSpareRows = 64;

// A row that no text ever used is its random start, the mean of the others, or a twin of other such rows, since all of
// them got the same gradient. The limits are shares of a row's median distance from ordinary rows.
struct Limits {
  double from_twin;
  double from_zero_or_mean;
};
// <|im_end|> is 2% from its nearest row in SmolLM2-135M, and 15% in its Instruct model.
constexpr Limits kOfHead = {0.08, 0.25};
// A token can be read well from a row that is small, or close to another.
constexpr Limits kOfEmbedding = {0.02, 0.05};

Row read_row(const StoredRows& table, int64_t id) {
  const int64_t cols = table.matrices().front().cols;
  Row row(static_cast<size_t>(cols));
  table.read(id, unquantized({reinterpret_cast<std::byte*>(row.data()), DType::F32, 1, cols, cols}));
  return row;
}

double squared_distance(const Row& a, const Row& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += (double{a[i]} - b[i]) * (double{a[i]} - b[i]);
  return sum;
}

std::optional<int32_t> end_of_answer(const ModelText& text) {
  return text.end_mark ? text.end_mark : text.tokenizer->eos_id();
}

std::set<int32_t> control_tokens(const ModelText& text, int64_t vocab_size) {
  std::set<int32_t> ids;
  if (const auto end = end_of_answer(text)) ids.insert(*end);
  for (const Tokenizer::Added& token : text.tokenizer->added_tokens()) {
    const auto spells = [&](const auto& source) { return source.second.find(token.content) != std::string::npos; };
    const bool is_blank = text::without_leading_blank(token.content).empty();
    if (!is_blank && std::ranges::any_of(text.template_sources, spells)) ids.insert(token.id);
  }
  std::erase_if(ids, [&](int32_t id) { return id >= vocab_size; });
  return ids;
}

// Where twins are to be found: among the added tokens, and the rows past the tokenizer's last.
std::vector<int64_t> seldom_used_rows(const Tokenizer& tokenizer, int64_t vocab_size) {
  std::vector<int64_t> ids;
  for (const Tokenizer::Added& token : tokenizer.added_tokens()) {
    if (token.id < vocab_size && ids.size() < kMostAddedRows) ids.push_back(token.id);
  }
  const auto first_spare = static_cast<int64_t>(tokenizer.size());
  for (int64_t id = first_spare; id < std::min(vocab_size, first_spare + kMostSpareRows); ++id) ids.push_back(id);
  return ids;
}

void add_untrained(const StoredRows& table, Limits limits, const std::set<int32_t>& controls,
                   const Tokenizer& tokenizer, std::set<int32_t>& found) {
  struct Candidate {
    int32_t id;
    Row row;
    std::vector<double> from_ordinary;  // squared, as is the next
    double from_nearest = INFINITY;
  };
  std::vector<Candidate> candidates;
  for (const int32_t id : controls) candidates.push_back({id, read_row(table, id)});
  const auto compare = [&](int64_t id, const Row& row, bool is_ordinary) {
    for (Candidate& candidate : candidates) {
      if (candidate.id == id) continue;
      const double distance = squared_distance(candidate.row, row);
      candidate.from_nearest = std::min(candidate.from_nearest, distance);
      if (is_ordinary) candidate.from_ordinary.push_back(distance);
    }
  };

  const int64_t vocab_size = table.matrices().front().rows;
  const int64_t tokens = std::min(vocab_size, static_cast<int64_t>(tokenizer.size()));
  const int64_t count = std::min(kOrdinaryRows, tokens);
  const Row zero(static_cast<size_t>(table.matrices().front().cols));
  Row mean = zero;
  double error = 0;  // that quantization left, relative to a row's length
  for (int64_t index = 0; index < count; ++index) {
    const int64_t id = (2 * index + 1) * tokens / (2 * count);
    const Row row = read_row(table, id);
    compare(id, row, true);
    for (size_t i = 0; i < row.size(); ++i) mean[i] += row[i] / static_cast<float>(count);
    error += rounding_error(row) / static_cast<double>(count);
  }
  for (const int64_t id : seldom_used_rows(tokenizer, vocab_size)) compare(id, read_row(table, id), false);

  for (auto& [id, row, from_ordinary, from_nearest] : candidates) {
    if (from_ordinary.empty()) continue;
    std::ranges::sort(from_ordinary);
    const double usual = from_ordinary[from_ordinary.size() / 2];
    const double length = squared_distance(row, zero);
    // Quantization parts twins, by the error of each.
    const bool has_twin = from_nearest - 2 * error * error * length < std::pow(limits.from_twin, 2) * usual;
    if (has_twin || std::min(length, squared_distance(row, mean)) < std::pow(limits.from_zero_or_mean, 2) * usual)
      found.insert(id);
  }
}

}  // namespace

std::vector<int32_t> find_untrained_tokens(const ModelSource& source, const ModelText& text) {
  const StoredRows* head = source.stored_rows(Model::kHeadName);
  if (head == nullptr) return {};
  const std::set<int32_t> controls = control_tokens(text, source.model().vocab_size());
  std::set<int32_t> found;
  add_untrained(*head, kOfHead, controls, *text.tokenizer, found);
  if (!found.contains(end_of_answer(text).value_or(-1))) {
    // A chat model, whose head rightly never learnt the tokens that only prompts hold. It must write calls and
    // reasoning.
    std::erase_if(found, [&](int32_t id) { return !text::is_marker(text.tokenizer->bytes_of(id)); });
  } else if (!source.model().head_is_tied()) {
    add_untrained(*source.stored_rows(Model::kEmbeddingName), kOfEmbedding, controls, *text.tokenizer, found);
  }
  return {found.begin(), found.end()};
}

}  // namespace ferrule
