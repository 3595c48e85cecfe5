#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "data/formats/unpack.h"

namespace ferrule::data {

class XmlAttributes {
 public:
  explicit XmlAttributes(const char** pairs) : pairs_(pairs) {}
  // Empty if there is none of that name.
  std::string_view operator[](std::string_view name) const;

 private:
  const char** pairs_;
};

// Names come without their namespace's prefix. A handler may be empty, and may throw.
struct XmlHandlers {
  std::function<void(std::string_view name, const XmlAttributes& attributes)> open;
  std::function<void(std::string_view name)> close;
  std::function<void(std::string_view piece)> text;
};

// Streams a document through expat. Throws InputError that starts with `origin`.
void parse_xml(const std::string& origin, const ReadBytes& read, const XmlHandlers& handlers);

}  // namespace ferrule::data
