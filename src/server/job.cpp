#include "server/job.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/random.h"
#include "server/http/http_limits.h"
#include "text/constraints.h"

namespace ferrule::server {

Job make_job(std::shared_ptr<const ServedModel> model, AnswerOptions options, const std::vector<Prompt>& prompts,
             const GrammarSource& grammar) {
  Job job{.model = std::move(model), .options = std::move(options)};
  AnswerOptions& wanted = job.options;
  const size_t count = prompts.size() * wanted.choices;
  for (const Prompt& prompt : prompts) job.prompt_tokens += std::ssize(prompt);
  if (count > kMaxChoices) throw InputError("the request asks for {} answers; ask for at most {}", count, kMaxChoices);
  if (job.prompt_tokens * sizeof(int32_t) * wanted.choices + grammar.size() * count > kMaxOrderBytes) {
    throw InputError("the prompts and grammars of all choices take over {}; lower 'n'", format_bytes(kMaxOrderBytes));
  }
  if (!grammar.empty() && wanted.stop_ids != job.model->stop_ids) {
    throw InputError("'ignore_eos' and 'stop_token_ids' cannot be used with a schema, a grammar or forced tool calls");
  }
  if (wanted.logprobs) {
    const int64_t per_token = static_cast<int64_t>(count) * (*wanted.logprobs + 1);
    const int64_t of_prompts =
        wanted.scores_prompt ? job.prompt_tokens * static_cast<int64_t>(wanted.choices) * (*wanted.logprobs + 1) : 0;
    if (of_prompts + per_token > kMaxLogProbs) {
      throw InputError(
          "'echo' with 'logprobs' would give {} log-probabilities, and a reply holds {}; send fewer prompts at once, "
          "or "
          "lower 'logprobs' or 'n'",
          of_prompts + per_token, kMaxLogProbs);
    }
    wanted.max_tokens = std::min(wanted.max_tokens, (kMaxLogProbs - of_prompts) / per_token);
  }
  for (size_t index = 0; index < count; ++index) {
    GenerationRequest request{.prompt = prompts[index / wanted.choices],
                              .sampling = wanted.sampling,
                              .max_tokens = std::max<int64_t>(wanted.max_tokens, 1),
                              .stop_ids = wanted.stop_ids,
                              .alternatives = wanted.logprobs.value_or(0)};
    // The first choice is the answer that the seed would give alone.
    if (const size_t choice = index % wanted.choices; choice > 0) {
      request.sampling.seed = random_bits(wanted.sampling.seed, choice);
    } else if (wanted.scores_prompt) {
      request.score_prompt = true;
      request.max_tokens = wanted.max_tokens;
    }
    // The first stop token ends the system message, which other conversations are likely to share.
    const auto turn_end = std::ranges::find_first_of(request.prompt, job.model->stop_ids);
    request.shared_length = turn_end == request.prompt.end() ? 0 : turn_end - request.prompt.begin();
    job.orders.push_back({std::move(request), grammar});
  }
  return job;
}

GrammarSource grammar_of(const Constraint& constraint, const ReplyShape& shape) {
  switch (constraint.kind) {
    case Constraint::Kind::Schema:
      return constrain_to_schema(parse_json(constraint.text, "the schema"), shape);
    case Constraint::Kind::Regex:
      return constrain_to_regex(constraint.text, shape);
    case Constraint::Kind::Ebnf:
      return constrain_to_ebnf(constraint.text, shape);
    case Constraint::Kind::None:
      break;
  }
  return {};
}

}  // namespace ferrule::server
