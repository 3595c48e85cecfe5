#pragma once

#include <memory>
#include <string>

#include "data/formats/unpack.h"

struct UConverter;

namespace ferrule::data {

// Turns a stream into UTF-8. Its encoding is the one that its byte order mark names, or else the given one, or else
// UTF-8, which passes through unchecked. Nothing is guessed.
class Decoder {
 public:
  // `name` starts any InputError.
  Decoder(const std::string& name, ReadBytes read, const std::string& encoding);

  // The next piece, which may be empty. Nothing at the end, and from the first invalid byte on.
  std::optional<std::string> next();
  // Whether it has met bytes that its encoding does not have.
  bool failed() const { return failed_; }
  const std::string& encoding() const { return encoding_; }

 private:
  ReadBytes read_;
  std::string start_;  // what was read to find the mark, and follows it
  std::string encoding_;
  std::shared_ptr<UConverter> converter_;
  bool ended_ = false;
  bool failed_ = false;
};

}  // namespace ferrule::data
