#include "data/formats/xml.h"

#include <expat.h>

#include <exception>
#include <memory>
#include <vector>

#include "core/error.h"

namespace ferrule::data {
namespace {

std::string_view local_name(std::string_view name) { return name.substr(name.find(':') + 1); }

struct Parse {
  // No exception may pass through C.
  template <class Call>
  static void guarded(void* self, const Call& call) {
    Parse& own = *static_cast<Parse*>(self);
    own.unreported_bytes = 0;
    try {
      if (!own.failure) call(own.handlers);
    } catch (...) {
      own.failure = std::current_exception();
      XML_StopParser(own.parser, XML_FALSE);
    }
  }

  XML_Parser parser;
  const XmlHandlers& handlers;
  std::exception_ptr failure;
  size_t unreported_bytes = 0;
};

}  // namespace

std::string_view XmlAttributes::operator[](std::string_view name) const {
  for (const char** pair = pairs_; *pair != nullptr; pair += 2) {
    if (local_name(pair[0]) == name) return pair[1];
  }
  return {};
}

void parse_xml(const std::string& origin, const ReadBytes& read, const XmlHandlers& handlers) {
  constexpr size_t kBlockBytes = size_t{1} << 16;
  constexpr size_t kLongestTag = size_t{4} << 20;  // expat holds each one whole
  const std::unique_ptr<XML_ParserStruct, decltype(&XML_ParserFree)> parser(XML_ParserCreate(nullptr), XML_ParserFree);
  if (!parser) throw std::bad_alloc();
  Parse parse{parser.get(), handlers};
  XML_SetUserData(parser.get(), &parse);
  XML_SetStartElementHandler(parser.get(), [](void* self, const char* name, const char** pairs) {
    Parse::guarded(self, [&](const XmlHandlers& own) {
      if (own.open) own.open(local_name(name), XmlAttributes(pairs));
    });
  });
  XML_SetEndElementHandler(parser.get(), [](void* self, const char* name) {
    Parse::guarded(self, [&](const XmlHandlers& own) {
      if (own.close) own.close(local_name(name));
    });
  });
  XML_SetCharacterDataHandler(parser.get(), [](void* self, const char* piece, int length) {
    Parse::guarded(self, [&](const XmlHandlers& own) {
      if (own.text) own.text({piece, static_cast<size_t>(length)});
    });
  });
  std::vector<char> block(kBlockBytes);
  for (size_t count = 1; count > 0;) {
    count = read(block);
    parse.unreported_bytes += count;
    const XML_Status status = XML_Parse(parser.get(), block.data(), static_cast<int>(count), count == 0 ? 1 : 0);
    if (parse.failure) std::rethrow_exception(parse.failure);
    if (status != XML_STATUS_OK)
      throw InputError("{} is damaged: {}", origin, XML_ErrorString(XML_GetErrorCode(parser.get())));
    if (parse.unreported_bytes > kLongestTag) throw InputError("{} is damaged: a tag never ends", origin);
  }
}

}  // namespace ferrule::data
