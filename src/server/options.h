#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/fields.h"
#include "workers/model_pool.h"

namespace ferrule::server {

struct Constraint {
  enum class Kind : uint8_t { None, Schema, Regex, Ebnf };

  Kind kind = Kind::None;
  std::string text;
};

// How to answer, whichever API asked.
struct AnswerOptions {
  Sampling sampling;
  int64_t max_tokens = 0;
  size_t choices = 1;
  std::vector<std::string> stops;
  std::vector<int32_t> stop_ids;
  std::optional<int> logprobs;  // the number of alternatives
  bool scores_prompt = false;   // the log-probabilities start with those of the prompt
  Constraint constraint;
};

// The fields that all APIs share, over the model's defaults. `length` and `stops` are this API's names for those.
AnswerOptions read_options(const Fields& body, const ServedModel& model, const char* length, const char* stops);

// `format` has a `type`, and `holder` the `schema`.
void read_format(const Fields& format, const Fields& holder, AnswerOptions& options);

}  // namespace ferrule::server
