#pragma once

#include <string>
#include <string_view>

#include "core/json.h"

// Values as the templates of Gemma 4 and LFM2 write them in a call.
namespace ferrule::text {

// It stands on both sides of a string, in which nothing is escaped.
constexpr std::string_view kGemmaQuote = "<|\"|>";

// Whether the parser reads it back as one name without quotes.
bool is_bare_key(std::string_view key);
// The order of Jinja's dictsort, in which Gemma has seen the keys of every object.
bool sorts_before(std::string_view left, std::string_view right);

std::string gemma_key(std::string_view key);
std::string gemma_literal(const Json& value);
// Strings and constants as in Python, and lists and objects as JSON.
std::string python_literal(const Json& value);

}  // namespace ferrule::text
