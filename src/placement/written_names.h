#pragma once

#include "checkpoint/stored_names.h"
#include "nn/config.h"

namespace ferrule {

// The names by which other programs know a model's tensors, and so the names in the files that we write for them.
struct WrittenNames {
  StoredNames transformers;
  StoredNames peft;
  StoredNames mlx;  // of models and adapters alike

  // A checkpoint is multimodal if its config or its files are. The names of an unknown family are the plain ones.
  static WrittenNames of_model(const Config& config, const TensorFiles* files = nullptr);
  // Where only an adapter's own names tell about its base.
  static WrittenNames of_adapter(const StoredNames& own);
};

}  // namespace ferrule
