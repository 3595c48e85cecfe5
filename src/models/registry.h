#pragma once

#include <memory>
#include <string>

#include "models/family.h"

namespace ferrule {

// The decoder's own settings: a multimodal checkpoint's text_config, with what only the top level says. Any other
// config is returned as it is. The functions below take either form.
Config decoder_config(const Config& config);
// That, with its family's values for the settings that it leaves out.
Config with_family_defaults(const Config& config);

// The family that model_type names. Throws InputError if there is none.
const Family& family_of(const Config& config);
bool is_known_family(const Config& config);
// The model_types of the families for which `wanted` holds, separated by commas.
std::string family_names(bool (*wanted)(const Family& family));

// Throws InputError for any setting that we would not honour.
std::unique_ptr<Model> make_model(const Config& config, const StoredForm& stored = {});

// Takes out of a decoder's config what the weights that we write no longer have: their old quantization, and the layers
// that predict further tokens.
void drop_unwritten_parts(Json& config);

}  // namespace ferrule
