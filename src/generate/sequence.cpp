#include "generate/sequence.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace ferrule {
namespace {

// Whether the last 32 tokens or more are one short pattern, at least four times over.
bool ends_in_a_loop(std::span<const int32_t> tokens) {
  for (size_t period = 1; period <= 64; ++period) {
    const size_t length = std::max<size_t>(32, 4 * period);
    if (length > tokens.size()) return false;
    if (std::ranges::equal(tokens.last(length).first(length - period), tokens.last(length - period))) return true;
  }
  return false;
}

void check_ids(std::span<const int32_t> ids, int64_t vocab_size) {
  for (const int32_t id : ids) {
    if (id >= 0 && id < vocab_size) continue;
    throw InputError(
        "the prompt has token id {}, but the model's vocabulary has {} ids; the tokenizer does not belong to this "
        "model",
        id, vocab_size);
  }
}

}  // namespace

LiveSequence::LiveSequence(uint64_t request_id, GenerationRequest given, int64_t vocab_size, int64_t context)
    : id(request_id),
      request(std::move(given)),
      sampler(request, vocab_size),
      cached{.tokens = std::move(request.prompt)},
      prompt_length(std::ssize(cached.tokens)),
      longest(context) {
  if (prompt_length == 0) throw InputError("the prompt is empty");
  if (prompt_length >= context)
    throw InputError("the prompt has {} tokens, which leaves no room in a context of {}", prompt_length, context);
  check_ids(cached.tokens, vocab_size);
  check_ids(request.generated, vocab_size);
  if (request.scored < 0) throw InputError("a request cannot have {} of its prompt's scores", request.scored);
  count_scores(0);
  if (request.embed) return;
  if (request.max_tokens < 1) {
    ending = Ending::MaxTokens;
  } else {
    cached.prompt_length = prompt_length;
    const auto first_stop = std::ranges::find_first_of(cached.tokens, request.stop_ids);
    cached.shared_length = request.shared_length;
    if (request.shared_length == 0 && first_stop != cached.tokens.end())
      cached.shared_length = first_stop - cached.tokens.begin();
  }
  for (const int32_t token : std::exchange(request.generated, {})) {
    if (!ending) append(token);
  }
}

void LiveSequence::count_scores(int64_t count) {
  request.scored += count;
  cached.needed_from = scoring() ? request.scored : INT64_MAX;
}

void LiveSequence::append(int32_t token) {
  cached.tokens.push_back(token);
  const auto answer = std::span(cached.tokens).subspan(prompt_length);
  if (std::ranges::count(request.stop_ids, token) > 0) {
    ending = Ending::StopToken;
    return;
  }
  sampler.accept(token);
  if (std::ssize(answer) >= request.max_tokens) {
    ending = Ending::MaxTokens;
  } else if (std::ssize(cached.tokens) >= longest) {
    ending = Ending::ContextFull;
  } else if (request.stop_on_repetition && ends_in_a_loop(answer)) {
    ending = Ending::Repetition;
  }
}

}  // namespace ferrule
