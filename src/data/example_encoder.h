#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "data/dataset.h"
#include "data/layouts.h"
#include "text/chat/control_tokens.h"

namespace ferrule::data {

// Throws InputError that gives both ranges of ids.
void check_ids(std::span<const int32_t> ids, const Tokenizer& tokenizer, size_t vocab_size);

struct EncodedExample {
  std::vector<Sequence> sequences;  // none if nothing is left to train on
  bool cut = false;
  bool hides_reasoning = false;  // the template does not print that of a trained answer
};

// Turns examples into tokens and marks the trained ones. Several threads may use one at once.
class ExampleEncoder {
 public:
  // `text` must outlive it.
  ExampleEncoder(const ModelText& text, const DataOptions& options);

  EncodedExample encode(Example example) const;

 private:
  using Ids = std::vector<int32_t>;
  class ChatSequences;

  // Each of these gives at most `room` tokens and one more, which shows that the text is too long.
  Ids encode_text(std::string_view text, size_t room, bool continuation = false) const;
  // `text` is the prompt, whose tokens are `prompt_ids`, and from `prompt_size` on the answer.
  Ids encode_answer(std::string_view text, size_t prompt_size, const Ids& prompt_ids, size_t room,
                    bool& in_context) const;

  void drop_excess(std::string& text) const;
  Sequence encode_plain(Example& example) const;
  EncodedExample encode_chat(Conversation conversation) const;
  size_t length_through_stop(const Ids& answer) const;
  bool is_stop(int32_t id) const;
  int32_t default_stop() const;
  void fit(EncodedExample& encoded) const;

  const ModelText& text_;
  const Tokenizer& tokenizer_;
  text::ControlTokens control_tokens_;  // for a model without a template
  size_t max_length_;
  size_t vocab_size_;
};

}  // namespace ferrule::data
