#pragma once

#include "engine/train_options.h"

namespace ferrule {

// Creates or opens the adapter, if one is to be trained, and marks the parameters that are.
void choose_trained_parts(Runtime& runtime, bool full, const LoraOptions& lora);

}  // namespace ferrule
