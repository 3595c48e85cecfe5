#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "backend/kernels/sampling.h"
#include "generate/request.h"
#include "text/grammar.h"

namespace ferrule {

// What kernel::SampleTokens needs to know about the rows of one step.
struct Draws {
  std::vector<kernel::RowSampling> rows;
  std::vector<kernel::LogitAdjustment> adjustments;
  std::vector<uint32_t> masks;

  void fields(auto& io) { io(rows, adjustments, masks); }
};

// One sequence's side of sampling. A draw depends on the seed and the tokens so far, and on nothing else.
class Sampler {
 public:
  // Throws InputError for a setting that is out of range.
  Sampler(const GenerationRequest& request, int64_t vocab_size);

  int32_t top_count() const { return row_.top_count; }
  size_t adjustment_count() const { return adjustments_.size(); }
  // Adds the row that draws the next token.
  void prepare(Draws& draws);
  // Throws InputError if the grammar does not allow the token.
  void accept(int32_t token);

 private:
  kernel::LogitAdjustment& adjustment_of(int32_t token);
  bool penalizes() const;

  kernel::RowSampling row_;
  uint64_t key_;
  uint64_t position_;
  size_t mask_words_;
  std::vector<kernel::LogitAdjustment> adjustments_;
  std::unordered_map<int32_t, size_t> places_;  // in adjustments_
  std::shared_ptr<const Grammar> grammar_;
  std::unique_ptr<GrammarMatcher> matcher_;
};

}  // namespace ferrule
