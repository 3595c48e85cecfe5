#pragma once

#include "checkpoint/gguf.h"
#include "nn/config.h"
#include "text/model_text.h"

namespace ferrule {

// Adds the tokenizer, special tokens and chat templates. GGUF names a tokenizer's rules instead of holding
// them, so this throws InputError for rules that llama.cpp has no name for.
void add_gguf_vocabulary(const TextOptions& options, const Config& config, gguf::Metadata& metadata);

}  // namespace ferrule
