#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "server/options.h"
#include "server/prompt_ids.h"
#include "workers/model_pool.h"

namespace ferrule::server {

// What one request wants generated, and how to read it. Each prompt's choices are neighbours among the orders.
struct Job {
  std::shared_ptr<const ServedModel> model;
  AnswerOptions options;
  std::vector<Order> orders;
  int64_t prompt_tokens = 0;  // each prompt counts once

  std::optional<ReplyShape> shape;  // without one, all text is content
  std::shared_ptr<const Json> tools;
  bool parallel_calls = true;
  bool continues_text = false;  // so that a leading space is kept
  std::optional<int64_t> thinking_budget;
};

Job make_job(std::shared_ptr<const ServedModel> model, AnswerOptions options, const std::vector<Prompt>& prompts,
             const GrammarSource& grammar);

// Empty for no constraint.
GrammarSource grammar_of(const Constraint& constraint, const ReplyShape& shape);

}  // namespace ferrule::server
