#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "generate/generation.h"
#include "generate/scheduler.h"
#include "jobs/model_defaults.h"
#include "plan/generation_planner.h"
#include "text/chat/conversation.h"
#include "text/reply_parser.h"

namespace ferrule {

struct InferOptions {
  ModelOptions model;
  std::optional<std::string> prompt;  // without one, the job is a conversation
  bool chat = false;
  std::string system;
  std::string tools_file;
  bool thinking = true;
  bool hide_thinking = false;
  SamplingOptions sampling;
  int64_t max_tokens = 256;
  bool quantize_cache = false;
  bool ignore_eos = false;
  bool detect_repetition = false;
};

struct Answer {
  std::vector<int32_t> prompt_ids;
  Generation generation;
  std::string text;
  double load_seconds = 0;              // of the weights, if this answer waited for them
  std::optional<ExpertCounts> experts;  // while decoding, if some are offloaded
  int64_t expert_tokens = 0;            // that those are of
};

// Constructing the job checks its input and plans it; the first answer loads the model.
class InferJob {
 public:
  using TextSink = std::function<void(const std::string& piece)>;

  explicit InferJob(InferOptions options);

  const MemoryPlan& plan() const { return planned_.memory; }
  // The longest context that would fit: with offload if this plan has any, and else without.
  int64_t longest_fitting_context();
  void load();
  // In a chat, the message and its answer join the history; a message that is refused does not.
  Answer answer(const std::string& message, const TextSink& on_text = {});
  void forget_history() { history_.clear(); }

 private:
  struct Prompt {
    std::vector<int32_t> ids;
    ReplyShape shape;
  };

  // Throws InputError if it leaves no room for an answer.
  Prompt encode(const std::string& message);
  void plan_context();

  InferOptions options_;
  Runtime runtime_;
  ModelText text_;
  bool is_chat_;
  std::shared_ptr<const Json> tools_;
  GenerationRequest request_;
  PlannedGeneration planned_;
  std::unique_ptr<Scheduler> scheduler_;
  std::vector<ChatMessage> history_;
};

}  // namespace ferrule
