#include "data/example_encoder.h"

#include <algorithm>
#include <span>
#include <utility>

#include "core/error.h"
#include "core/os.h"
#include "data/turns.h"
#include "text/reply/markup.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

using IdSpan = std::span<const int32_t>;

bool starts_with(IdSpan ids, IdSpan prefix) {
  return ids.size() >= prefix.size() && std::ranges::equal(ids.first(prefix.size()), prefix);
}

bool shows_reasoning(std::string_view answer, const ChatMessage& message) {
  const std::string_view start = text::without_leading_blank(message.reasoning).substr(0, 16);
  return answer.find(text::without_trailing_blank(start)) != std::string_view::npos;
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

// Gathers a conversation's turns into sequences. While each prompt goes on from the stop token of the answer before,
// only the text from that token on is encoded: an added token is cut out first, so nothing before it matters.
class ExampleEncoder::ChatSequences {
 public:
  ChatSequences(const ExampleEncoder& encoder, std::vector<Sequence>& sequences)
      : encoder_(encoder), sequences_(sequences) {}

  // False if the prompt leaves no room for an answer.
  bool add(TurnRenderer& turn) {
    if (turn.unchanged() < stop_end_) stop_end_ = 0;
    const size_t from = stop_end_ > 0 ? stop_begin_ : 0;
    const size_t before = stop_end_ > 0 ? sequences_.back().ids.size() - 1 : 0;
    if (before >= encoder_.max_length_) return false;
    const size_t room = encoder_.max_length_ - before;
    const std::string_view text = turn.text().substr(from);
    const size_t prompt_size = turn.prompt_size() - from;
    const Ids prompt = encoder_.encode_text(text.substr(0, prompt_size), room);
    if (stop_end_ > 0 && !starts_with(prompt, IdSpan(sequences_.back().ids).last(1))) return stop_end_ = 0, add(turn);
    if (prompt.size() >= room) return false;

    bool in_context = false;
    constexpr size_t kAfterStop = 256;  // tokens that a template may write after the stop token, which are not kept
    Ids answer = encoder_.encode_answer(text, prompt_size, prompt, room + kAfterStop, in_context);
    const bool is_whole = prompt.size() + answer.size() <= room + kAfterStop;
    if (stop_end_ == 0 && (sequences_.empty() || !starts_with(prompt, sequences_.back().ids)))
      sequences_.emplace_back();
    stop_end_ = 0;
    if (is_whole) end_with_stop(turn, answer);
    // The next prompt's tokens start with these only if they are those of the whole text.
    if (!in_context) stop_end_ = 0;
    Sequence& sequence = sequences_.back();
    append(sequence, IdSpan(prompt).subspan(sequence.ids.size() - before), false);
    append(sequence, answer, true);
    return true;
  }

 private:
  void end_with_stop(TurnRenderer& turn, Ids& answer) {
    size_t length = encoder_.length_through_stop(answer);
    const bool is_written = length > 0;
    if (!is_written) {
      // Some templates have no end-of-turn mark: the model stops by opening the next turn.
      const Ids sequel = encoder_.encode_text(turn.sequel(), encoder_.max_length_, true);
      const auto stop = std::ranges::find_first_of(sequel, encoder_.text_.stop_ids);
      answer.push_back(stop != sequel.end() ? *stop : encoder_.default_stop());
      length = answer.size();
    }
    const int32_t stop = answer[length - 1];
    const auto repeats = std::count(answer.begin() + static_cast<ptrdiff_t>(length), answer.end(), stop);
    answer.resize(length);

    const std::string spelling = encoder_.tokenizer_.bytes_of(stop);
    if (!is_written) turn.append(spelling);
    const std::string_view written = turn.text().substr(turn.prompt_size());
    const size_t at = written.rfind(spelling);
    if (repeats > 0 || spelling.empty() || at == std::string_view::npos) return;
    stop_begin_ = turn.prompt_size() + at;
    stop_end_ = stop_begin_ + spelling.size();
  }

  const ExampleEncoder& encoder_;
  std::vector<Sequence>& sequences_;
  // Where the last sequence's last token stands in the text. The end is 0 if that is not known.
  size_t stop_begin_ = 0;
  size_t stop_end_ = 0;
};

ExampleEncoder::ExampleEncoder(const ModelText& text, const DataOptions& options)
    : text_(text),
      tokenizer_(*text.tokenizer),
      max_length_(options.max_seq_len == 0 ? SIZE_MAX / 16 : options.max_seq_len),
      vocab_size_(options.vocab_size == 0 ? SIZE_MAX : options.vocab_size) {
  if (!text.allow_special_tokens) control_tokens_ = text::ControlTokens(tokenizer_, text.stop_ids);
}

EncodedExample ExampleEncoder::encode(Example example) const {
  EncodedExample encoded;
  if (std::ranges::any_of(example.chat.messages, &ChatMessage::trained)) encoded = encode_chat(std::move(example.chat));
  if (!example.exchanges.empty()) encoded.sequences.push_back(encode_plain(example));
  fit(encoded);
  return encoded;
}

ExampleEncoder::Ids ExampleEncoder::encode_text(std::string_view text, size_t room, bool continuation) const {
  return tokenizer_.encode_as(text, {.continuation = continuation, .escaped = true, .limit = room + 1});
}

// The answer's tokens in the whole text, unless one would span the boundary: the prompt's tokens are fixed.
ExampleEncoder::Ids ExampleEncoder::encode_answer(std::string_view text, size_t prompt_size, const Ids& prompt_ids,
                                                  size_t room, bool& in_context) const {
  Ids ids = encode_text(text, room);
  in_context = starts_with(ids, prompt_ids);
  if (!in_context) return encode_text(text.substr(prompt_size), room - prompt_ids.size(), true);
  ids.erase(ids.begin(), ids.begin() + std::ssize(prompt_ids));
  return ids;
}

// Shortens a text that alone is far past the limit, so that no time or memory goes into copies of the rest.
void ExampleEncoder::drop_excess(std::string& text) const {
  const size_t enough = max_length_ + 1024;
  // A template may drop the reasoning, and print only what follows.
  if (text.size() < 8 * enough || text::after_reasoning(text).size() < text.size()) return;
  for (size_t bytes = 8 * enough; bytes < text.size(); bytes *= 4) {
    const std::string_view start = text::whole_characters(text, bytes);
    if (tokenizer_.encode_as(start, {.limit = enough}).size() < enough) continue;
    text = std::string(start);
    return text.shrink_to_fit();
  }
}

Sequence ExampleEncoder::encode_plain(Example& example) const {
  const text::ControlTokens none;
  const text::ControlTokens& control_tokens = example.verbatim ? none : control_tokens_;
  Sequence sequence;
  for (Exchange& exchange : example.exchanges) {
    if (sequence.ids.size() > max_length_) break;
    const size_t room = max_length_ - sequence.ids.size();
    drop_excess(exchange.prompt);
    drop_excess(exchange.answer);
    std::string text = control_tokens.escape(exchange.prompt, false);
    const size_t prompt_size = text.size();
    const Ids prompt = encode_text(text, room);
    text += control_tokens.escape(exchange.answer, true);
    bool in_context = false;
    Ids answer = prompt.size() > room ? Ids() : encode_answer(text, prompt_size, prompt, room, in_context);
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

EncodedExample ExampleEncoder::encode_chat(Conversation conversation) const {
  const ChatEncoder& chat = text_.require_chat();
  for (ChatMessage& message : conversation.messages) drop_excess(message.content);
  const Conversation prepared = chat.prepare(std::move(conversation));
  EncodedExample encoded;
  TurnRenderer renderer(chat, prepared);
  ChatSequences sequences(*this, encoded.sequences);
  bool too_long = false;
  for (size_t turn = 1; turn < prepared.messages.size(); ++turn) {
    if (!prepared.messages[turn].trained) continue;
    if (os::stop_requested()) throw Interrupted("stopped while reading the data set");
    // Prompts only grow, except that a new question may make the template drop earlier reasoning.
    const bool follows_question = prepared.messages[turn - 1].role == "user";
    if (too_long && !follows_question) continue;
    renderer.advance(turn);
    if (const ChatMessage& answer = prepared.messages[turn];
        !shows_reasoning(renderer.text().substr(renderer.prompt_size()), answer)) {
      if (answer.content.empty() && answer.calls.empty())
        throw InputError("message {} has only reasoning, which the chat template leaves out", answer.number);
      encoded.hides_reasoning = true;
    }
    too_long = !sequences.add(renderer);
    encoded.cut = encoded.cut || too_long;
    if (too_long && follows_question) break;
  }
  return encoded;
}

// The answer's tokens through the stop token that ends the turn, or 0 if there is none. That is the last, since under
// --allow-special-tokens the content may hold one, or the first of several that only white space separates.
size_t ExampleEncoder::length_through_stop(const Ids& answer) const {
  size_t end = 0;
  for (size_t index = answer.size(); index-- > 0;) {
    if (is_stop(answer[index])) {
      end = index + 1;
    } else if (end > 0 && tokenizer_.decode({&answer[index], 1}).find_first_not_of(" \n") != std::string::npos) {
      break;
    }
  }
  return end;
}

bool ExampleEncoder::is_stop(int32_t id) const { return std::ranges::count(text_.stop_ids, id) > 0; }

int32_t ExampleEncoder::default_stop() const {
  if (text_.stop_ids.empty())
    throw InputError("the model has no stop token; set eos_token in its tokenizer_config.json");
  return text_.stop_ids.front();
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
