#include "train/passes.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/error.h"
#include "core/os.h"
#include "ops/head.h"

namespace ferrule {
namespace {

// The device gets a micro-batch as columns of one word for each token.
enum Column : uint8_t {
  kIds,
  kPositions,
  kPlaces,
  kDropoutKeys,
  kTargetRows,
  kTargetIds,
  kTargetWeights,
  kShared,
  kColumns
};
// The first words of the last column.
enum Shared : uint8_t { kStepKey, kRouterWeight };

int32_t word_of(double value) { return std::bit_cast<int32_t>(static_cast<float>(value)); }

}  // namespace

double Scores::sum(size_t first, size_t end) const {
  return std::accumulate(values.data() + starts[first], values.data() + starts[end], 0.0);
}

struct Passes::MicroBatch {
  MicroBatch(int64_t rows, int64_t scored) : tokens(rows), targets(scored), words(kColumns * rows), scores(scored) {}

  int32_t& cell(Column column, int64_t row) { return words[column * tokens + row]; }

  int64_t tokens;
  int64_t targets;
  std::vector<int32_t> words;
  std::vector<float> scores;
  std::array<float, RouterLossSettings::kCount> router_losses{};
};

struct Passes::Uploaded {
  Tensor words;
  Batch batch;

  Tensor column(Column index, int64_t first, int64_t count, DType dtype = DType::I32) const {
    Tensor part = words.row_range(index, 1).col_range(first, count);
    part.dtype = dtype;
    return part;
  }
};

Passes::Passes(Context& context, const Model& model, DType dtype, PassPlan plan, const Aids& aids)
    : context_(context), model_(model), plan_(plan), aids_(aids) {
  if (aids.teacher == nullptr) return;
  teacher_states_ = context.workspace()[Region::Optimizer].take(dtype, context.bucket(plan.micro_tokens),
                                                                aids.teacher->hidden_size());
}

Scores Passes::run(std::span<const Sequence* const> sequences, const Request& request) {
  Scores scores{.starts = {0}};
  for (const Sequence* sequence : sequences)
    scores.starts.push_back(scores.starts.back() + trained_count({&sequence, 1}));
  scores.values.resize(scores.starts.back());
  std::vector<float> weights(request.weigh ? scores.values.size() : 0);
  const TrainingStep step = request.step != nullptr ? *request.step : TrainingStep{};
  const auto all_tokens = static_cast<double>(token_count(sequences));

  std::vector<int64_t> first_tokens = {0};
  for (const Sequence* sequence : sequences) first_tokens.push_back(first_tokens.back() + std::ssize(sequence->ids));

  Replicas* replicas = aids_.replicas;
  const Replicas::Round round(replicas);
  const auto batches =
      own_micro_batches(sequences, plan_.micro_tokens,
                        replicas != nullptr ? replicas->share(aids_.router_losses != nullptr) : StepShare{});
  for (const std::vector<size_t>& indices : batches) {
    if (replicas == nullptr && os::stop_requested()) throw Interrupted("stopped");
    Sequences part;
    std::vector<int64_t> places;
    std::vector<size_t> targets;  // among the step's scores
    for (const size_t index : indices) {
      part.push_back(sequences[index]);
      places.push_back(first_tokens[index]);
      for (size_t target = scores.starts[index]; target < scores.starts[index + 1]; ++target) targets.push_back(target);
    }
    const double share = static_cast<double>(token_count(part)) / all_tokens;
    MicroBatch batch = pack(part, step.key, places);
    batch.cell(kShared, kRouterWeight) = word_of(step.loss_scale * share);
    const auto take_scores = [&] {
      for (size_t i = 0; i < targets.size(); ++i) scores.values[targets[i]] = batch.scores[i];
    };
    const auto weigh = [&] {
      take_scores();
      for (const size_t index : indices) request.weigh(index, index + 1, scores, weights);
      for (int64_t i = 0; i < std::ssize(targets); ++i)
        batch.cell(kTargetWeights, i) = word_of(step.loss_scale * weights[targets[i]]);
    };
    if (request.weigh && !request.weighs_scores) weigh();
    launch(batch, request, request.weigh && request.weighs_scores ? std::function<void()>(weigh) : nullptr,
           &indices == &batches.back());
    take_scores();
    for (size_t i = 0; i < batch.router_losses.size(); ++i)
      scores.router_losses.at(i) += share * batch.router_losses.at(i);
  }
  if (replicas != nullptr) replicas->combine(static_cast<bool>(request.weigh), scores.values, scores.router_losses);
  return scores;
}

void Passes::dry_run(int64_t tokens, bool gradients) {
  const int64_t rows = context_.bucket(tokens);
  MicroBatch batch(rows, std::min(rows, plan_.head_rows));
  const TrainingStep step;
  context_.stream().set_dry_run(true);
  launch(batch, {.step = &step, .weigh = gradients ? Weigh([](auto&&...) {}) : nullptr}, nullptr);
  if (!gradients) launch(batch, {}, nullptr);
  context_.stream().set_dry_run(false);
}

Passes::MicroBatch Passes::pack(std::span<const Sequence* const> sequences, uint64_t key,
                                std::span<const int64_t> first_tokens) const {
  // Padding is token 0 at position 0, which no other token sees and no target reads.
  MicroBatch batch(context_.bucket(token_count(sequences)), context_.bucket(trained_count(sequences)));
  batch.cell(kShared, kStepKey) = static_cast<int32_t>(key);
  int32_t row = 0;
  int64_t target = 0;
  for (size_t index = 0; index < sequences.size(); ++index) {
    const Sequence* sequence = sequences[index];
    for (int32_t position = 0; position < std::ssize(sequence->ids); ++position, ++row) {
      batch.cell(kIds, row) = sequence->ids[position];
      batch.cell(kPositions, row) = position;
      batch.cell(kPlaces, row) = word_of(position);
      // Keyed by the token's place in the step, so that micro-batches and ranks do not change the draws.
      batch.cell(kDropoutKeys, row) = static_cast<int32_t>(random_bits(key, first_tokens[index] + position));
      if (sequence->trained[position] == 0) continue;
      batch.cell(kTargetRows, target) = row - 1;
      batch.cell(kTargetIds, target++) = sequence->ids[position];
    }
  }
  for (; row < batch.tokens; ++row) batch.cell(kPlaces, row) = word_of(-1);
  for (; target < batch.targets; ++target) batch.cell(kTargetRows, target) = batch.cell(kTargetIds, target) = -1;
  return batch;
}

Passes::Uploaded Passes::begin(const MicroBatch& batch, const Request& request, bool gradients) {
  context_.begin_pass(
      {gradients, plan_.recompute, request.step != nullptr ? std::optional(request.step->progress) : std::nullopt});
  Uploaded in{context_.lasting(DType::I32, kColumns, batch.tokens)};
  in.batch = {in.column(kIds, 0, batch.tokens), in.column(kPositions, 0, batch.tokens), nullptr, plan_.longest};
  context_.stream().upload(in.words, batch.words.data());
  return in;
}

// Each is a pass of its own, which leaves only its result behind.
void Passes::run_aids(const MicroBatch& batch, const Request& request) {
  if (aids_.teacher != nullptr) {
    const Uploaded in = begin(batch, request, false);
    context_.launch(kernel::GatherRows{.table = aids_.teacher->forward(context_, in.batch).value,
                                       .indices = in.column(kTargetRows, 0, batch.targets),
                                       .out = teacher_states_.row_range(0, batch.targets)});
  }
  const RouterLosses* losses = aids_.router_losses;
  if (request.weigh && losses != nullptr && losses->settings().weights[RouterLossSettings::kAnchor] > 0) {
    const StartingWeights::InUse start(*aids_.starting_weights);
    const Uploaded in = begin(batch, request, false);
    losses->open_taps(batch.tokens);
    model_.forward(context_, in.batch);
    losses->keep_as_anchor();
  }
}

void Passes::launch(MicroBatch& batch, const Request& request, const std::function<void()>& reweigh, bool last) {
  run_aids(batch, request);
  std::optional<StartingWeights::InUse> start;
  if (request.of_starting_weights) start.emplace(*aids_.starting_weights);
  const bool gradients = static_cast<bool>(request.weigh);
  const RouterLosses* router_losses = gradients ? aids_.router_losses : nullptr;
  const Uploaded in = begin(batch, request, gradients);
  Stream& stream = context_.stream();
  const Tensor scores = context_.lasting(DType::F32, 1, batch.tokens).col_range(0, batch.targets);
  if (gradients && request.dropout) context_.dropout_keys = in.column(kDropoutKeys, 0, batch.tokens);
  if (gradients) context_.step_key = in.column(kShared, kStepKey, 1);
  if (router_losses != nullptr) router_losses->open_taps(batch.tokens);

  // The layers depend on the token count alone, and are graphs. The head between them also depends on the
  // number of targets, which would multiply the graphs; its few launches hide behind the forward pass.
  const Var hidden = model_.forward(context_, in.batch);
  Tensor router_values;
  if (router_losses != nullptr) {
    router_values =
        router_losses->add({in.batch, in.column(kPlaces, 0, batch.tokens, DType::F32).reshaped(batch.tokens, 1),
                            in.column(kShared, kRouterWeight, 1, DType::F32)});
  }
  if (gradients) stream.flush_as_graph();

  std::optional<ops::Teacher> teacher;
  if (aids_.teacher != nullptr) teacher = {teacher_states_, aids_.teacher->head(), aids_.distillation};
  const auto score = [&](const Tensor& weights) {
    const ops::HeadTargets targets{in.column(kTargetRows, 0, batch.targets), in.column(kTargetIds, 0, batch.targets),
                                   weights, request.temperature};
    ops::target_log_probs(context_, hidden, model_.head(), targets, plan_.head_rows, scores,
                          teacher ? &*teacher : nullptr);
    stream.flush();
  };
  const Tensor weights = in.column(kTargetWeights, 0, batch.targets, DType::F32);
  if (reweigh) {
    score({});
    stream.download(batch.scores.data(), scores);
    reweigh();
    stream.upload(weights, &batch.cell(kTargetWeights, 0));
  }
  score(gradients ? weights : Tensor{});
  if (last && gradients && aids_.replicas != nullptr) {
    context_.backward([this] { aids_.replicas->sum_next_gradients(); });
  } else {
    context_.backward();
  }
  stream.flush_as_graph();
  stream.download(batch.scores.data(), scores);
  if (router_values) stream.download(batch.router_losses.data(), router_values);
}

}  // namespace ferrule
