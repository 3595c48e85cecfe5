#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "placement/replaced_weights.h"
#include "placement/stored_model.h"
#include "placement/written_names.h"

namespace ferrule {

class RandomExperts;

// How a model is to be held in memory.
struct Precision {
  std::optional<DType> dtype;  // else the checkpoint's own
  std::string quantize;        // a name for parse_weight_format; if empty or "none", weights stay as they are stored
  bool layers_only = false;    // spare the embedding and head, as QLoRA does

  bool quantizes() const { return !quantize.empty() && quantize != "none"; }
  // Unless `quantize` says otherwise, with the quantization that the adapter was trained on.
  Precision as_trained(const std::optional<AdapterRecord>& record, bool checkpoint_is_quantized) const;
  void fields(auto& io) { io(dtype, quantize, layers_only); }
};

// What can take a LoRA: projections and experts, and then the embedding and the head.
std::vector<StoredAdapter::Projection> projections_of(const Model& model);

// A model, its adapter, and where their values come from. Everything that can be wrong with the files is found
// here, before any device memory is taken. It gives each slice of a parameter its format.
class ModelSource {
 public:
  // Without `weights` the values are made from the seed. The weights that `adapter` brings take the place of the
  // model's, and its matrices come with add_stored_adapter(). With `may_lack_head`, a bare decoder gives a model
  // without a head.
  ModelSource(const Config& config, std::optional<TensorFiles> weights, const Precision& precision, uint64_t seed,
              std::shared_ptr<const StoredAdapter> adapter = nullptr, bool may_lack_head = false);

  // Makes random weights fit to be trained from: independent, unrounded and of the config's spread.
  void draw_for_training();
  // Sends offloaded weights to the spill file, where no later write to the checkpoint reaches them.
  void copy_offloaded_weights() { reads_in_place_ = false; }
  // `config` is its own, perhaps with another dropout, or with token rows that start as the model's.
  void add_stored_adapter(const AdapterConfig& config);
  // An untrained adapter on the modules that the config's targets name.
  void create_adapter(const AdapterConfig& config);

  Model& model() { return *model_; }
  const Model& model() const { return *model_; }
  // The decoder's own; see decoder_config().
  const Config& config() const { return config_; }
  const WrittenNames& written_names() const { return written_names_; }
  DType dtype() const { return dtype_; }
  const std::optional<AdapterConfig>& adapter() const { return adapter_; }
  const StoredAdapter* stored_adapter() const { return stored_adapter_.get(); }
  const ReplacedWeights& replaced() const { return replaced_; }
  // Of the checkpoint, whatever an adapter makes of it.
  bool base_is_tied() const { return base_is_tied_; }
  // A tensor as the checkpoint has it, and as the adapter has it if that replaces it. Null where values are random.
  const StoredRows* base_rows(const std::string& name) const;
  const StoredRows* stored_rows(const std::string& name) const;
  // Whether the config asks for a lookahead head that the checkpoint lacks, and that is then random.
  bool has_new_lookahead_head() const { return stored_.lacks_optional_parts; }
  // A checkpoint's vision tower is neither loaded nor written again.
  bool has_vision_tower() const { return stored_.has_vision_tower; }
  // The quantized formats in use, such as "affine4"; empty if there are none.
  std::string quantization() const;
  // For weights that were opened from a list of shards: those that a parameter is read from, and opening one.
  std::set<std::string> shards_for(const Parameter& parameter) const;
  void attach_shard(const std::filesystem::path& folder, const std::string& name) { weights_->attach(folder, name); }
  // Tells checkpoints of the same shape apart, from the start of each tensor.
  uint64_t fingerprint() const;
  // Differs whenever the values may: in the config, the files, the seed, the formats or the adapter.
  std::string identity() const;

  // Gives a slice's values in any format. Several threads may use it at once.
  RowReader reader(const Parameter& parameter, const Parameter::Slice& slice) const;
  // Of random values, the format that they are given.
  WeightFormat stored_format(const Parameter::Slice& slice) const;
  // Whether reading it in its format takes no more than a copy or a cast, so that it can be read for every use.
  bool is_stored_ready(const Parameter::Slice& slice) const;

 private:
  void declare_model(bool has_head);
  RowReader random_reader(const NamedTensor& tensor, float gain) const;
  void replace_weights();
  TableChoices choose_tables(const AdapterConfig& config, const LoraChoice& choose) const;
  RowReader adapter_reader(const Parameter& parameter, const Parameter::Slice& slice) const;
  void add_adapter(const AdapterConfig& config, const LoraChoice& choose);
  void choose_formats(const Precision& precision);

  std::optional<TensorFiles> weights_;
  WrittenNames written_names_;
  StoredNames names_;
  Config config_;
  uint64_t seed_;
  std::unique_ptr<Model> model_;
  StoredModel stored_;
  std::shared_ptr<RandomExperts> random_experts_;
  DType stored_dtype_;
  DType dtype_;
  bool reads_in_place_ = true;
  std::optional<AdapterConfig> adapter_;
  std::shared_ptr<const StoredAdapter> stored_adapter_;
  ReplacedWeights replaced_;
  std::map<std::string, StoredRows> replacements_;
  bool base_is_tied_ = false;
};

}  // namespace ferrule
