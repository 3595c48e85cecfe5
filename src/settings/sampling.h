#pragma once

#include "settings/table.h"

// The settings of sampling, for flags, requests over HTTP, a served model's settings and the library.
namespace ferrule::settings {

struct SamplingSetting {
  const char* key;
  const char* help;
  Range range;
  Range served;  // over HTTP, where clients expect the bounds of OpenAI's API
};

inline constexpr SamplingSetting kTemperature = {"temperature", "0 always takes the likeliest token", {0}, {0, 100}};
inline constexpr SamplingSetting kTopK = {"top_k", "Keep this many tokens; 0 keeps all", {0}, {0}};
inline constexpr SamplingSetting kTopP = {"top_p", "Keep the fewest tokens that have this probability", {0, 1}, {0, 1}};
inline constexpr SamplingSetting kMinP = {"min_p", "Drop tokens below this share of the likeliest", {0, 1}, {0, 1}};
inline constexpr SamplingSetting kRepetitionPenalty = {
    "repetition_penalty", "Divides the logits of tokens seen so far", {.above_lowest = true}, {0.01, 100}};
inline constexpr SamplingSetting kFrequencyPenalty = {
    "frequency_penalty", "Subtracted for each time a token was generated", {-1000, 1000}, {-2, 2}};
inline constexpr SamplingSetting kPresencePenalty = {
    "presence_penalty", "Subtracted once if it was", {-1000, 1000}, {-2, 2}};

// Calls visit(setting, field) for each of them, with the field of that name in `sampling`.
void for_each_sampling_setting(auto& sampling, const auto& visit) {
  visit(kTemperature, sampling.temperature);
  visit(kTopK, sampling.top_k);
  visit(kTopP, sampling.top_p);
  visit(kMinP, sampling.min_p);
  visit(kRepetitionPenalty, sampling.repetition_penalty);
  visit(kFrequencyPenalty, sampling.frequency_penalty);
  visit(kPresencePenalty, sampling.presence_penalty);
}

// Whether such a field, which may be optional, holds whole numbers.
template <class Field>
constexpr bool kIsWhole = std::is_same_v<Field, int64_t> || std::is_same_v<Field, std::optional<int64_t>>;

template <class Field>
Setting& add_sampling_setting(Table& table, const SamplingSetting& setting, Field& field) {
  if constexpr (kIsWhole<Field>) {
    return table.integer(flag_of_key(setting.key), field, setting.range, setting.help);
  } else {
    return table.number(flag_of_key(setting.key), field, setting.range, setting.help);
  }
}

}  // namespace ferrule::settings
