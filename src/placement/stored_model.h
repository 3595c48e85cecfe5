#pragma once

#include <map>
#include <string>

#include "checkpoint/stored_rows.h"
#include "models/registry.h"

// Finds a model's tensors in a checkpoint, in whichever of its family's forms that has them.
namespace ferrule {

struct StoredModel {
  std::map<std::string, StoredRows> rows;  // by the names of the parameters' slices
  bool lacks_optional_parts = false;
  bool has_vision_tower = false;

  // Throws InputError for a tensor that is missing or does not fit. `config` is the decoder's.
  static StoredModel open(const Model& model, const Config& config, const TensorFiles& files, const StoredNames& names);
};

// Like transformers, keeps a stored head that differs from the embedding it is said to be tied to.
Config untie_if_needed(Config config, const TensorFiles& files, const StoredNames& names);

}  // namespace ferrule
