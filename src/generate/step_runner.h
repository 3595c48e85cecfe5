#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "cache/cached_tokens.h"
#include "cache/kv_cache.h"
#include "generate/adapter_slots.h"
#include "generate/border.h"
#include "generate/generation_plan.h"
#include "generate/prompt_scorer.h"
#include "generate/sampler.h"

namespace ferrule {

// Turns one step of a scheduler into work for the device, and reads its results.
class StepRunner {
 public:
  enum class Wanted : uint8_t { Nothing, Token, Embedding };

  // The tokens of a piece that get their successor's log-probability.
  struct Scored {
    int64_t first = 0;
    int64_t count = 0;
    int32_t last_successor = 0;  // which may lie past the piece
    int32_t top_count = 0;
  };

  // The slots that a piece's recurrent state is read from and written to. A sequence may have several pieces in one
  // step, each in a later wave than the one whose state it reads.
  struct Recurrence {
    int32_t source = 0;
    int32_t target = 0;
    int32_t wave = 0;
  };

  // Consecutive tokens of one sequence.
  struct Piece {
    std::span<const int32_t> tokens;
    int64_t position = 0;  // of the first
    std::span<const BlockTable> tables;
    std::optional<int64_t> adapter_slot;
    Wanted wanted = Wanted::Nothing;
    Scored scored;
    Recurrence recurrence;

    bool decodes() const { return tokens.size() == 1 && wanted == Wanted::Token && recurrence.wave == 0; }
  };

  // In the order of the pieces that wanted them.
  struct Results {
    std::vector<ScoredToken> tokens;
    std::vector<std::vector<ScoredToken>> alternatives;
    std::vector<std::vector<float>> embeddings;
    std::vector<PromptScore> scores;

    void fields(auto& io) { io(tokens, alternatives, embeddings, scores); }
  };

  StepRunner(Context& context, const Model& model, DType dtype, const GenerationPlan& plan);

  KvCache& cache() { return cache_; }
  AdapterSlots& adapters() { return adapters_; }
  // The most adjustments that a step's draws may have; any one sequence's fit.
  size_t adjustment_room() const;

  // A dry run: it goes through the largest steps, and captures the likeliest graphs, without running them. Returns how
  // many graphs there may come to be for each one that it counted.
  size_t dry_run();
  // Pieces that decode come first and the others by wave, with those of one adapter together in each. `draws` has a row
  // for each wanted token.
  void launch(std::span<const Piece> pieces, const Draws& draws, const Border* handed = nullptr);
  // Waits for the last launch. Only for the stage that has the model's last layer.
  Results collect();
  // Any other stage sends the last launch's hidden states to the next.
  void hand_on(Group& group) { Border::send(group, context_.stream(), leaving_); }

 private:
  struct Inputs;

  int64_t sequence_bucket(int64_t sequences) const;
  int64_t context_bucket(int64_t sequences, int64_t context) const;
  Inputs upload_inputs(std::span<const Piece> given, const Draws& draws, bool as_graph);
  void set_adapted_rows(std::span<const Piece> pieces, int64_t padding);
  Bundle take_over(const Border* handed, int64_t rows, int64_t padding);
  void draw(Tensor hidden, const Inputs& inputs, const Draws& draws);
  void sample(const Tensor& hidden, const Inputs& inputs);

  Context& context_;
  const Model& model_;
  DType dtype_;
  GenerationPlan plan_;
  KvCache cache_;
  AdapterSlots adapters_;
  PromptScorer scorer_;
  std::vector<BlockTable> padding_tables_;

  // Of the last launch.
  std::vector<int32_t> top_counts_;
  Tensor drawn_;  // the tokens, then their log-probabilities
  Tensor top_;    // likewise
  Tensor embedded_;
  std::vector<Tensor> leaving_;
};

}  // namespace ferrule
