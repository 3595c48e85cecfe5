#pragma once

#include <string>

#include "convert/stream.h"
#include "text/model_text.h"

namespace ferrule {

// One file as llama.cpp reads it. Throws InputError for a setting that llama.cpp would not honour.
ConversionPlan plan_gguf(const ConvertSource& source, const ConvertOptions& options, const TextOptions& text,
                         const std::string& file_name);

}  // namespace ferrule
