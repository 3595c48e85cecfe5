#include "train/router_losses.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/error.h"

namespace ferrule {
namespace {

using enum RouterLossSettings::Loss;
using ops::Term;

constexpr float kFloor = 1e-9F;

Term safe_log(const Term& x) { return log(larger(x, kFloor)); }
Term entropy(const Term& shares) { return -1 * sum_columns(shares * safe_log(shares)); }
Term normalized(const Term& x) { return x / larger(sum_columns(x), kFloor); }
Term mean(const Term& values, const Term& counted) { return total(values * counted) / larger(total(counted), 1); }

Term mean_of(std::span<const Term> terms) {
  Term sum;
  for (const Term& term : terms) sum += term;
  return 1 / static_cast<float>(terms.size()) * sum;
}

// 1 for the `count` largest of each row.
Term largest(const Term& x, int64_t count) {
  return ops::marks(*x.context, ops::route(*x.context, x.detached().var, {}, {count}).experts, x.cols());
}

// -log of the mean share that the marked experts have.
Term surprise(const Term& shares, const Term& marked) {
  return -1 * safe_log(sum_columns(shares * marked) / larger(sum_columns(marked), 1));
}

void read_clusters(const Config& config, const Routing& routing, RouterLossSettings::Clusters& clusters) {
  clusters.count = read_cluster_count(config, routing);
  clusters.window = config.count("cluster_locality_window", 32);
  clusters.by_documents = config.choice("cluster_locality_mode", {"window", "segment"}) == 1;
  if (config.choice("cluster_locality_objective", {"budget", "mutual_info"}) == 0) {
    const int64_t budget = config.count("cluster_locality_budget", 0);
    clusters.budget = budget > 0 ? budget : ceil_div<int64_t>(clusters.count, 2);
  }
  if (const int64_t most = std::min(clusters.count, kernel::kMaxChosenExperts); clusters.budget > most)
    throw InputError("{}: cluster_locality_budget comes to {}, but must be at most {}", config.origin(),
                     clusters.budget, most);
  clusters.dispatched_mass = config.choice("cluster_locality_mass", {"dispatch", "soft"}) == 0;
  clusters.trains_router_alone = config.flag("cluster_input_detach", true);
}

}  // namespace

RouterLossSettings RouterLossSettings::read(const Config& config, const Routing& routing) {
  RouterLossSettings settings{.micro_tokens = config.size("micro_tokens", 8192)};
  auto& weights = settings.weights;
  for (size_t loss = 0; loss < kCount; ++loss) {
    const double weight = config.number(kKeys.at(loss), 0);
    if (weight < 0 || weight > 1e6) config.refuse(kKeys.at(loss), "but must be from 0 to 1e6");
    if (weight > 0 && routing.calls.empty()) config.refuse(kKeys.at(loss), "but the model has no experts");
    weights.at(loss) = static_cast<float>(weight);
  }
  if (routing.lookahead_steps == 0 && weights[kLookahead] > 0)
    config.refuse(kKeys[kLookahead], "but the model has no lookahead head; --set lookahead_steps=2 adds one");
  if (routing.lookahead_steps == 0 || weights[kLookahead] == 0)
    weights[kLookahead] = weights[kLookaheadTopK] = weights[kLookaheadUnion] = 0;
  if (routing.loops == 0) weights[kPonder] = weights[kDrift] = weights[kCurvature] = 0;
  if (weights[kClusterLocality] > 0) read_clusters(config, routing, settings.clusters);
  if (settings.clusters.count == 1) weights[kClusterLocality] = 0;
  return settings;
}

bool RouterLossSettings::any() const { return std::ranges::max(weights) > 0; }

// The losses of one micro-batch.
class RouterLosses::Pass {
 public:
  explicit Pass(const RouterLosses& owner) : owner_(owner), context_(owner.context_), routing_(owner.routing_) {
    for (const Tap& tap : context_.taps.routers) shares_.push_back(shares_of(tap));
    mean_shares_ = mean_of(shares_);
  }

  const Term& mean_shares() const { return mean_shares_; }

  std::map<size_t, Term> losses(const Inputs& inputs) {
    places_ = {&context_, {inputs.places}};
    real_ = at_least(places_, 0);
    const auto wanted = [&](size_t loss) { return owner_.settings_.weights.at(loss) > 0; };
    std::map<size_t, Term> found;
    if (wanted(kBalance)) found[kBalance] = balance();
    if (wanted(kTemporal) || wanted(kRouterLocality)) {
      const Term before = mean_shares_.row_range(0, real_.rows() - 1);
      const Term after = mean_shares_.row_range(1, real_.rows() - 1);
      const Term change = after - before;
      const Term pairs = goes_on(1);
      found[kTemporal] = mean(sum_columns(change * change), pairs);
      found[kRouterLocality] = mean(surprise(after, largest(before, routing_.rule.chosen)), pairs);
    }
    if (wanted(kLookahead)) add_lookahead(found);
    if (wanted(kAnchor)) {
      const Term anchor{&context_, {owner_.anchor_.row_range(0, real_.rows())}};
      found[kAnchor] = mean(sum_columns(mean_shares_ * (safe_log(mean_shares_) - safe_log(anchor))), real_);
    }
    if (wanted(kClusterLocality)) found[kClusterLocality] = cluster_locality(inputs.batch);
    std::vector<Term> costs;
    for (const Tap& tap : context_.taps.loops) costs.push_back(ops::drain(context_, tap));
    if (!costs.empty()) {
      const Term all = mean_of(costs);
      for (const int64_t loss : {kPonder, kDrift, kCurvature})
        found[loss] = mean(all.col_range(loss - kPonder, 1), real_);
    }
    std::erase_if(found, [&](const auto& entry) { return !wanted(entry.first); });
    return found;
  }

 private:
  Term shares_of(const Tap& tap) const {
    const Term logits = ops::drain(context_, tap);
    return routing_.rule.sigmoid ? normalized(sigmoid(logits)) : softmax(logits);
  }

  Term choices(size_t call) {
    Term& marked = choices_[call];
    if (marked) return marked;
    const Parameter* bias = routing_.calls[call].bias;
    const ops::Routed routed = ops::route(context_, {context_.taps.routers[call].value},
                                          bias != nullptr ? bias->weight.value : Tensor{}, routing_.rule);
    return marked = ops::marks(context_, routed.experts, routing_.experts);
  }

  // For all tokens but the last `steps`: 1 if its sequence has that many more.
  Term goes_on(int64_t steps) const {
    return at_least(places_.row_range(steps, places_.rows() - steps), static_cast<float>(steps));
  }

  Term balance() {
    const Term tokens = total(real_);
    Term sum;
    for (size_t call = 0; call < shares_.size(); ++call)
      sum += sum_rows(choices(call) * real_) * sum_rows(shares_[call] * real_);
    return static_cast<float>(routing_.experts) * total(sum) / (tokens * tokens);
  }

  Term routing_to_predict(int64_t group) const {
    std::vector<Term> first_passes;
    for (size_t call = 0; call < shares_.size(); ++call) {
      const Routing::Call& own = routing_.calls[call];
      if (own.pass == 0 && (routing_.lookahead_layers.empty() || own.layer == routing_.lookahead_layers[group]))
        first_passes.push_back(shares_[call].detached());
    }
    return mean_of(first_passes);
  }

  void add_lookahead(std::map<size_t, Term>& found) const {
    const int64_t groups = routing_.lookahead_groups();
    const int64_t steps = routing_.lookahead_steps;
    const int64_t experts = routing_.experts;
    const int64_t tokens = real_.rows();
    const Term logits = ops::drain(context_, context_.taps.lookahead);
    const Term predicted =
        softmax(logits.reshaped(tokens * (steps + 1) * groups, experts)).reshaped(tokens, logits.cols());
    const float each = 1 / static_cast<float>(groups * steps);
    for (int64_t group = 0; group < groups; ++group) {
      const Term truth = routing_to_predict(group);
      const Term chosen = largest(truth, routing_.rule.chosen);
      Term any_guess;
      Term any_chosen;
      for (int64_t step = 1; step <= std::min(steps, tokens - 1); ++step) {
        const Term guess = predicted.col_range((step * groups + group) * experts, experts).row_range(0, tokens - step);
        const Term counted = goes_on(step);
        found[kLookahead] += -each * mean(sum_columns(truth.row_range(step, tokens - step) * safe_log(guess)), counted);
        found[kLookaheadTopK] += each * mean(surprise(guess, chosen.row_range(step, tokens - step)), counted);
        if (tokens <= steps) continue;
        const Term own_guess = guess.row_range(0, tokens - steps);
        const Term own_chosen = chosen.row_range(step, tokens - steps);
        any_guess = any_guess ? larger(any_guess, own_guess) : own_guess;
        any_chosen = any_chosen ? larger(any_chosen, own_chosen) : own_chosen;
      }
      if (any_guess)
        found[kLookaheadUnion] +=
            1 / static_cast<float>(groups) * mean(surprise(any_guess, any_chosen), goes_on(steps));
    }
  }

  Term mass_by_cluster() {
    std::vector<Term> masses;
    for (size_t call = 0; call < shares_.size(); ++call) {
      const Term shares =
          context_.taps.routers_alone.empty() ? shares_[call] : shares_of(context_.taps.routers_alone[call]);
      masses.push_back(owner_.settings_.clusters.dispatched_mass ? normalized(shares * choices(call)) : shares);
    }
    return {&context_, ops::linear(context_, mean_of(masses).var, {.weight = {owner_.membership_}})};
  }

  // Each unit has a slot among as many as there are tokens, and empty slots weigh nothing.
  Term cluster_locality(const Batch& batch) {
    const RouterLossSettings::Clusters& clusters = owner_.settings_.clusters;
    const Tensor units = context_.lasting(DType::I32, 1, real_.rows());
    context_.launch(kernel::NumberUnits{batch.ids, batch.positions, clusters.by_documents ? 0 : -1,
                                        static_cast<int32_t>(clusters.window), !clusters.by_documents, units});
    const Term sizes = sum_rows_by(real_, units, real_.rows());
    const Term weights = sizes / larger(total(sizes), 1);
    const Term shares = sum_rows_by(mass_by_cluster() * real_, units, real_.rows()) / larger(sizes, 1);
    const auto per_nat = static_cast<float>(1 / std::log(static_cast<double>(clusters.count)));
    const Term spread =
        clusters.budget > 0 ? sum_columns(shares * (1 - largest(shares, clusters.budget))) : per_nat * entropy(shares);
    const Term loss = (1 - per_nat * entropy(sum_rows(weights * shares))) + total(weights * spread);
    return loss * at_least(total(at_least(sizes, 1)), 2);
  }

  const RouterLosses& owner_;
  Context& context_;
  const Routing& routing_;
  std::vector<Term> shares_;  // for each call
  std::map<size_t, Term> choices_;
  Term mean_shares_, places_, real_;
};

RouterLosses::RouterLosses(Context& context, const Routing& routing, const RouterLossSettings& settings,
                           int64_t most_tokens)
    : context_(context), routing_(routing), settings_(settings) {
  Arena& kept = context.workspace()[Region::Optimizer];
  if (settings.weights[kAnchor] > 0) anchor_ = kept.take(DType::F32, most_tokens, routing.experts);
  if (settings.weights[kClusterLocality] == 0) return;
  membership_ = kept.take(DType::F32, settings.clusters.count, routing.experts);
  std::vector<float> members(static_cast<size_t>(membership_.count()));
  for (int64_t expert = 0; expert < routing.experts; ++expert)
    members[cluster_of(expert, routing.experts, settings.clusters.count) * routing.experts + expert] = 1;
  context.stream().upload(membership_, members.data());
}

void RouterLosses::open_taps(int64_t tokens) const {
  const auto open = [&](int64_t width) {
    return Tap{context_.lasting(DType::F32, tokens, width),
               context_.computes_gradients() ? context_.lasting(DType::F32, tokens, width) : Tensor{}};
  };
  const auto& weights = settings_.weights;
  Taps& taps = context_.taps;
  while (taps.routers.size() < routing_.calls.size()) taps.routers.push_back(open(routing_.experts));
  if (!context_.computes_gradients()) return;
  if (weights[kClusterLocality] > 0 && settings_.clusters.trains_router_alone) {
    while (taps.routers_alone.size() < routing_.calls.size()) taps.routers_alone.push_back(open(routing_.experts));
  }
  if (weights[kLookahead] > 0) taps.lookahead = open(routing_.lookahead_width());
  if (weights[kPonder] + weights[kDrift] + weights[kCurvature] > 0) {
    while (taps.loops.size() < routing_.loops) taps.loops.push_back(open(kCount - kPonder));
  }
}

void RouterLosses::keep_as_anchor() const {
  const Tensor shares = Pass(*this).mean_shares().var.value;
  context_.launch(kernel::Copy{shares, anchor_.row_range(0, shares.rows)});
}

Tensor RouterLosses::add(const Inputs& inputs) const {
  const Tensor values = context_.lasting(DType::F32, 1, kCount);
  context_.launch(kernel::Zero{values});
  Term sum;
  for (const auto& [index, loss] : Pass(*this).losses(inputs)) {
    context_.launch(kernel::Copy{loss.var.value, values.col_range(static_cast<int64_t>(index), 1)});
    sum += settings_.weights.at(index) * loss;
  }
  context_.add_gradient(sum.var, inputs.weight);
  return values;
}

}  // namespace ferrule
