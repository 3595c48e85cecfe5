#include "generate/prompt_scorer.h"

#include <algorithm>
#include <utility>

#include "ops/head.h"
#include "ops/stack_scope.h"

namespace ferrule {
namespace {

constexpr int64_t kAlternatives = kernel::SampleTokens::kMaxAlternatives;

}  // namespace

void PromptScorer::launch(const Tensor& hidden, std::vector<Target> targets) {
  targets_ = std::move(targets);
  const int64_t count = std::ssize(targets_);
  if (count == 0) return;
  std::vector<int32_t> rows_and_tokens(2 * targets_.size());
  std::vector<kernel::RowSampling> settings;
  for (int64_t i = 0; i < count; ++i) {
    rows_and_tokens[i] = targets_[i].row;
    rows_and_tokens[count + i] = targets_[i].token;
    settings.push_back({.top_count = targets_[i].top_count});
  }
  const Tensor lists = context_.lasting(DType::I32, 2, count);
  const Tensor all_settings = context_.lasting(DType::U8, count, sizeof(kernel::RowSampling));
  context_.stream().upload(lists, rows_and_tokens.data());
  context_.stream().upload(all_settings, settings.data());
  log_probs_ = context_.lasting(DType::F32, 1, count);
  top_tokens_ = context_.lasting(DType::I32, count, kAlternatives);
  top_log_probs_ = context_.lasting(DType::F32, count, kAlternatives);

  for (int64_t first = 0; first < count; first += chunk_rows_) {
    const int64_t rows = std::min(chunk_rows_, count - first);
    StackScope stack(context_);
    const Tensor picked = stack.take(hidden.dtype, rows, hidden.cols);
    context_.launch(
        kernel::GatherRows{.table = hidden, .indices = lists.row_range(0, 1).col_range(first, rows), .out = picked});
    const Tensor logits = ops::logits(context_, picked, model_.head());
    context_.launch(kernel::TokenLogProbs{.logits = logits,
                                          .targets = lists.row_range(1, 1).col_range(first, rows),
                                          .log_probs = log_probs_.col_range(first, rows)});
    if (std::ranges::all_of(std::span(targets_).subspan(first, rows), std::logical_not(), &Target::top_count)) continue;
    // A greedy draw whose token is not used, for its list of the likeliest.
    context_.launch(kernel::SampleTokens{.logits = logits,
                                         .settings = all_settings.row_range(first, rows),
                                         .tokens = stack.take(DType::I32, 1, rows),
                                         .log_probs = stack.take(DType::F32, 1, rows),
                                         .top_tokens = top_tokens_.row_range(first, rows),
                                         .top_log_probs = top_log_probs_.row_range(first, rows)});
  }
}

std::vector<PromptScore> PromptScorer::collect() {
  if (targets_.empty()) return {};
  std::vector<float> log_probs(targets_.size());
  std::vector<int32_t> top_tokens(targets_.size() * kAlternatives);
  std::vector<float> top_log_probs(top_tokens.size());
  context_.stream().download(log_probs.data(), log_probs_);
  context_.stream().download(top_tokens.data(), top_tokens_);
  context_.stream().download(top_log_probs.data(), top_log_probs_);
  std::vector<PromptScore> scores(targets_.size());
  for (size_t row = 0; row < scores.size(); ++row) {
    scores[row].token = {targets_[row].token, log_probs[row]};
    for (size_t i = row * kAlternatives; std::ssize(scores[row].alternatives) < targets_[row].top_count; ++i)
      scores[row].alternatives.push_back({top_tokens[i], top_log_probs[i]});
  }
  return scores;
}

}  // namespace ferrule
