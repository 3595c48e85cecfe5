#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/source.h"
#include "data/survey.h"
#include "text/model_text.h"

namespace ferrule {

class Corpus;

// Ends with a trained token, unless it is a prompt.
struct Sequence {
  std::vector<int32_t> ids;
  std::vector<uint8_t> trained;  // trained[i]: token i is predicted and counted. trained[0] is always 0.
  bool joined = false;           // it must share a micro-batch with the sequence before it
};

struct Record {
  std::vector<Sequence> sequences;  // several where the chat template rewrites earlier turns
  size_t line = 0;                  // where it starts in its file, from 1
  size_t chosen = 0;  // of a preference: so many of the sequences are the chosen answer's, and the rest the rejected
  std::string json;   // of a prompt: the record as it was written
  size_t file = 0;    // of its source
};

enum class RecordKind : uint8_t { Answer, Preference, Prompt };
// What a record is in a file of plain text. Past a megabyte, any is cut at a line's end.
enum class TextUnit : uint8_t { Line, Paragraph, Document };

struct DataOptions {
  RecordKind kind = RecordKind::Answer;
  size_t max_seq_len = 0;  // longer sequences are cut; 0 cuts nothing
  size_t vocab_size = 0;   // the model's; ids from here on are refused. 0 checks nothing
  std::string text_column;
  std::vector<std::string> text_columns;
  std::string column_separator = "\n\n";
  std::string prompt_column;
  std::string response_column;
  std::optional<TextUnit> text_unit;  // by default a line, and in a corpus a document
  std::string encoding;               // of text files without a byte order mark; if empty, UTF-8
  int threads = 1;
  size_t memory_bytes = SIZE_MAX;  // what reading may take, the tokens included
  bool skip_bad_records = false;   // the job then sets on_bad_record
  // If set, a bad record is left out, and this gets the message of its error.
  std::function<void(const std::string&)> on_bad_record;
};

struct Dataset {
  std::vector<Record> records;
  size_t cut = 0;                        // records that max_seq_len shortened, dropped ones included
  size_t dropped = 0;                    // records left with nothing to train on
  uint64_t fingerprint = 0;              // of all ids and masks, to tell whether a resumed run has the same data
  std::shared_ptr<const Corpus> corpus;  // if set, its windows stand for the records
  size_t skipped = 0;                    // bad records, under skip_bad_records
  data::Survey survey;

  size_t size() const;
};

uint64_t fingerprint_of(const std::vector<Record>& records);

// Throws InputError that names the file and line of a bad record, or if no record is left; MemoryError if the tokens
// outgrow options.memory_bytes; and Interrupted once a stop is requested.
Dataset load_dataset(const DataSource& source, const ModelText& text, const DataOptions& options);

}  // namespace ferrule
