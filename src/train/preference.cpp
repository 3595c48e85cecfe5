// DPO and ORPO. A pair shares a micro-batch, so its weights can follow from its own scores between the forward and the
// backward pass.
#include <algorithm>
#include <cmath>
#include <deque>

#include "core/sigmoid.h"
#include "train/objective.h"

namespace ferrule {
namespace {

// The chosen answer has the sequences from `first` up to `middle`, and the rejected one those up to `end`.
struct Pair {
  size_t first, middle, end;
};

std::vector<Pair> pairs_of(const Step& step) {
  std::vector<Pair> pairs;
  size_t first = 0;
  for (const Record* record : step.records) {
    pairs.push_back({first, first + record->chosen, first + record->sequences.size()});
    first = pairs.back().end;
  }
  return pairs;
}

// `weigh_pair(pair, scores, weights)` is called for each pair of a micro-batch.
template <class WeighPair>
Passes::Request request_for(const TrainingStep* step, const std::vector<Pair>& pairs, WeighPair weigh_pair) {
  Passes::Request request{.step = step, .weighs_scores = true, .dropout = false};
  if (step == nullptr) return request;
  request.weigh = [&pairs, weigh_pair](size_t first, size_t end, const Scores& scores, std::span<float> weights) {
    for (auto pair = std::ranges::lower_bound(pairs, first, {}, &Pair::first); pair != pairs.end() && pair->first < end;
         ++pair)
      weigh_pair(*pair, scores, weights);
  };
  return request;
}

class Dpo final : public Objective {
 public:
  Dpo(Passes& passes, double beta) : passes_(passes), beta_(beta) {}

  Measured measure(const Step& records, const TrainingStep* step) override {
    const std::vector<Pair> pairs = pairs_of(records);
    const double each = 1 / static_cast<double>(pairs.size());
    const Scores reference = passes_.run(records.sequences, {.step = step, .of_starting_weights = true});
    const auto reward = [&](const Scores& own, size_t first, size_t end) {
      return beta_ * (own.sum(first, end) - reference.sum(first, end));
    };
    const auto margin = [&](const Pair& pair, const Scores& own) {
      return reward(own, pair.first, pair.middle) - reward(own, pair.middle, pair.end);
    };
    const auto weigh = [&](const Pair& pair, const Scores& own, std::span<float> weights) {
      const auto weight = static_cast<float>(each * beta_ * sigmoid(-margin(pair, own)));
      for (size_t i = own.starts[pair.first]; i < own.starts[pair.end]; ++i)
        weights[i] = i < own.starts[pair.middle] ? weight : -weight;
    };
    const Scores scores = passes_.run(records.sequences, request_for(step, pairs, weigh));

    Measured measured{0, token_count(records.sequences), {}, scores.router_losses};
    for (const Pair& pair : pairs) {
      *measured.loss -= each * log_sigmoid(margin(pair, scores));
      measured.figures["accuracy"] += margin(pair, scores) > 0 ? each : 0;
      measured.figures["margin"] += each * margin(pair, scores);
      const bool likelier = scores.sum(pair.first, pair.middle) > scores.sum(pair.middle, pair.end);
      measured.figures["chosen_likelier"] += likelier ? each : 0;
    }
    return measured;
  }

 private:
  Passes& passes_;
  double beta_;
};

class Orpo final : public Objective {
 public:
  Orpo(Passes& passes, const ObjectiveSettings& settings) : passes_(passes), settings_(settings) {}

  Measured measure(const Step& records, const TrainingStep* step) override {
    const std::vector<Pair> pairs = pairs_of(records);
    const double each = 1 / static_cast<double>(pairs.size());
    const Scored scored = choose_scored(records, pairs);
    const double scale = settings_.orpo_odds_scale;

    const auto weigh = [&](const Pair& pair, const Scores& own, std::span<float> weights) {
      const Side chosen = side(scored, own, pair.first, pair.middle);
      const Side rejected = side(scored, own, pair.middle, pair.end);
      const double pull = each * settings_.beta * scale * sigmoid(-scale * (chosen.log_odds() - rejected.log_odds()));
      const double likelihood = settings_.orpo_trains_prompt ? 1 / scored.chosen_tokens : each / chosen.tokens;
      for (size_t i = own.starts[pair.first]; i < own.starts[pair.end]; ++i) {
        const bool is_chosen = i < own.starts[pair.middle];
        const double odds = scored.answers[i] == 0 ? 0 : is_chosen ? chosen.slope() : -rejected.slope();
        weights[i] = static_cast<float>(pull * odds + (is_chosen ? likelihood : 0));
      }
    };
    const Scores scores = passes_.run(scored.sequences, request_for(step, pairs, weigh));

    Measured measured{0, token_count(records.sequences), {}, scores.router_losses};
    for (const Pair& pair : pairs) {
      const Side chosen = side(scored, scores, pair.first, pair.middle);
      const Side rejected = side(scored, scores, pair.middle, pair.end);
      const double likelihood = settings_.orpo_trains_prompt
                                    ? scores.sum(pair.first, pair.middle) / scored.chosen_tokens
                                    : each * chosen.mean;
      *measured.loss -=
          likelihood + each * settings_.beta * log_sigmoid(scale * (chosen.log_odds() - rejected.log_odds()));
      measured.figures["nll"] -= likelihood;
      measured.figures["accuracy"] += chosen.mean > rejected.mean ? each : 0;
    }
    return measured;
  }

 private:
  // A step's sequences, with the chosen ones' prompts among their trained tokens if those count.
  struct Scored {
    std::deque<Sequence> widened;
    Sequences sequences;
    std::vector<uint8_t> answers;  // for each score, whether it is of an answer's token
    double chosen_tokens = 0;
  };
  struct Side {
    double mean = 0;  // log-probability
    double tokens = 0;

    // An answer that is certain to float32 would have infinite odds.
    double doubt() const { return std::max(-std::expm1(mean), 1e-7); }
    double log_odds() const { return mean - std::log(doubt()); }
    double slope() const { return 1 / (doubt() * tokens); }
  };

  Scored choose_scored(const Step& records, const std::vector<Pair>& pairs) const {
    Scored scored{.sequences = records.sequences};
    for (const Pair& pair : pairs) {
      for (size_t index = pair.first; index < pair.end; ++index) {
        const Sequence& sequence = *records.sequences[index];
        if (index >= pair.middle || !settings_.orpo_trains_prompt) {
          scored.answers.resize(scored.answers.size() + std::ranges::count(sequence.trained, 1), 1);
          continue;
        }
        Sequence& whole = scored.widened.emplace_back(sequence);
        std::fill(whole.trained.begin() + 1, whole.trained.end(), 1);
        scored.sequences[index] = &whole;
        scored.answers.insert(scored.answers.end(), sequence.trained.begin() + 1, sequence.trained.end());
        scored.chosen_tokens += static_cast<double>(sequence.ids.size() - 1);
      }
    }
    return scored;
  }

  static Side side(const Scored& scored, const Scores& scores, size_t first, size_t end) {
    Side own;
    for (size_t i = scores.starts[first]; i < scores.starts[end]; ++i) {
      own.mean += scored.answers[i] != 0 ? scores.values[i] : 0;
      own.tokens += scored.answers[i];
    }
    own.mean /= own.tokens;
    return own;
  }

  Passes& passes_;
  ObjectiveSettings settings_;
};

}  // namespace

std::unique_ptr<Objective> make_dpo(Passes& passes, const ObjectiveSettings& settings) {
  return std::make_unique<Dpo>(passes, settings.beta);
}

std::unique_ptr<Objective> make_orpo(Passes& passes, const ObjectiveSettings& settings) {
  return std::make_unique<Orpo>(passes, settings);
}

}  // namespace ferrule
