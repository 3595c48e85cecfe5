#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "text/reply/call_reader.h"

namespace ferrule::text {

// Copies what a model meant as JSON while it arrives, and mends the usual slips: Python's quotes, constants and tuples,
// a comma before a closing bracket, and in strings raw line breaks and backslashes that start no escape. Valid JSON
// comes through unchanged, and so does what is wrong in any other way.
class LooseJson {
 public:
  // Reads on from Reply::at. True at the end of the first object, or at a marker that shows that it will have none.
  bool copy_object(Reply& reply, std::string& copy);

  // The whole text as JSON, if that can be made of it.
  static std::optional<std::string> mend(std::string_view text);

 private:
  // Each takes one character or a few, and returns false if it must see more first.
  bool copy_in_string(Reply& reply, std::string& copy);
  bool copy_outside(Reply& reply, std::string& copy);

  size_t braces_ = 0;
  size_t tuples_ = 0;
  char quote_ = 0;  // that opened the string which is being read
  bool expects_value_ = true;
};

}  // namespace ferrule::text
