#pragma once

#include <functional>
#include <memory>
#include <string>

#include "nn/model.h"
#include "nn/rope.h"

namespace ferrule {

// What a config comes to, with its family's defaults.
struct DecoderSettings {
  // Empty unless attention is grouped. Its window is 0 unless some layer sees fewer tokens than the context.
  ops::AttentionShape attention;
  double norm_eps = 0;
  Rope rope;
};

struct MixerInputs {
  Batch batch;
  Tensor rotation;
  Tensor chosen_keys;  // absent where attention is dense
};

// The part of a layer in which tokens see each other.
class TokenMixer {
 public:
  virtual ~TokenMixer() = default;
  // Where it leaves or finds the keys chosen for each token, given where the layer before did.
  virtual Tensor place_chosen_keys(Context& /*context*/, const Batch& /*batch*/, const Tensor& earlier) const {
    return earlier;
  }
  // How many keys it attends to that an earlier layer chose.
  virtual int64_t borrowed_keys() const { return 0; }
  virtual Var operator()(Context& context, const Var& x, const MixerInputs& inputs) const = 0;
};

// The part of a layer that takes each token alone.
class FeedForward {
 public:
  virtual ~FeedForward() = default;
  virtual Var operator()(Context& context, const Var& x) const = 0;
};

struct LayerParts {
  std::unique_ptr<TokenMixer> mixer;
  std::unique_ptr<FeedForward> feed_forward;
};

// "model.layers.3."
std::string layer_prefix(size_t layer);

// Pre-norm layers, whose parts `declare` makes.
std::unique_ptr<Model> make_decoder(const Config& config, const DecoderSettings& settings,
                                    const std::function<LayerParts(Model& model, size_t layer)>& declare);

// Throws InputError if the model is no such decoder.
const DecoderSettings& decoder_settings(const Model& model);

}  // namespace ferrule
