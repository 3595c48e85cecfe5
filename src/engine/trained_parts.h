#pragma once

#include "engine/train_options.h"

namespace ferrule {

// Creates or opens the adapter, if one is to be trained, and marks the parameters that are.
// `resumed` is the checkpoint that the run goes on from, or empty.
void choose_trained_parts(Runtime& runtime, const TrainOptions& options, const std::filesystem::path& resumed);

}  // namespace ferrule
