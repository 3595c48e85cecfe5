#pragma once

#include "convert/stream.h"

namespace ferrule {

// A folder as transformers reads it (format "hf") or as mlx-lm does ("mlx").
ConversionPlan plan_folder(const ConvertSource& source, const ConvertOptions& options);

}  // namespace ferrule
