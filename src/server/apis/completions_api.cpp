// POST /v1/completions.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/apis/openai.h"
#include "server/http/http_limits.h"
#include "server/prompt_ids.h"
#include "server/routes.h"
#include "text/unicode.h"

namespace ferrule::server {
namespace {

class CompletionWriter final : public ChoicesWriter {
 public:
  CompletionWriter(const Query& query, const Job& job, std::vector<std::string> echoes)
      : ChoicesWriter(query, job, {"cmpl-", "text_completion", "text_completion"}),
        echoes_(std::move(echoes)),
        choices_(job.options.choices),
        offsets_(job.orders.size()),
        ended_(job.orders.size()) {}

  void begin(std::string& out) override {
    for (size_t index = 0; index < ended_.size(); ++index) write_chunk(out, choice(index, echo(index), {}, nullptr));
  }

  void keep_alive(std::string& out) override {
    write_chunk(out, choice(std::ranges::find(ended_, false) - ended_.begin(), "", {}, nullptr));
  }

  void add(const Event& event, const Reply& reply, std::string& out) override {
    const bool ends = event.kind == Event::Kind::End;
    if (ends) ended_[event.choice] = true;
    if (!ends && event.kind != Event::Kind::Text) return;
    write_chunk(out, choice(event.choice, event.text, event.scores, ends ? &reply : nullptr));
  }

 private:
  std::string echo(size_t index) const { return echoes_.empty() ? "" : echoes_[index / choices_]; }

  std::string whole_choice(size_t index, const Reply& reply) override {
    Block block = reply.blocks.empty() ? Block() : reply.blocks.front();  // there is only content
    block.scores.insert(block.scores.end(), reply.last_scores.begin(), reply.last_scores.end());
    return choice(index, echo(index) + block.text, block.scores, &reply);
  }

  std::string choice(size_t index, const std::string& text, std::span<const TokenScore> scores, const Reply* finished) {
    return choice_text(index, R"("text":)" + json_text(text), wants_logprobs_ ? logprobs(index, scores) : Json(),
                       finished);
  }

  Json logprobs(size_t index, std::span<const TokenScore> scores) {
    Json lists;
    for (const char* name : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) lists[name] = Json::array();
    for (const TokenScore& score : scores) {
      const std::string bytes = tokenizer_->bytes_of(score.token.id);
      Json likeliest;
      for (const ScoredToken& token : score.alternatives)
        likeliest.emplace(key_of(token), finite_log_prob(token.log_prob));
      likeliest.emplace(key_of(score.token), finite_log_prob(score.token.log_prob));
      lists["tokens"].push_back(key_of(score.token));
      lists["token_logprobs"].push_back(finite_log_prob(score.token.log_prob));
      lists["top_logprobs"].push_back(std::move(likeliest));
      lists["text_offset"].push_back(offsets_[index]);
      offsets_[index] += std::ranges::count_if(bytes, [](char byte) { return !text::is_continuation_byte(byte); });
    }
    return lists;
  }

  // Parts of characters are spelled out as OpenAI does, since they would all become the same key.
  std::string key_of(const ScoredToken& token) const {
    std::string bytes = tokenizer_->bytes_of(token.id);
    if (text::valid_utf8_length(bytes) == bytes.size()) return bytes;
    std::string spelled = "bytes:";
    for (const char byte : bytes) spelled += format_text("\\x{:02x}", static_cast<uint8_t>(byte));
    return spelled;
  }

  std::vector<std::string> echoes_;
  size_t choices_;
  std::vector<int64_t> offsets_;  // in characters
  std::vector<bool> ended_;
};

std::vector<std::string> read_echoes(const Fields& body, const std::vector<Prompt>& prompts,
                                     const Tokenizer& tokenizer) {
  std::vector<std::string> echoes;
  if (!body.flag("echo").value_or(false)) return echoes;
  if (body.has("logprobs")) body.refuse("echo", "cannot be used with 'logprobs', since the prompt's are not computed");
  const Json& given = body.required("prompt");
  for (size_t index = 0; index < prompts.size(); ++index) {
    const Json& item = given.is_array() ? given[index] : given;
    echoes.push_back(item.is_string() ? item.get<std::string>() : tokenizer.decode(prompts[index]));
  }
  return echoes;
}

}  // namespace

Step completions(const Query& query) {
  const Fields& body = query.body;
  const auto model = query.model();
  body.refuse_unsupported({"suffix"});
  AnswerOptions options = read_options(body, *model, "max_tokens", "stop");
  read_choice_options(body, options);
  options.logprobs = body.integer("logprobs", 0, GenerationRequest::kMaxAlternatives);
  const std::vector<Prompt> prompts = read_prompts(query.service.pool, *model, body, "prompt", kMaxChoices);
  body.refuse_unsupported({"thinking_budget"}, "it needs a chat");
  const GrammarSource grammar = grammar_of(options.constraint, {.may_reason = false});
  Job job = make_job(model, std::move(options), prompts, grammar);
  job.continues_text = true;
  const auto writer = std::make_shared<CompletionWriter>(query, job, read_echoes(body, prompts, *model->tokenizer));
  return answer(query.service, std::move(job), writer, query.streams());
}

}  // namespace ferrule::server
