#pragma once

#include "plan/runtime.h"

// The files of a model that is split over ranks. Each rank plans with the tensors of all, and opens only its own.
namespace ferrule {

// A later rank's first step. It takes over what decides the result from rank 0's options, and finds its own folder.
// Returns a config if there are no weights to read. Throws InputError if its model is another.
std::optional<Config> adopt_model(Group& group, ModelOptions& options);

// Every rank's next step. On rank 0 it throws InputError if two ranks' copies of a file differ, or none has one.
std::optional<TensorFiles> agree_on_weights(Group& group, const std::filesystem::path& folder,
                                            const ModelOptions& options, const StoredAdapter* adapter);

// For each layer, a file that it needs and that this rank neither has nor can download; else an empty name.
// The embedding counts with the first layer, and the head with the last.
std::vector<std::string> lacking_files(Runtime& runtime);

// Those of the layers that the model keeps, downloaded if need be.
void attach_own_files(Runtime& runtime);

}  // namespace ferrule
