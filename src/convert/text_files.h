#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/staged_output.h"
#include "nn/config.h"
#include "text/model_text.h"

// The tokenizer, chat template and generation settings of a model with an adapter, as files to write beside weights.
namespace ferrule {

// Empty if the tokenizer is missing or of a kind that Ferrule lacks, since its files can still be copied.
std::optional<ModelText> load_text_to_copy(const TextOptions& options);

enum class TextOutput : uint8_t { Model, Adapter };

// Files are copied as they are wherever they say the right thing. If the stop tokens are more than the files list, they
// are added to generation_config.json and to `config`, the config.json that goes with them.
std::vector<PlannedFile> text_files(const TextOptions& options, const std::optional<ModelText>& text, TextOutput output,
                                    Json& config);

// The templates in force, by name, also where Ferrule cannot run them.
std::map<std::string, std::string> template_sources(const TextOptions& options, const std::optional<ModelText>& text);

// The model's generation_config.json, with the adapter's settings over it.
Config read_generation_config(const TextOptions& options);

// Whether the adapter brings no tokenizer, or a copy of the model's.
bool uses_models_tokenizer(const TextOptions& options);

}  // namespace ferrule
