#pragma once

#include <optional>
#include <string>

#include "data/dataset.h"
#include "plan/runtime.h"
#include "train/stage.h"

namespace ferrule {

constexpr RecordKind record_kind(Stage stage) {
  if (stage == Stage::Dpo || stage == Stage::Orpo) return RecordKind::Preference;
  return stage == Stage::Grpo ? RecordKind::Prompt : RecordKind::Answer;
}

// Reads data sets for a runtime's model, and says what was cut or dropped. It holds the tokenizer, so let it
// go before planning.
class RecordReader {
 public:
  // options.max_seq_len 0 means the model's context, up to 8192.
  RecordReader(Runtime& runtime, DataOptions options);

  Dataset read(const DataSource& source) const;
  const Tokenizer& tokenizer() const { return *text_.tokenizer; }
  const ModelText& text() const { return text_; }
  size_t max_seq_len() const { return options_.max_seq_len; }

 private:
  ModelText text_;
  DataOptions options_;
  size_t resident_at_start_ = 0;
};

}  // namespace ferrule
