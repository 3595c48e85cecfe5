#pragma once

#include "nn/decoder.h"

// Short causal convolutions: the filter that other mixers start with, and a mixer that is little else.
namespace ferrule {

// The width of a filter, from that key.
int64_t read_taps(const Config& config, std::string_view key);

// A depthwise convolution's weights.
class ConvFilter {
 public:
  ConvFilter(Model& model, const std::string& module, int64_t channels, int64_t taps, bool has_bias = false);

  const Weight& weight() const { return weight_->weight; }
  Weight bias() const { return bias_ != nullptr ? bias_->weight : Weight{}; }

 private:
  const Parameter* weight_;
  const Parameter* bias_ = nullptr;
};

// out_proj(C * conv(B * u)) for [B | C | u] = in_proj(x), as a layer's "conv". `bias` is for all three modules.
Maker<TokenMixer> gated_short_conv(int64_t taps, bool bias);

}  // namespace ferrule
