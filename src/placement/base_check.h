#pragma once

#include "placement/model_source.h"

// Whether an adapter belongs on a model. These read a few rows of the layers that the model keeps.
namespace ferrule {

// Of the checkpoint's own weights. Empty where they are random.
WeightSamples sample_base(const ModelSource& source);

// Throws InputError if the adapter is fused into the model already, or records another base.
void check_base(const ModelSource& source, const StoredAdapter& adapter);

}  // namespace ferrule
