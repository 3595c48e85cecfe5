#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nn/config.h"
#include "nn/experts.h"
#include "nn/linear.h"
#include "nn/state.h"
#include "nn/table_adapters.h"
#include "ops/attention.h"
#include "ops/head.h"

namespace ferrule {

// The layers from `first` up to `end`.
struct LayerSpan {
  size_t first = 0;
  size_t end = 0;

  bool operator==(const LayerSpan&) const = default;
};

// One of the tensors that pass from a layer to the next. It has a row for each token, and no columns if it is not read.
struct BorderPart {
  DType dtype = DType::F32;
  int64_t cols = 0;
};

// What router losses and prefetching know of a model. Its lists are in the order of a pass's Taps.
struct Routing {
  struct Call {
    size_t layer = 0;
    int64_t pass = 0;  // through a looped layer
    const Parameter* bias = nullptr;
  };

  int64_t experts = 0;
  ops::RoutingRule rule;
  std::vector<Call> calls;
  size_t loops = 0;
  bool has_stand_in = false;  // it was trained to use its shared experts in place of one that is missing
  // The lookahead head's logits are [lookahead_steps + 1, groups, experts]. Each of these layers has a group, and if
  // there are none, all share one.
  int64_t lookahead_steps = 0;
  std::vector<size_t> lookahead_layers;

  int64_t lookahead_groups() const { return std::max<int64_t>(1, std::ssize(lookahead_layers)); }
  int64_t lookahead_width() const { return (lookahead_steps + 1) * lookahead_groups() * experts; }
};

int64_t read_cluster_count(const Config& config, const Routing& routing);
// Clusters are runs of experts of nearly equal size, the larger first.
constexpr int64_t cluster_of(int64_t expert, int64_t experts, int64_t clusters) {
  const int64_t size = experts / clusters;
  const int64_t larger = experts % clusters;
  return expert < larger * (size + 1) ? expert / (size + 1) : (expert - larger) / size;
}

// What a family may know of the checkpoint, for parts that can be stored in more than one form.
struct StoredForm {
  std::function<bool(const std::string& name)> has_tensor = [](const std::string&) { return false; };
  bool has_head = true;  // false for a bare decoder, which only embeds
};

// "model.layers.3."
std::string layer_prefix(size_t layer);

// An architecture: its parameters, and one forward function that serves training, prefill, decode and planning.
// Constructing one takes no device memory.
class Model {
 public:
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  // The hidden states that the head reads.
  Var forward(Context& context, const Batch& batch) const;

  virtual Bundle embed(Context& context, const Batch& batch) const = 0;
  virtual Bundle run_layers(Context& context, const Batch& batch, Bundle state, size_t first, size_t last) const = 0;
  virtual Var finish(Context& context, const Bundle& state) const = 0;
  // The Bundle that this layer starts from. Throws InputError if the architecture cannot be cut.
  virtual std::vector<BorderPart> border_before(size_t layer, DType dtype) const;

  // As a stage of a pipeline, a model has memory for these layers alone. The first stage has the embedding too, and the
  // last one the head.
  void keep_only(LayerSpan layers) { kept_ = layers; }
  LayerSpan kept() const { return kept_; }
  bool keeps(const Parameter& parameter) const { return belongs_to(kept_, parameter); }
  bool keeps(const Linear& linear) const { return belongs_to(kept_, linear); }
  bool belongs_to(LayerSpan layers, const Parameter& parameter) const;
  bool belongs_to(LayerSpan layers, const Linear& linear) const { return belongs_to(layers, linear.owner()); }
  // All states, of which those of other layers have no width.
  std::vector<MixerState> states_of(LayerSpan layers) const;

  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  // A bare decoder has none, and head() then throws.
  bool has_head() const { return head_ != nullptr; }
  ops::OutputHead head() const;
  bool is_embedding(const Parameter& parameter) const { return &parameter == embedding_; }
  bool is_head(const Parameter& parameter) const { return &parameter == head_; }
  bool head_is_tied() const { return head_ == embedding_; }
  int64_t vocab_size() const { return embedding_->rows(); }
  int64_t hidden_size() const { return embedding_->cols(); }
  int64_t max_context() const { return max_context_; }
  const std::vector<MixerState>& states() const { return states_; }
  size_t layer_count() const { return layer_count_; }
  Routing& routing() { return routing_; }
  const Routing& routing() const { return routing_; }

  // Prefixes of the tensors that its checkpoints may have, and that it does not use.
  const std::vector<std::string>& set_aside() const { return set_aside_; }

  // What can take an adapter.
  const std::deque<Linear>& linears() const { return linears_; }
  const std::deque<Experts>& experts() const { return experts_; }
  void add_adapter(const LoraChoice& choose, float dropout, const TableChoices& tables = {});
  const TableAdapters& table_adapters() const { return table_adapters_; }

  static constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
  static constexpr const char* kHeadName = "lm_head.weight";

  // For the parts of an architecture, while it is constructed. What they declare belongs to the last owner that was
  // set.
  void set_owner(Owner owner) { declaring_ = owner; }
  const Parameter* declare(Parameter parameter);
  const Linear* declare_linear(std::vector<Linear::Projection> projections, int64_t inputs,
                               const LinearTraits& traits = {});
  const Experts* declare_experts(const ExpertsShape& shape);
  const Parameter* declare_norm(const std::string& module, int64_t width, float offset = 0);
  const Parameter* declare_constant(const std::string& name, std::vector<float> values);
  // Returns the index of the mixer's cache. Mixers that give the same name share one, and each rank that has one of
  // them fills its own copy.
  size_t declare_state(MixerState state, const std::string& shared_name = "");
  void declare_set_aside(std::string prefix) { set_aside_.push_back(std::move(prefix)); }

 protected:
  // Declares the embedding and the head's matrix.
  Model(const Config& config, const StoredForm& stored);

  // The embedding's rows for the batch, with any adapter.
  Var look_up(Context& context, const Batch& batch, DType dtype) const;

  Parameter* embedding_;
  size_t layer_count_;
  int64_t max_context_ = 0;
  float logit_soft_cap_ = 0;
  Owner declaring_;

 private:
  bool belongs_to(LayerSpan layers, Owner owner) const;

  LayerSpan kept_;
  Parameters parameters_;
  std::deque<Linear> linears_;
  std::deque<Experts> experts_;
  const Parameter* head_ = nullptr;
  TableAdapters table_adapters_;
  std::vector<MixerState> states_;
  std::map<std::string, size_t> shared_states_;
  std::vector<std::string> set_aside_;
  Routing routing_;
};

size_t read_layer_count(const Config& config);

}  // namespace ferrule
