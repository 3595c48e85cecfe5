#include "server/reply.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/ids.h"

namespace ferrule::server {

Reply::Reply(const Job& job, size_t choice, std::vector<Event>& events)
    : job_(job), choice_(choice), events_(events), decoder_(*job.model->tokenizer), stops_(job.options.stops) {
  const Tokenizer& tokenizer = *job.model->tokenizer;
  if (job.shape) parser_ = std::make_unique<ReplyParser>(*job.shape, *job.tools);
  if (job.thinking_budget)
    reasoning_end_ = tokenizer.encode_continuation(reasoning_end(job.shape->reasoning, !job.tools->empty()));
  if (!job.continues_text) return;
  // Some decoders drop a space at the start of a text.
  for (const int32_t id : tokenizer.encode_continuation("a")) decoder_.push(id);
}

void Reply::add(const Update& update) {
  if (job_.options.max_tokens == 0) return end(Finish::Length);
  if (update.token && update.ending == Ending::StopToken) {
    tokens.push_back(update.token->id);
    // Evaluation harnesses take the last entry for the answer's, and all before it for the prompt's.
    if (job_.options.scores_prompt) last_scores.push_back({*update.token, update.alternatives});
  } else if (update.token) {
    if (job_.options.logprobs) last_scores.push_back({*update.token, update.alternatives});
    add_token(update.token->id);
  }
  if (update.ending) end(update.ending == Ending::StopToken ? Finish::Stop : Finish::Length);
}

bool Reply::is_over_thinking_budget() const {
  if (finish || reasoning_end_.empty() || reasoning_tokens < *job_.thinking_budget) return false;
  return parser_->in_reasoning() && std::ssize(tokens) + std::ssize(reasoning_end_) < job_.options.max_tokens;
}

void Reply::end_reasoning() {
  for (const int32_t id : reasoning_end_) add_token(id);
  // A Harmony model that was left free to call a tool may start another analysis instead. It then has to answer.
  reasoning_end_ = job_.model->tokenizer->encode_continuation(reasoning_end(job_.shape->reasoning, false));
}

void Reply::end(Finish reason) {
  if (finish) return;
  add_text(decoder_.finish());
  if (parser_) {
    for (const ReplyPiece& piece : parser_->finish()) add_piece(piece);
  }
  if (finish) return;
  extend(Block::Kind::Content, stops_.flush());
  const bool call_is_cut = has_call_ && parser_->cut_off();
  if (!blocks.empty()) {
    Block& last = blocks.back();
    last.cut_off = last.kind == Block::Kind::Call ? call_is_cut : reason == Finish::Length;
  }
  // A client would run a broken call if it were told that the model had finished.
  conclude(call_is_cut ? Finish::Length : reason);
}

void Reply::add_token(int32_t id) {
  tokens.push_back(id);
  const bool was_reasoning = parser_ && parser_->in_reasoning();
  add_text(decoder_.push(id));
  if (was_reasoning || (parser_ && parser_->in_reasoning())) ++reasoning_tokens;
}

void Reply::add_text(const std::string& text) {
  if (!parser_) return add_content(text);
  for (const ReplyPiece& piece : parser_->push(text)) add_piece(piece);
}

void Reply::add_piece(const ReplyPiece& piece) {
  if (finish) return;
  if (piece.kind == ReplyPiece::Kind::Content) return add_content(piece.text);
  extend(Block::Kind::Content, stops_.flush());
  if (piece.kind == ReplyPiece::Kind::Reasoning) return extend(Block::Kind::Reasoning, piece.text);
  if (piece.kind == ReplyPiece::Kind::CallArguments) return extend(Block::Kind::Call, piece.text);
  if (has_call_ && !job_.parallel_calls) return conclude(Finish::Stop);
  has_call_ = true;
  open(Block::Kind::Call, piece.text);
}

// Stop strings apply only here: in reasoning they would leave no answer, and in a call broken arguments.
void Reply::add_content(const std::string& text) {
  if (finish) return;
  extend(Block::Kind::Content, stops_.push(text));
  if (!stops_.found()) return;
  stop_string = *stops_.found();
  conclude(Finish::StopString);
}

void Reply::extend(Block::Kind kind, const std::string& text) {
  if (text.empty()) return;
  if (blocks.empty() || blocks.back().kind != kind) open(kind, "");
  Block& block = blocks.back();
  block.text += text;
  block.scores.insert(block.scores.end(), last_scores.begin(), last_scores.end());
  events_.push_back({Event::Kind::Text, choice_, blocks.size() - 1, text, std::exchange(last_scores, {})});
}

void Reply::open(Block::Kind kind, const std::string& name) {
  close();
  blocks.push_back({.kind = kind, .id = new_id(""), .name = name});
  events_.push_back({Event::Kind::Open, choice_, blocks.size() - 1});
}

void Reply::close() {
  if (!blocks.empty()) events_.push_back({Event::Kind::Close, choice_, blocks.size() - 1});
}

void Reply::conclude(Finish reason) {
  close();
  finish = has_call_ && reason != Finish::Length ? Finish::Calls : reason;
  events_.push_back({.kind = Event::Kind::End, .choice = choice_, .scores = last_scores});
}

}  // namespace ferrule::server
