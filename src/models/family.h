#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/stored_names.h"
#include "nn/grouped_attention.h"

namespace ferrule {

// What llama.cpp must be told of a model.
struct GgufForm {
  std::string_view architecture;
  GroupedSettings attention;        // its window is 0 unless some layer has one
  bool rotates_neighbours = false;  // llama.cpp's RoPE does, so the rows of q and k are reordered
};

// All that Ferrule knows of one model_type. Its functions get the decoder's own config, with the defaults filled in.
struct Family {
  std::string_view model_type;
  std::unique_ptr<Model> (*make)(const Config& config, const StoredForm& stored) = nullptr;

  // Its config.
  std::string_view defaults = "{}";         // those of transformers' class, where the parts' own differ
  std::string_view shared_defaults = "{}";  // further ones, which its relatives have too
  void (*complete)(const Config& config, Json& completed) = nullptr;  // adds values that follow from others
  std::string_view optional_keys;                                     // which --set may add; each stands between spaces
  std::string_view untrainable_keys;                                  // which must be 0 in training; likewise
  // The model_type of checkpoints that nest this decoder in text_config, and transformers' class for the decoder alone.
  std::string_view multimodal_type;
  std::string_view text_class;
  // Transformers and mlx-lm open a multimodal checkpoint as such even for text, and the decoder alone as that. So what
  // is written for them is nested where its source is.
  bool keeps_nesting = false;

  // What it can be exported to; null where it cannot. The first adds to `written` what mlx-lm reads otherwise than
  // transformers. Both throw InputError for a setting that the other program lacks.
  void (*spell_out_for_mlx)(const Config& config, Json& written) = nullptr;
  GgufForm (*gguf_form)(const Config& config) = nullptr;
  bool mlx_folds_norm_offsets = false;  // MLX's checkpoints hold 1 + weight for a zero-centred norm

  StoredNames stored_names;  // in its makers' checkpoints, and in those that we write for transformers
  StoredNames mlx_names;     // in MLX's, unless it is multimodal
};

// Whether each layer is of the `wanted` type or the `other`. A list may be longer than the model, so that a config can
// be cut by num_hidden_layers alone.
std::vector<bool> layers_of_type(const Config& config, const char* key, const std::vector<std::string>& types,
                                 std::string_view wanted, std::string_view other);

// True for the last layer of each run of `interval`.
std::vector<bool> every_nth_layer(const Config& config, size_t interval);

// Sets partial_rotary_factor at the top level: to its value in the RoPE settings, or else to the family's.
void complete_rotated_share(const Config& config, double usual, Json& completed);

// The settings that nearly every family must spell out for mlx-lm.
void spell_out_rope_for_mlx(const Config& config, const Rope& rope, Json& written);
void spell_out_attention_for_mlx(const Config& config, const GroupedSettings& attention, Json& written);

}  // namespace ferrule
