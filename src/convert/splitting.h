#pragma once

#include <string>

#include "core/json.h"

// How a tokenizer.json prepares text for its merges, in llama.cpp's terms. Both throw InputError that names a step
// which llama.cpp would not take.
namespace ferrule {

// For byte-level BPE: the name of the built-in rule that splits words in the same way.
std::string gguf_pre_tokenizer_name(const Json& tokenizer);
// For BPE with byte fallback: whether a space goes before the text.
bool gguf_adds_space_prefix(const Json& tokenizer);

}  // namespace ferrule
