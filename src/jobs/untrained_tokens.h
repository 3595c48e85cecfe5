#pragma once

#include <cstdint>
#include <vector>

#include "placement/model_source.h"
#include "text/model_text.h"

namespace ferrule {

// Those of the end mark and the template's other control tokens whose rows in the embedding or the head were never
// trained, as in most base models. LoRA cannot tell such a token from others like it. Sorted; it reads few rows.
std::vector<int32_t> find_untrained_tokens(const ModelSource& source, const ModelText& text);

}  // namespace ferrule
