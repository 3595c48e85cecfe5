#include "server/apis/openai.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/http/http_limits.h"
#include "server/ids.h"

namespace ferrule::server {
namespace {

Json scored_json(const Tokenizer& tokenizer, const ScoredToken& token) {
  const std::string bytes = tokenizer.bytes_of(token.id);
  Json numbers = Json::array();
  for (const char byte : bytes) numbers.push_back(static_cast<uint8_t>(byte));
  return {{"token", bytes}, {"logprob", finite_log_prob(token.log_prob)}, {"bytes", std::move(numbers)}};
}

const char* finish_reason(Finish finish) {
  if (finish == Finish::Calls) return "tool_calls";
  return finish == Finish::Length ? "length" : "stop";
}

double rate(int64_t tokens, double seconds) {
  return tokens > 0 && seconds > 0 ? static_cast<double>(tokens) / seconds : 0;
}

std::string usage_text(const Usage& usage, size_t choices) {
  const int64_t later_tokens = usage.completion_tokens - static_cast<int64_t>(choices);
  return json_text(
      {{"prompt_tokens", usage.prompt_tokens},
       {"completion_tokens", usage.completion_tokens},
       {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
       {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
       {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
       {"time_to_first_token", usage.first_token_seconds},
       {"prompt_tokens_per_second", rate(usage.prompt_tokens - usage.cached_tokens, usage.first_token_seconds)},
       {"generation_tokens_per_second", rate(later_tokens, usage.later_seconds)}});
}

}  // namespace

double finite_log_prob(float log_prob) { return std::isfinite(log_prob) ? log_prob : -9999; }

void append_logprobs(Json& list, const Tokenizer& tokenizer, std::span<const TokenScore> scores) {
  for (const TokenScore& score : scores) {
    Json alternatives = Json::array();
    for (const ScoredToken& token : score.alternatives) alternatives.push_back(scored_json(tokenizer, token));
    list.push_back(scored_json(tokenizer, score.token));
    list.back()["top_logprobs"] = std::move(alternatives);
  }
}

void read_choice_options(const Fields& body, AnswerOptions& options) {
  options.choices = body.integer("n", 1, kMaxChoices).value_or(1);
  if (std::cmp_greater(body.integer("best_of", 1).value_or(1), options.choices)) {
    body.refuse("best_of", "is not supported; use 'n', and choose by the logprobs");
  }
  const Fields format = body.object("response_format");
  read_format(format, format.has("schema") ? format : format.object("json_schema"), options);
}

ChoicesWriter::ChoicesWriter(const Query& query, const Job& job, const Names& names)
    : tokenizer_(job.model->tokenizer),
      wants_logprobs_(job.options.logprobs.has_value()),
      head_(format_text(R"({{"id":"{}","object":"{}","created":{},"model":{},"choices":[)", new_id(names.id_prefix),
                        query.streams() ? names.chunk : names.whole, unix_seconds(),
                        json_text(query.name_of(*job.model)))),
      wants_usage_(query.body.object("stream_options").flag("include_usage").value_or(false)) {}

std::string ChoicesWriter::whole(const std::vector<Reply>& replies, const Usage& usage) {
  std::string text = head_;
  for (size_t index = 0; index < replies.size(); ++index) {
    text += (index > 0 ? "," : "") + whole_choice(index, replies[index]);
  }
  return text += format_text(R"(],"usage":{}}})", usage_text(usage, replies.size()));
}

void ChoicesWriter::end(const std::vector<Reply>& replies, const Usage& usage, std::string& out) {
  if (wants_usage_) write_event(out, "", format_text(R"({}],"usage":{}}})", head_, usage_text(usage, replies.size())));
  write_event(out, "", "[DONE]");
}

void ChoicesWriter::fail(const ApiError& error, std::string& out) {
  write_event(out, "", error_body(error, Dialect::OpenAi));
  write_event(out, "", "[DONE]");
}

std::string ChoicesWriter::choice_text(size_t index, std::string_view content, std::string_view logprobs,
                                       const Reply* finished) {
  return format_text(R"({{"index":{},{},"logprobs":{},"finish_reason":{}}})", index, content, logprobs,
                     finished == nullptr ? "null" : json_text(finish_reason(*finished->finish)));
}

void ChoicesWriter::write_chunk(std::string& out, std::string_view choice) const {
  write_event(out, "", format_text("{}{}]}}", head_, choice));
}

}  // namespace ferrule::server
