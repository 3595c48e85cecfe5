#include "text/chat/conversation.h"

#include <nlohmann/json.hpp>

#include "text/json_values.h"
#include "text/unicode.h"

namespace ferrule {

void append_line(std::string& text, std::string_view line) {
  if (!text.empty() && !line.empty()) text += '\n';
  text += line;
}

Json parse_arguments(std::string_view text) {
  if (text::without_leading_blank(text).empty()) return Json::object();
  Json arguments;
  if (text::try_parse_json(text, arguments) && arguments.is_object()) return arguments;
  return {{"arguments", text}};
}

}  // namespace ferrule
