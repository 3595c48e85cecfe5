#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "generate/request.h"
#include "train/passes.h"
#include "train/stage.h"

namespace ferrule {

class Rewards;

struct GrpoSettings {
  enum class Divisor : uint8_t { AllTokens, OwnLength, LongestLength };
  enum class Scaling : uint8_t { ByGroup, ByStep, None };

  int64_t samples = 8;
  std::optional<int64_t> evaluation_samples;
  int64_t max_tokens = 512;
  Sampling sampling{.temperature = 1, .top_k = 0, .top_p = 1};
  Divisor divisor = Divisor::AllTokens;
  Scaling scaling = Scaling::ByGroup;
  bool corrects_kl = true;  // the penalty's gradient is that of the divergence itself, as in TRL
  bool ignores_truncated = false;
  std::vector<int32_t> stop_ids;
  const Rewards* rewards = nullptr;
};

// A library's caller's own. It returns the loss of a step's scores, and writes its derivative by each.
using CustomLoss = std::function<double(const Step& records, const Scores& scores, std::span<float> derivatives)>;

struct ObjectiveSettings {
  Stage stage = Stage::Supervised;
  double beta = 0;
  bool orpo_trains_prompt = true;  // its first term covers the chosen sequence whole, as in TRL
  double orpo_odds_scale = 1;
  kernel::Distillation distillation{.temperature = 2, .share = 0.5F};
  const Model* teacher = nullptr;
  GrpoSettings grpo;
  CustomLoss custom_loss;  // in place of the supervised stage's

  bool needs_reference() const { return stage == Stage::Dpo || (stage == Stage::Grpo && beta > 0); }
};

using Figures = std::map<std::string, double>;

struct Measured {
  std::optional<double> loss;  // without the router's; GRPO has none when it evaluates
  int64_t tokens = 0;
  Figures figures;
  std::array<double, RouterLossSettings::kCount> router_losses{};
};

// What a stage of training minimizes.
class Objective {
 public:
  virtual ~Objective() = default;

  // In a training step it also adds the loss's gradient to the trained parameters'.
  virtual Measured measure(const Step& records, const TrainingStep* step) = 0;
  // Goes through what it runs beside the passes.
  virtual void dry_run() {}
};

// The mean negative score of the trained tokens: supervised training, pretraining and distillation.
std::unique_ptr<Objective> make_token_objective(Passes& passes);
std::unique_ptr<Objective> make_custom_objective(Passes& passes, CustomLoss loss);
std::unique_ptr<Objective> make_dpo(Passes& passes, const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_orpo(Passes& passes, const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_grpo(Passes& passes, const ObjectiveSettings& settings, Context& context,
                                     const Model& model, DType dtype, const PassPlan& plan);

}  // namespace ferrule
