#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "server/fields.h"
#include "workers/model_pool.h"

// A request's prompts as token ids.
namespace ferrule::server {

using Prompt = std::vector<int32_t>;

// The tokens that fit the model now, which may be fewer than its config allows.
int64_t context_of(const ModelPool& pool, const ServedModel& model);

// Throws an overflow, with an estimate of their length, as soon as long texts are seen to be far past the context.
void refuse_if_plainly_too_long(const ModelPool& pool, const ServedModel& model,
                                std::span<const std::string_view> texts);
// With that check.
Prompt encode_prompt(const ModelPool& pool, const ServedModel& model, std::string_view text, bool add_special_tokens);

// The field holds a text or token ids, or a list of either.
std::vector<Prompt> read_prompts(const ModelPool& pool, const ServedModel& model, const Fields& body, const char* name,
                                 size_t most);

}  // namespace ferrule::server
