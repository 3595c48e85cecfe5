#include "data/formats/json_records.h"

#include <optional>
#include <utility>

#include "core/error.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

constexpr size_t kIndentBytes = 1024;
constexpr size_t kSurveyedBytes = size_t{1} << 20;

// Follows strings and brackets, a byte at a time.
struct Nesting {
  void pass(char byte) {
    if (in_string) {
      in_string = escaped || byte != '"';
      escaped = !escaped && byte == '\\';
    } else if (byte == '{' || byte == '[') {
      ++depth;
    } else if ((byte == '}' || byte == ']') && depth > 0) {
      --depth;
    } else {
      in_string = byte == '"';
    }
  }
  bool is_open() const { return in_string || depth > 0; }

  size_t depth = 0;
  bool in_string = false;
  bool escaped = false;
};

int skip_any_of(TextReader& reader, std::string_view bytes) {
  while (reader.peek() != TextReader::kEnd && bytes.find(static_cast<char>(reader.peek())) != std::string_view::npos)
    reader.skip(1);
  return reader.peek();
}

int skip_space(TextReader& reader) { return skip_any_of(reader, " \t\n"); }

// Also passes what comes with JSON that was pasted or joined: comments, a code fence and byte order marks.
int skip_between_records(TextReader& reader) {
  for (std::string none;;) {
    skip_space(reader);
    const std::string_view next = reader.ahead(3);
    if (next.starts_with("//") || next.starts_with("```")) {
      reader.read_line(none, 0, kMaxRecordBytes);
    } else if (const size_t mark = next.size() - text::without_byte_order_mark(next).size(); mark > 0) {
      reader.skip(mark);
    } else {
      return reader.peek();
    }
  }
}

// A record's text as it is collected. Past the size that may be held it is only counted.
class Collected {
 public:
  Collected(TextReader& reader, const RecordSink& sink) : reader_(reader), sink_(sink), line_(reader.line()) {}

  // Takes bytes up to the first that `ends`. Returns false if the file ends first.
  template <class Ends>
  bool take_until(const Ends& ends) {
    for (std::string_view block = reader_.ahead(); !block.empty(); block = reader_.ahead()) {
      size_t count = 0;
      while (count < block.size() && !ends(block[count])) ++count;
      bytes_ += count;
      if (bytes_ <= sink_.kept_bytes()) text.append(block, 0, count);
      if (bytes_ > sink_.counted_bytes()) sink_.reject_large(reader_.place(line_), bytes_);
      reader_.skip(count);
      if (count < block.size()) return true;
    }
    return false;
  }

  // Takes one value of an array or object, up to one of the bytes that may follow it there.
  void take_value(std::string_view followers) {
    Nesting nesting;
    const auto ends = [&](char byte) {
      if (!nesting.is_open() && followers.find(byte) != std::string_view::npos) return true;
      return nesting.pass(byte), false;
    };
    if (take_until(ends)) return;
    throw InputError("{}: not valid JSON: the {} is never closed", reader_.place(line_),
                     followers.ends_with(']') ? "array" : "object");
  }

  void hand_on() {
    if (bytes_ > sink_.kept_bytes()) return sink_.reject_large(reader_.place(line_), bytes_);
    sink_.take({std::move(text), line_});
  }

  std::string text;

 private:
  TextReader& reader_;
  const RecordSink& sink_;
  size_t line_;
  size_t bytes_ = 0;
};

// An object ends where its brackets close. A line that is cut must not take the next with it, so one also ends where a
// string reaches the end of its line, and before a line that does not look like the rest of it.
void read_objects(TextReader& reader, const RecordSink& sink) {
  bool one_a_line = false;
  while (skip_between_records(reader) != TextReader::kEnd) {
    Collected record(reader, sink);
    const size_t first_line = reader.line();
    Nesting nesting;
    char last = '\0';
    bool closed = reader.peek() != '{';
    bool goes_on = false;
    const auto ends = [&](char byte) {
      if (closed || (byte == '\n' && !std::exchange(goes_on, false))) return true;
      nesting.pass(byte);
      closed = !nesting.is_open();
      if (byte > ' ') last = byte;
      return false;
    };
    while (record.take_until(ends) && !closed) {
      const std::string_view next = reader.ahead(kIndentBytes).substr(0, kIndentBytes);
      const bool expects_value = last == '[' || last == ',' || last == ':';
      const bool starts_object = !expects_value && text::without_leading_blank(next).starts_with('{');
      const bool is_own_line = one_a_line && next.find_first_of(" \t\"]}", 1) != 1;
      goes_on = !nesting.in_string && !starts_object && !is_own_line;
      if (!goes_on) break;
    }
    if (closed && last != '\0') one_a_line = reader.line() == first_line;
    if (last != '\0') skip_any_of(reader, " \t,");
    // Anything else on its line is a part of it, and makes it invalid.
    if (reader.peek() != '{') record.take_until([](char byte) { return byte == '\n'; });
    record.hand_on();
  }
}

void read_array(TextReader& reader, const RecordSink& sink) {
  while (reader.peek() != ']') {
    reader.skip(1);
    if (skip_between_records(reader) == ']') break;
    Collected element(reader, sink);
    element.take_value(",]");
    element.hand_on();
  }
  reader.skip(1);
}

// Calls `read_value` with each key of an object and the reader at its value, which it passes or else returns false.
void for_each_field(TextReader& reader, const RecordSink& sink,
                    const std::function<bool(const std::string& key)>& read_value) {
  while (reader.peek() != '}') {
    reader.skip(1);
    if (skip_space(reader) == '}') break;
    Collected key(reader, sink);
    key.take_value(":");
    reader.skip(1);
    skip_space(reader);
    if (!read_value(text::replaced(trimmed(key.text), "\"", ""))) Collected(reader, sink).take_value(",}");
    if (skip_space(reader) != ',' && reader.peek() != '}')
      throw InputError("{}: not valid JSON: the object is never closed", reader.place(reader.line()));
  }
  reader.skip(1);
}

// Whether it is at an array that starts with an object.
bool is_at_objects(TextReader& reader) {
  const std::string_view next = reader.ahead(kIndentBytes);
  return next.starts_with('[') && text::without_leading_blank(next.substr(1)).starts_with('{');
}

// Runs `look` on the start of the text, and returns whether that was whole and valid as far as it went.
bool look_ahead(TextReader& reader, const std::function<void(TextReader& copy)>& look) {
  TextReader copy(reader.ahead(kSurveyedBytes).substr(0, kSurveyedBytes));
  try {
    look(copy);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

// Whether it is at an array whose first object has a field that a layout reads.
bool is_at_records(TextReader& reader, const RecordSink& sink) {
  const DataOptions unlimited;
  bool found = false;
  const auto look = [&](TextReader& copy) {
    skip_any_of(copy, "[ \t\n");
    for_each_field(copy, {unlimited, sink.columns}, [&](const std::string& key) {
      found = found || !sink.columns.known_as(key).empty();
      return false;
    });
  };
  if (is_at_objects(reader)) look_ahead(reader, look);
  return found;
}

// The field that holds the records, if the file is one object that is no record itself.
std::optional<std::string> wrapping_field(TextReader& reader, const RecordSink& sink) {
  const DataOptions unlimited;
  std::optional<std::string> with_records;
  std::optional<std::string> with_objects;
  bool is_record = false;
  const bool is_whole = look_ahead(reader, [&](TextReader& copy) {
    for_each_field(copy, {unlimited, sink.columns}, [&](const std::string& key) {
      is_record = is_record || !sink.columns.known_as(key).empty();
      if (!is_record && !with_records && is_at_records(copy, sink)) with_records = key;
      if (!with_objects && is_at_objects(copy)) with_objects = key;
      return false;
    });
    is_record = is_record || skip_between_records(copy) != TextReader::kEnd;
  });
  if (is_record) return std::nullopt;
  return with_records || !is_whole ? with_records : with_objects;
}

void read_wrapped(TextReader& reader, const RecordSink& sink, const std::string& field) {
  for_each_field(reader, sink, [&](const std::string& key) {
    if (key == field && reader.peek() == '[') return read_array(reader, sink), true;
    if (sink.columns.known_as(key).empty() && !is_at_records(reader, sink)) return false;
    throw InputError("{}: both '{}' and '{}' hold data; give each a file of its own", reader.place(reader.line()),
                     field, key.substr(0, 80));
  });
}

}  // namespace

void read_json(TextReader& reader, const RecordSink& sink) {
  const int first = skip_between_records(reader);
  const std::optional<std::string> field = first == '{' ? wrapping_field(reader, sink) : std::nullopt;
  if (first != '[' && !field) return read_objects(reader, sink);
  field ? read_wrapped(reader, sink, *field) : read_array(reader, sink);
  if (skip_between_records(reader) != TextReader::kEnd) {
    throw InputError("{}: text follows the JSON array; give one array, or one object a line",
                     reader.place(reader.line()));
  }
}

std::string with_finite_numbers(std::string_view json) {
  if (json.find("NaN") == std::string_view::npos && json.find("Infinity") == std::string_view::npos) return "";
  std::string finite;
  finite.reserve(json.size());
  for (Nesting nesting; !json.empty();) {
    size_t word = 0;
    for (const std::string_view name : {"NaN", "-NaN", "Infinity", "-Infinity"})
      if (!nesting.in_string && json.starts_with(name)) word = name.size();
    nesting.pass(json.front());
    finite += word > 0 ? "null" : json.substr(0, 1);
    json.remove_prefix(std::max<size_t>(word, 1));
  }
  return finite;
}

}  // namespace ferrule::data
