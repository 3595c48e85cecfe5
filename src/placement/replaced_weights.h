#pragma once

#include <map>
#include <string>

#include "checkpoint/adapter/stored_adapter.h"
#include "nn/model.h"

namespace ferrule {

// The tensors of a model that an adapter brings its own values for, as PEFT would arrange them.
struct ReplacedWeights {
  struct Replacement {
    const StoredTensor* tensor = nullptr;
    bool trained = false;  // it is one of modules_to_save

    bool operator==(const Replacement&) const = default;
  };

  ReplacedWeights() = default;
  // Throws InputError if the adapter does not fit the model, which is as its checkpoint has it.
  ReplacedWeights(const StoredAdapter& adapter, const Model& base);

  // Null if the tensor stays the model's.
  const Replacement* find(const std::string& name) const;

  std::map<std::string, Replacement> by_name;
  int64_t vocab_size = 0;
  bool tied = false;  // a tied head parts from the embedding where only one of them is trained
};

}  // namespace ferrule
