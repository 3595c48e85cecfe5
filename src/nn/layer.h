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

// x += scale * mixer(norm(x)), and then x += scale * feed_forward(norm(x)).
Maker<Layer> pre_norm_layer(NormSettings norm, Maker<TokenMixer> mixer, Maker<FeedForward> feed_forward,
                            float branch_scale = 1);

}  // namespace ferrule
