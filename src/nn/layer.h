#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "nn/norm.h"

namespace ferrule {

class Decoder;

// The places in a Decoder's Bundle. A layer's update joins the residual stream in the next norm, which saves a pass
// over both. The values of Decoder::declare_carried() follow.
enum BundleSlot : uint8_t { kResidual, kUpdate, kFirstCarried };

// What all layers of a pass read.
struct PassInputs {
  Batch batch;
  std::vector<Tensor> rotations;  // for each of Decoder::declare_rope()
};

class Layer {
 public:
  virtual ~Layer() = default;
  virtual Bundle operator()(Context& context, Bundle state, const PassInputs& inputs) const = 0;
};

// The part of a layer in which tokens see each other. Of `carried` it touches only the slots that it declared.
class TokenMixer {
 public:
  virtual ~TokenMixer() = default;
  virtual Var operator()(Context& context, const Var& x, const PassInputs& inputs, Bundle& carried) const = 0;
};

// The part of a layer that takes each token alone.
class FeedForward {
 public:
  virtual ~FeedForward() = default;
  virtual Var operator()(Context& context, const Var& x) const = 0;
};

// Families compose makers. The decoder calls them in order, and each then declares its part's parameters.
template <class Part>
using Maker = std::function<std::unique_ptr<Part>(Decoder& model, size_t layer)>;

// What Decoder::embed() leaves for the layers besides the residual stream, in the slots that it declared.
class LayerInputs {
 public:
  virtual ~LayerInputs() = default;
  virtual void operator()(Context& context, const Batch& batch, Bundle& state) const = 0;
};

struct PreNormSettings {
  NormSettings norm;
  float branch_scale = 1;
  std::string mixer_norm = "input_layernorm";
  std::string feed_forward_norm = "post_attention_layernorm";
};

// x += branch_scale * mixer(norm(x)), and then x += branch_scale * feed_forward(norm(x)).
Maker<Layer> pre_norm_layer(const PreNormSettings& settings, Maker<TokenMixer> mixer, Maker<FeedForward> feed_forward);

// x += part(norm(x)), with a norm of that name.
Maker<Layer> one_part_layer(NormSettings norm, const std::string& norm_name, Maker<TokenMixer> part);
Maker<Layer> one_part_layer(NormSettings norm, const std::string& norm_name, Maker<FeedForward> part);

}  // namespace ferrule
