#include "server/options.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api_error.h"
#include "server/http/http_limits.h"
#include "server/ids.h"
#include "settings/sampling.h"

namespace ferrule::server {
namespace {

constexpr const char* kAnyObject = R"({"type":"object"})";

void read_bias(const Fields& body, int64_t vocab_size, Sampling& sampling) {
  const Fields biases = body.object("logit_bias");
  if (biases.json().size() > GenerationRequest::kMaxBiases) {
    body.refuse("logit_bias", format_text("may have at most {} entries", GenerationRequest::kMaxBiases));
  }
  for (const auto& entry : biases.json().items()) {
    const std::string& key = entry.key();
    int32_t id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    if (id < 0 || id >= vocab_size || key != std::to_string(id)) {
      body.refuse("logit_bias",
                  format_text("has the key {}; use token ids from 0 to {}", excerpt(key), vocab_size - 1));
    }
    if (const auto bias = biases.number(key.c_str(), -100, 100)) sampling.bias.emplace_back(id, *bias);
  }
}

Sampling read_sampling(const Fields& body, const ServedModel& model) {
  Sampling sampling = model.sampling;
  settings::for_each_sampling_setting(sampling, [&]<class Field>(const auto& setting, Field& field) {
    if constexpr (settings::kIsWhole<Field>) {
      // vLLM's clients send -1 for all tokens.
      field = std::clamp<int64_t>(body.integer(setting.key, -1).value_or(field), 0, model.vocab_size);
    } else {
      field = body.number(setting.key, setting.served.lowest, setting.served.highest).value_or(field);
    }
  });
  if (!body.has("repetition_penalty") && body.has("repeat_penalty")) {  // llama.cpp's name
    const settings::Range range = settings::kRepetitionPenalty.served;
    sampling.repetition_penalty = body.number("repeat_penalty", range.lowest, range.highest).value_or(1);
  }
  if (sampling.top_p == 0) {  // which keeps only the likeliest token
    sampling.top_p = 1;
    sampling.top_k = 1;
  }
  read_bias(body, model.vocab_size, sampling);
  const Json* seed = body.find("seed");
  if (seed != nullptr && !seed->is_number_integer()) body.refuse("seed", "must be a whole number");
  sampling.seed = seed != nullptr ? seed->get<uint64_t>() : random_number();
  return sampling;
}

// Any number will do, and a negative one stands for none. The error must not name the field: see ApiError.
int64_t read_length(const Fields& body, const char* name, int64_t fallback) {
  const Json* length = body.find(name);
  if (length == nullptr) return fallback;
  if (!length->is_number()) throw InputError("the longest that the answer may be must be given as a number");
  const auto tokens = length->get<double>();
  return tokens < 0 ? fallback : static_cast<int64_t>(std::min<double>(tokens, INT32_MAX));
}

std::vector<std::string> read_stops(const Fields& body, const char* name) {
  std::vector<std::string> stops = body.texts(name);
  std::erase(stops, "");
  if (stops.size() > kMaxStops || std::ranges::any_of(stops, [](auto& stop) { return stop.size() > kMaxStopBytes; })) {
    body.refuse(name, format_text("may have at most {} strings of {} bytes", kMaxStops, kMaxStopBytes));
  }
  return stops;
}

std::vector<int32_t> read_stop_ids(const Fields& body, const ServedModel& model) {
  std::vector<int32_t> ids;
  if (const Json* extra = body.find("stop_token_ids")) ids = body.token_ids("stop_token_ids", *extra, model.vocab_size);
  if (ids.size() > kMaxStops) body.refuse("stop_token_ids", format_text("may have at most {} ids", kMaxStops));
  if (!body.flag("ignore_eos").value_or(false)) ids.insert(ids.end(), model.stop_ids.begin(), model.stop_ids.end());
  return ids;
}

void constrain(AnswerOptions& options, Constraint::Kind kind, std::string text) {
  if (options.constraint.kind != Constraint::Kind::None) {
    throw InputError("the request gives more than one schema, regex, grammar or choice; keep one");
  }
  options.constraint = {kind, std::move(text)};
}

// The names are vLLM's, which oMLX takes too.
void read_structure(const Fields& holder, const std::string& prefix, AnswerOptions& options) {
  using Kind = Constraint::Kind;
  if (const std::string name = prefix + "json"; holder.has(name.c_str())) {
    const char* field = name.c_str();
    constrain(options, Kind::Schema, holder.is_text(field) ? holder.text(field) : json_text(holder.required(field)));
  }
  if (holder.flag((prefix + "json_object").c_str()).value_or(false)) constrain(options, Kind::Schema, kAnyObject);
  for (const auto& [name, kind] : {std::pair(prefix + "regex", Kind::Regex), {prefix + "grammar", Kind::Ebnf}}) {
    if (holder.has(name.c_str())) constrain(options, kind, holder.text(name.c_str()));
  }
  std::string rule;
  for (const std::string& choice : holder.texts((prefix + "choice").c_str())) {
    rule += (rule.empty() ? "root ::= " : " | ") + json_text(choice);
  }
  if (!rule.empty()) constrain(options, Kind::Ebnf, rule);
}

}  // namespace

AnswerOptions read_options(const Fields& body, const ServedModel& model, const char* length, const char* stops) {
  body.refuse_unsupported({"min_tokens", "xtc_probability", "use_beam_search", "prompt_logprobs", "moderation",
                           "truncate_prompt_tokens", "allowed_token_ids", "bad_words", "include_stop_str_in_output"});
  AnswerOptions options{.sampling = read_sampling(body, model),
                        .max_tokens = read_length(body, body.has(length) ? length : "n_predict", model.max_tokens),
                        .stops = read_stops(body, stops),
                        .stop_ids = read_stop_ids(body, model)};
  const Fields structure = body.object("structured_outputs");
  structure.refuse_unsupported({"structural_tag", "whitespace_pattern"});
  read_structure(structure, "", options);
  read_structure(body, "guided_", options);
  // llama.cpp's names. Its clients send an empty grammar for none.
  if (!body.text_or("grammar").empty()) constrain(options, Constraint::Kind::Ebnf, body.text("grammar"));
  if (const Json* schema = body.find("json_schema")) constrain(options, Constraint::Kind::Schema, json_text(*schema));
  return options;
}

void read_format(const Fields& format, const Fields& holder, AnswerOptions& options) {
  const std::string type = format.one_of("type", {"text", "json_object", "json_schema"});
  if (type == "json_object" && !holder.has("schema")) return constrain(options, Constraint::Kind::Schema, kAnyObject);
  if (type != "text") constrain(options, Constraint::Kind::Schema, json_text(holder.required("schema")));
}

}  // namespace ferrule::server
