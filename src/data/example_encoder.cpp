#include "data/example_encoder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "core/error.h"
#include "core/os.h"
#include "data/turns.h"

namespace ferrule::data {
namespace {

using IdSpan = std::span<const int32_t>;

bool starts_with(IdSpan ids, IdSpan prefix) {
  return ids.size() >= prefix.size() && std::ranges::equal(ids.first(prefix.size()), prefix);
}

void append(Sequence& sequence, IdSpan ids, bool trained) {
  sequence.ids.insert(sequence.ids.end(), ids.begin(), ids.end());
  sequence.trained.resize(sequence.ids.size(), trained ? 1 : 0);
}

}  // namespace

void check_ids(std::span<const int32_t> ids, const Tokenizer& tokenizer, size_t vocab_size) {
  for (const int32_t id : ids) {
    if (id >= 0 && static_cast<size_t>(id) < vocab_size) continue;
    throw InputError(
        "token id {} ('{}') is outside the model's vocabulary of {}: the tokenizer gives ids from 0 to {}, and the "
        "model takes 0 to {}. Use the model's own tokenizer, or a config whose vocab_size holds this one",
        id, tokenizer.decode({&id, 1}), vocab_size, tokenizer.size() - 1, vocab_size - 1);
  }
}

ExampleEncoder::ExampleEncoder(const Tokenizer& tokenizer, const ChatTemplate* chat_template,
                               const DataOptions& options)
    : tokenizer_(tokenizer),
      chat_template_(chat_template),
      max_length_(options.max_seq_len == 0 ? SIZE_MAX : options.max_seq_len),
      vocab_size_(options.vocab_size == 0 ? SIZE_MAX : options.vocab_size),
      stop_ids_(options.stop_ids) {
  if (const auto eos = tokenizer.eos_id()) stop_ids_.insert(stop_ids_.begin(), *eos);
}

EncodedExample ExampleEncoder::encode(const Example& example) const {
  EncodedExample encoded = encode_chat(example);
  if (!example.exchanges.empty()) encoded.sequences.push_back(encode_plain(example.exchanges));
  fit(encoded);
  return encoded;
}

Sequence ExampleEncoder::encode_plain(const std::vector<Exchange>& exchanges) const {
  Sequence sequence;
  for (const Exchange& exchange : exchanges) {
    const Ids prompt = tokenizer_.encode(exchange.prompt, false);
    Ids answer = encode_answer(exchange, prompt);
    if (answer.empty() || !is_stop(answer.back())) answer.push_back(default_stop());

    // The text may spell out its own BOS.
    const IdSpan leading = tokenizer_.leading_ids();
    if (sequence.ids.empty() && !starts_with(prompt.empty() ? answer : prompt, leading))
      append(sequence, leading, false);
    append(sequence, prompt, false);
    append(sequence, answer, true);
  }
  return sequence;
}

EncodedExample ExampleEncoder::encode_chat(const Example& example) const {
  EncodedExample encoded;
  bool too_long = false;
  for (const size_t turn : example.trained_turns) {
    if (os::stop_requested()) throw Interrupted("stopped while reading the data set");
    // Prompts only grow, except that a new question may make the template drop earlier reasoning.
    const bool follows_question = (*example.request)["messages"][turn - 1]["role"] == "user";
    if (too_long && !follows_question) continue;
    const Exchange exchange = render_turn(*chat_template_, *example.request, turn);
    const Ids prompt = tokenizer_.encode(exchange.prompt, false);
    too_long = prompt.size() >= max_length_;
    encoded.cut = encoded.cut || too_long;
    if (too_long && follows_question) break;
    if (too_long) continue;

    Ids answer = encode_answer(exchange, prompt);
    if (!end_at_stop(answer)) answer.push_back(stop_after(example, turn));

    if (encoded.sequences.empty() || !starts_with(prompt, encoded.sequences.back().ids))
      encoded.sequences.emplace_back();
    Sequence& sequence = encoded.sequences.back();
    append(sequence, IdSpan(prompt).subspan(sequence.ids.size()), false);
    append(sequence, answer, true);
  }
  return encoded;
}

// The answer's tokens in the whole text, unless one would span the boundary: the prompt's tokens are fixed.
ExampleEncoder::Ids ExampleEncoder::encode_answer(const Exchange& exchange, const Ids& prompt_ids) const {
  Ids ids = tokenizer_.encode(exchange.prompt + exchange.answer, false);
  if (!starts_with(ids, prompt_ids)) return tokenizer_.encode_continuation(exchange.answer);
  ids.erase(ids.begin(), ids.begin() + std::ssize(prompt_ids));
  return ids;
}

// Cuts after the stop token that ends the turn, and returns whether there is one. That is the last, since the
// content may spell one out, or the first of several that only white space separates.
bool ExampleEncoder::end_at_stop(Ids& answer) const {
  size_t end = 0;
  for (size_t index = answer.size(); index-- > 0;) {
    if (is_stop(answer[index])) {
      end = index + 1;
    } else if (end > 0 && tokenizer_.decode({&answer[index], 1}).find_first_not_of(" \n") != std::string::npos) {
      break;
    }
  }
  if (end > 0) answer.resize(end);
  return end > 0;
}

// Some templates have no end-of-turn mark: the model stops by opening the next turn.
int32_t ExampleEncoder::stop_after(const Example& example, size_t turn) const {
  for (const int32_t id : tokenizer_.encode_continuation(render_sequel(*chat_template_, *example.request, turn))) {
    if (is_stop(id)) return id;
  }
  return default_stop();
}

bool ExampleEncoder::is_stop(int32_t id) const { return std::ranges::find(stop_ids_, id) != stop_ids_.end(); }

int32_t ExampleEncoder::default_stop() const {
  if (stop_ids_.empty()) throw InputError("the model has no stop token; set eos_token in its tokenizer_config.json");
  return stop_ids_.front();
}

void ExampleEncoder::fit(EncodedExample& encoded) const {
  for (Sequence& sequence : encoded.sequences) {
    encoded.cut = encoded.cut || sequence.ids.size() > max_length_;
    sequence.trained[0] = 0;
    size_t length = std::min(sequence.ids.size(), max_length_);
    while (length > 0 && sequence.trained[length - 1] == 0) --length;
    sequence.ids.resize(length);
    sequence.trained.resize(length);
    sequence.ids.shrink_to_fit();
    sequence.trained.shrink_to_fit();
    check_ids(sequence.ids, tokenizer_, vocab_size_);
  }
  std::erase_if(encoded.sequences, [](const Sequence& sequence) { return sequence.ids.empty(); });
}

}  // namespace ferrule::data
