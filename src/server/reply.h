#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/job.h"
#include "server/stop_strings.h"

namespace ferrule::server {

using TokenScore = PromptScore;  // an answer's tokens have the same

// A run of one kind of text.
struct Block {
  enum class Kind : uint8_t { Reasoning, Content, Call };

  Kind kind = Kind::Content;
  std::string id;    // to follow an API's prefix
  std::string name;  // of the tool
  std::string text;  // a call's is its arguments
  bool cut_off = false;
  std::vector<TokenScore> scores;
};

enum class Finish : uint8_t { Stop, StopString, Calls, Length };

// Each block is opened, gets text and is closed. The choice then ends.
struct Event {
  enum class Kind : uint8_t { Open, Text, Close, End };

  Kind kind = Kind::End;
  size_t choice = 0;
  size_t block = 0;
  std::string text;
  std::vector<TokenScore> scores;  // of the tokens since the last event that had any
};

// Turns the tokens of one choice into blocks, and appends what happens to `events`.
class Reply {
 public:
  Reply(const Job& job, size_t choice, std::vector<Event>& events);

  void add(const Update& update);
  bool is_over_thinking_budget() const;
  // As if the model had closed it.
  void end_reasoning();

  std::span<const TokenScore> prompt_scores;  // from its second token on, if they were asked for
  std::vector<int32_t> tokens;
  int64_t reasoning_tokens = 0;
  std::vector<Block> blocks;
  std::vector<TokenScore> last_scores;  // of tokens after the last block's text
  std::optional<Finish> finish;
  std::string stop_string;

 private:
  void end(Finish reason);
  void add_token(int32_t id);
  void add_text(const std::string& text);
  void add_piece(const ReplyPiece& piece);
  void add_content(const std::string& text);
  void extend(Block::Kind kind, const std::string& text);
  void open(Block::Kind kind, const std::string& name);
  void close();
  void conclude(Finish reason);

  const Job& job_;
  size_t choice_;
  std::vector<Event>& events_;
  StreamDecoder decoder_;
  std::unique_ptr<ReplyParser> parser_;
  StopStrings stops_;
  std::vector<int32_t> reasoning_end_;  // empty without a budget
  bool has_call_ = false;
};

}  // namespace ferrule::server
