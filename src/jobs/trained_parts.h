#pragma once

#include "jobs/train_options.h"

namespace ferrule {

// Creates or opens the adapter, if one is to be trained, and marks the parameters that are. It also reads
// what export_trained() writes beside them. All ranks call it together.
// `resumed` is the checkpoint that the run goes on from, or empty; only rank 0 needs it.
void choose_trained_parts(Runtime& runtime, const TrainOptions& options, const std::filesystem::path& resumed);

}  // namespace ferrule
