// POST /v1/completions.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "server/apis/openai.h"
#include "server/http/http_limits.h"
#include "server/prompt_ids.h"
#include "server/routes.h"
#include "text/unicode.h"

namespace ferrule::server {
namespace {

// A prompt, as `echo` gives it back.
struct Echo {
  std::string text;
  int32_t first_token = 0;       // which has no score
  std::vector<int64_t> offsets;  // of its tokens in the text, if they are scored
};

int64_t characters_in(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](char byte) { return !text::is_continuation_byte(byte); });
}

// The `logprobs` of a choice or a chunk. They are built as text, since a tree of JSON takes many times the room.
class LogprobLists {
 public:
  explicit LogprobLists(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  void add_unscored(int32_t token) { append(key_of(token), "null", "null", 0); }

  void add(const TokenScore& score, int64_t offset) {
    const std::string own_key = key_of(score.token.id);
    const std::string own = json_text(finite_log_prob(score.token.log_prob));
    std::set<std::string> keys;  // different tokens may have the same text
    std::string likeliest;
    const auto list = [&](const std::string& key, const std::string& log_prob) {
      if (keys.insert(key).second) likeliest += format_text("{}{}:{}", keys.size() > 1 ? "," : "", key, log_prob);
    };
    for (const ScoredToken& token : score.alternatives)
      list(key_of(token.id), token.id == score.token.id ? own : json_text(finite_log_prob(token.log_prob)));
    list(own_key, own);
    append(own_key, own, '{' + likeliest + '}', offset);
  }

  std::string text() const {
    return format_text(R"({{"tokens":[{}],"token_logprobs":[{}],"top_logprobs":[{}],"text_offset":[{}]}})", tokens_,
                       log_probs_, likeliest_, offsets_);
  }

 private:
  void append(std::string_view token, std::string_view log_prob, std::string_view likeliest, int64_t offset) {
    const std::string_view comma = tokens_.empty() ? "" : ",";
    tokens_.append(comma).append(token);
    log_probs_.append(comma).append(log_prob);
    likeliest_.append(comma).append(likeliest);
    offsets_.append(comma).append(std::to_string(offset));
  }

  // A JSON string. Parts of characters are spelled out as OpenAI does, since they would all become the same key.
  std::string key_of(int32_t token) const {
    const std::string bytes = tokenizer_.bytes_of(token);
    if (text::valid_utf8_length(bytes) == bytes.size()) return json_text(bytes);
    std::string spelled = "bytes:";
    for (const char byte : bytes) spelled += format_text("\\x{:02x}", static_cast<uint8_t>(byte));
    return json_text(spelled);
  }

  const Tokenizer& tokenizer_;
  std::string tokens_;
  std::string log_probs_;
  std::string likeliest_;
  std::string offsets_;
};

class CompletionWriter final : public ChoicesWriter {
 public:
  CompletionWriter(const Query& query, const Job& job, std::vector<Echo> echoes)
      : ChoicesWriter(query, job, {"cmpl-", "text_completion", "text_completion"}),
        echoes_(std::move(echoes)),
        choices_(job.options.choices),
        scores_prompt_(job.options.scores_prompt),
        progress_(job.orders.size()) {}

  void begin(std::string& out) override {
    for (size_t index = 0; index < progress_.size(); ++index) {
      // An echo waits for its scores.
      write_chunk(out, choice(index, {.echoes = !scores_prompt_}));
    }
  }

  void keep_alive(std::string& out) override {
    write_chunk(out, choice(std::ranges::find(progress_, false, &Progress::ended) - progress_.begin(), {}));
  }

  void add(const Event& event, const Reply& reply, std::string& out) override {
    const bool ends = event.kind == Event::Kind::End;
    if (!ends && event.kind != Event::Kind::Text) return;
    Progress& progress = progress_[event.choice];
    if (!progress.echoed)
      write_chunk(out, choice(event.choice, {.echoes = true, .prompt_scores = reply.prompt_scores}));
    progress.ended = ends;
    write_chunk(out,
                choice(event.choice, {.text = event.text, .scores = event.scores, .end = ends ? &reply : nullptr}));
  }

 private:
  struct Progress {
    bool echoed = false;
    bool ended = false;
    int64_t offset = 0;  // in characters
  };
  // Of a choice: all of it, or what one chunk has.
  struct Part {
    bool echoes = false;
    std::span<const TokenScore> prompt_scores;
    std::string_view text;
    std::span<const TokenScore> scores;
    const Reply* end = nullptr;
  };

  std::string whole_choice(size_t index, const Reply& reply) override {
    Block block = reply.blocks.empty() ? Block() : reply.blocks.front();  // there is only content
    block.scores.insert(block.scores.end(), reply.last_scores.begin(), reply.last_scores.end());
    return choice(index, {true, reply.prompt_scores, block.text, block.scores, &reply});
  }

  std::string choice(size_t index, const Part& part) {
    Progress& progress = progress_[index];
    LogprobLists lists(*tokenizer_);
    std::string text;
    progress.echoed |= part.echoes;
    if (part.echoes && !echoes_.empty()) {
      const Echo& echo = echoes_[index / choices_];
      text = echo.text;
      progress.offset = characters_in(text);
      if (scores_prompt_) lists.add_unscored(echo.first_token);
      for (size_t place = 0; place < part.prompt_scores.size(); ++place)
        lists.add(part.prompt_scores[place], echo.offsets.at(place + 1));
    }
    text += part.text;
    for (const TokenScore& score : part.scores) {
      lists.add(score, progress.offset);
      progress.offset += characters_in(tokenizer_->bytes_of(score.token.id));
    }
    return choice_text(index, R"("text":)" + json_text(text), wants_logprobs_ ? lists.text() : "null", part.end);
  }

  std::vector<Echo> echoes_;
  size_t choices_;
  bool scores_prompt_;
  std::vector<Progress> progress_;
};

// The first `unwritten` tokens, such as BOS, are not in the text.
std::vector<int64_t> offsets_in(std::string_view text, const Prompt& prompt, size_t unwritten,
                                const Tokenizer& tokenizer) {
  const int64_t length = characters_in(text);
  StreamDecoder decoder(tokenizer);
  std::vector<int64_t> offsets;
  int64_t offset = 0;
  for (const int32_t id : prompt) {
    offsets.push_back(std::min(offset, length));
    if (offsets.size() > unwritten) offset += characters_in(decoder.push(id));
  }
  return offsets;
}

std::vector<Echo> read_echoes(const Fields& body, const std::vector<Prompt>& prompts, const Job& job) {
  std::vector<Echo> echoes;
  if (!body.flag("echo").value_or(false)) return echoes;
  const Tokenizer& tokenizer = *job.model->tokenizer;
  const Json& given = body.required("prompt");
  for (const Prompt& prompt : prompts) {
    const Json& item = given.is_array() ? given[echoes.size()] : given;
    Echo& echo = echoes.emplace_back(item.is_string() ? item.get<std::string>() : tokenizer.decode(prompt), prompt[0]);
    if (job.options.scores_prompt)
      echo.offsets = offsets_in(echo.text, prompt, item.is_string() ? tokenizer.leading_ids().size() : 0, tokenizer);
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
  options.scores_prompt = options.logprobs && body.flag("echo").value_or(false);
  const std::vector<Prompt> prompts = read_prompts(query.service.pool, *model, body, "prompt", kMaxChoices);
  body.refuse_unsupported({"thinking_budget"}, "it needs a chat");
  const GrammarSource grammar = grammar_of(options.constraint, {.may_reason = false});
  Job job = make_job(model, std::move(options), prompts, grammar);
  job.continues_text = true;
  const auto writer = std::make_shared<CompletionWriter>(query, job, read_echoes(body, prompts, job));
  return answer(query.service, std::move(job), writer, query.streams());
}

}  // namespace ferrule::server
