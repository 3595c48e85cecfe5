#pragma once

#include "convert/stream.h"
#include "text/model_text.h"

namespace ferrule {

// A folder as transformers reads it (format "hf") or as mlx-lm does ("mlx").
ConversionPlan plan_folder(const ConvertSource& source, const ConvertOptions& options, const TextOptions& text);

}  // namespace ferrule
