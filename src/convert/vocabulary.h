#pragma once

#include <filesystem>

#include "models/config.h"
#include "weights/gguf.h"

namespace ferrule {

// Adds the folder's tokenizer, special tokens and chat templates. GGUF names a tokenizer's rules instead of holding
// them, so this throws InputError for rules that llama.cpp has no name for.
void add_gguf_vocabulary(const std::filesystem::path& folder, const Config& config, gguf::Metadata& metadata);

}  // namespace ferrule
