#pragma once

#include <span>
#include <string>

#include "core/json.h"
#include "server/answer.h"
#include "server/routes.h"

// What OpenAI's APIs share.
namespace ferrule::server {

// JSON has no infinity.
double finite_log_prob(float log_prob);
// Appends an entry for each token to the list, with its bytes and its alternatives.
void append_logprobs(Json& list, const Tokenizer& tokenizer, std::span<const TokenScore> scores);

// `n` and `response_format`.
void read_choice_options(const Fields& body, AnswerOptions& options);

// The envelope of chat completions and completions, around a list of choices.
class ChoicesWriter : public Writer {
 public:
  struct Names {
    const char* id_prefix;
    const char* whole;
    const char* chunk;
  };

  ChoicesWriter(const Query& query, const Job& job, const Names& names);

  std::string whole(const std::vector<Reply>& replies, const Usage& usage) final;
  void end(const std::vector<Reply>& replies, const Usage& usage, std::string& out) final;
  void fail(const ApiError& error, std::string& out) final;

 protected:
  // `content` is the choice's own member, such as `"text":""`, and `logprobs` is JSON.
  static std::string choice_text(size_t index, std::string_view content, std::string_view logprobs,
                                 const Reply* finished);
  void write_chunk(std::string& out, std::string_view choice) const;
  virtual std::string whole_choice(size_t index, const Reply& reply) = 0;

  const std::shared_ptr<const Tokenizer> tokenizer_;
  const bool wants_logprobs_;

 private:
  std::string head_;  // JSON up to the first choice, which is the same in all of a stream's many chunks
  bool wants_usage_;
};

}  // namespace ferrule::server
