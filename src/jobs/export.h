#pragma once

#include <filesystem>
#include <optional>
#include <span>

#include "plan/runtime.h"

namespace ferrule {

// Reads all that export_trained() writes beside the trained tensors. choose_trained_parts() calls it.
void prepare_export(Runtime& runtime, const std::optional<ModelText>& text);
// The bytes of all that: tokenizer, template and configs, and the frozen tables of an adapter that is continued.
size_t exported_text_bytes(Runtime& runtime);

// Writes trained tensors as PEFT reads an adapter or, if the runtime has none, as transformers reads a model.
// The weights come last, so a folder that has them is complete.
void export_trained(Runtime& runtime, std::span<const NamedTensor> tensors, const std::filesystem::path& folder);

// As those files name them: experts are laid out as their family's makers do, and an adapter's tensors have PEFT's
// prefix.
std::vector<NamedTensor> as_exported(const ModelSource& source, std::span<const NamedTensor> tensors);

// The name of that last file.
const char* trained_weights_file(Runtime& runtime);

}  // namespace ferrule
