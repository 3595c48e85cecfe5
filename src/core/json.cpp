#include "core/json.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/files.h"

namespace ferrule {

Json parse_json(std::string_view text, std::string_view origin) {
  // Copying and printing recurse, so depth is bounded here.
  const auto bound_depth = [&](int depth, Json::parse_event_t, Json&) {
    if (depth > kMaxJsonDepth) throw InputError("{}: JSON is nested more than {} levels deep", origin, kMaxJsonDepth);
    return true;
  };
  try {
    return Json::parse(text, bound_depth);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw InputError("{}: not valid JSON: {}", origin, message.substr(message.find("] ") + 2, 300));
  }
}

Json read_json_file(const std::filesystem::path& path) { return parse_json(read_file(path), path.string()); }

std::string json_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void write_json_file(const std::filesystem::path& path, const Json& value) {
  write_file(path, json_text(value, 2) + '\n');
}

}  // namespace ferrule
