#pragma once

#include <string>
#include <string_view>

#include "data/formats/decoder.h"

namespace ferrule::data {

// Streams text as UTF-8, without its byte order mark, and with \n for every kind of line end.
class TextReader {
 public:
  static constexpr int kEnd = -1;

  TextReader(std::string name, ReadBytes read, const std::string& encoding);
  // Over text that outlives it.
  explicit TextReader(std::string_view text);

  int peek() { return at_ < held_.size() || refill() ? static_cast<unsigned char>(held_[at_]) : kEnd; }
  // At least so many of the next bytes, unless it ends before. They are valid until the next call.
  std::string_view ahead(size_t bytes = 1);
  // Passes bytes that ahead() gave.
  void skip(size_t bytes);
  // Passes the rest of a line with its \n, and returns how many bytes that is. `text` gets them as long as it stays
  // within `kept` bytes. It stops early once the count is over `counted`.
  size_t read_line(std::string& text, size_t kept, size_t counted);

  const std::string& name() const { return name_; }
  // That of the next byte, from 1.
  size_t line() const { return line_; }
  // As in "train.csv line 3".
  std::string place(size_t line) const;

 private:
  bool refill();

  std::string name_;
  Decoder decoder_;
  std::string held_;
  size_t at_ = 0;
  size_t line_ = 1;
  bool after_return_ = false;
};

inline bool is_blank(std::string_view text) { return text.find_first_not_of(" \t\r\n") == std::string_view::npos; }

// Throws InputError that names --encoding, and no place.
void check_utf8(std::string_view text);

}  // namespace ferrule::data
