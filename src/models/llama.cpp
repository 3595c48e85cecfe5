// Llama, and Mistral, which adds a sliding window.

#include <array>

#include "models/family.h"
#include "nn/mlp.h"

namespace ferrule {
namespace {

GroupedSettings read_attention(const Config& config) {
  GroupedSettings attention = read_grouped_attention(config);
  if (config.text("model_type") == "llama") return attention;
  if (config.has("layer_types")) config.refuse("layer_types", "but mistral with layer types is not supported");
  attention.qkv_bias = attention.output_bias = false;
  return attention.with_window(read_sliding_window(config));
}

std::unique_ptr<Model> make(const Config& config, const StoredForm& stored) {
  const NormSettings norm = read_norm(config);
  const bool mlp_bias = config.text("model_type") == "llama" && config.flag("mlp_bias", false);
  const Maker<Layer> layer = pre_norm_layer({norm}, grouped_attention(read_attention(config)),
                                            mlp({config.size("intermediate_size"), mlp_bias}));
  return make_decoder(config, stored, {.layer = [&](size_t) -> const Maker<Layer>& { return layer; }, .head = {norm}});
}

void spell_out(const Config& config, Json& written) {
  spell_out_attention_for_mlx(config, read_attention(config), written);
}

GgufForm gguf_form(const Config& config) { return {"llama", read_attention(config), true}; }

constexpr std::array kFamilies = {
    Family{.model_type = "llama", .make = make, .spell_out_for_mlx = spell_out, .gguf_form = gguf_form},
    Family{.model_type = "mistral",
           .make = make,
           .defaults = R"({"max_position_embeddings": 131072})",
           .spell_out_for_mlx = spell_out,
           .gguf_form = gguf_form}};

}  // namespace

std::span<const Family> llama_families() { return kFamilies; }

}  // namespace ferrule
