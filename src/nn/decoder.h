#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nn/head.h"
#include "nn/layer.h"
#include "nn/lookahead.h"
#include "nn/rope.h"

namespace ferrule {

// A family's description of its network.
struct DecoderPlan {
  float embedding_scale = 1;
  bool rounds_embedding_scale = false;  // to the model's type
  Maker<LayerInputs> layer_inputs;      // optional
  std::function<Maker<Layer>(size_t index)> layer;
  HeadSettings head;
  bool reads_activation = false;  // else hidden_act must be silu
};

// An embedding, a stack of layers, and a head.
class Decoder final : public Model {
 public:
  enum class Use : uint8_t { Reads, Writes };

  Decoder(const Config& config, const StoredForm& stored, const DecoderPlan& plan);

  // Returns its place among PassInputs::rotations. Mixers with the same RoPE share a table.
  size_t declare_rope(const Rope& rope);
  // For a value with a row for each token that one layer, or the LayerInputs, writes and later ones read. Returns its
  // place in the Bundle. Without a `dtype` it has the model's, and must be made by Context::make_lasting().
  size_t declare_carried(const std::string& name, int64_t cols, Use use, std::optional<DType> dtype = {});

  Bundle embed(Context& context, const Batch& batch) const override;
  Bundle run_layers(Context& context, const Batch& batch, Bundle state, size_t first, size_t last) const override;
  Var finish(Context& context, const Bundle& state) const override;
  std::vector<BorderPart> border_before(size_t layer, DType dtype) const override;

 private:
  struct RopeTable {
    const Parameter* frequencies;
    float magnitude;
  };
  struct Carried {
    std::string name;
    int64_t cols;
    std::optional<DType> dtype;
    std::vector<std::pair<size_t, Use>> uses;  // by layer, in order
  };

  void declare_lookahead(const Config& config);
  void set_aside_prediction_layers(const Config& config);

  float embedding_scale_;
  bool rounds_embedding_scale_;
  std::vector<RopeTable> ropes_;
  std::vector<Carried> carried_;
  std::unique_ptr<LayerInputs> layer_inputs_;
  std::vector<std::unique_ptr<Layer>> layers_;
  std::unique_ptr<Head> head_transform_;
  std::optional<LookaheadHead> lookahead_;
};

inline std::unique_ptr<Model> make_decoder(const Config& config, const StoredForm& stored, const DecoderPlan& plan) {
  return std::make_unique<Decoder>(config, stored, plan);
}

}  // namespace ferrule
