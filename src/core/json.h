#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

// Sources that look inside a Json also include <nlohmann/json.hpp>; headers do not.
namespace ferrule {

// Keeps the order of keys, which chat templates print. Lookup in an object is linear.
using Json = nlohmann::ordered_json;

constexpr int kMaxJsonDepth = 128;

// Throws InputError that starts with `origin`, a file's name or line.
Json parse_json(std::string_view text, std::string_view origin);
Json read_json_file(const std::filesystem::path& path);

// Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const Json& value, int indent = -1);
void write_json_file(const std::filesystem::path& path, const Json& value);

}  // namespace ferrule
