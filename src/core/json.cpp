#include "core/json.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/files.h"
#include "core/json_builder.h"

namespace ferrule {
namespace {

constexpr size_t kMaxFileBytes = size_t{16} << 20;

struct Reader final : nlohmann::json_sax<Json> {
  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*spelling*/) override { return add(value); }
  bool string(string_t& value) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool key(string_t& name) override { return document.key(name), true; }
  bool start_object(size_t /*size*/) override { return document.open_object(), true; }
  bool start_array(size_t /*size*/) override { return document.open_list(), true; }
  bool end_object() override { return document.close(), true; }
  bool end_array() override { return document.close(), true; }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    throw InputError("not valid JSON: {}", message.substr(message.find("] ") + 2, 300));
  }

  bool add(Json value) { return document.add(std::move(value)), true; }

  JsonBuilder document;
};

// Which half of a surrogate pair the escape at `at` spells: 1 for the first, 2 for the second, and 0 for any other
// text.
int surrogate_half(std::string_view text, size_t at) {
  const std::string_view escape = text.substr(std::min(at, text.size()), 6);
  unsigned code = 0;
  if (escape.size() < 6 || !escape.starts_with("\\u") ||
      std::from_chars(&escape[2], &escape[2] + 4, code, 16).ptr != &escape[2] + 4)
    return 0;
  return code < 0xD800 || code > 0xDFFF ? 0 : code < 0xDC00 ? 1 : 2;
}

// JavaScript cuts strings between the halves of an emoji, and JSON allows the half that is left. It becomes U+FFFD.
// Empty if there is none.
std::string without_lone_surrogates(std::string_view text) {
  std::string mended;
  for (size_t at = text.find('\\'); at != std::string_view::npos; at = text.find('\\', at + 2)) {
    const int half = surrogate_half(text, at);
    if (half == 1 && surrogate_half(text, at + 6) == 2) {
      at += 6;
    } else if (half != 0) {
      if (mended.empty()) mended = text;
      mended.replace(at + 2, 4, "fffd");
    }
  }
  return mended;
}

// Python writes the floats that JSON lacks as bare words, and published configs have them. They get the spelling of
// transformers 5, such as {"__float__": "Infinity"}.
std::string with_python_floats_spelled_out(std::string_view text) {
  constexpr std::array<std::string_view, 3> kWords = {"-Infinity", "Infinity", "NaN"};
  // Hardly any file has one, and the scan below is slow.
  if (std::ranges::all_of(kWords, [&](std::string_view word) { return text.find(word) == std::string_view::npos; }))
    return std::string(text);
  std::string spelled;
  bool in_string = false;
  while (!text.empty()) {
    const auto word = std::ranges::find_if(kWords, [&](std::string_view own) { return text.starts_with(own); });
    if (!in_string && word != kWords.end()) {
      spelled.append(R"({"__float__": ")").append(*word).append("\"}");
      text.remove_prefix(word->size());
      continue;
    }
    if (text.front() == '"') in_string = !in_string;
    const std::string_view next = text.substr(0, in_string && text.front() == '\\' ? 2 : 1);
    spelled.append(next);
    text.remove_prefix(next.size());
  }
  return spelled;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view origin) {
  try {
    Reader reader;
    const std::string mended = without_lone_surrogates(text);
    Json::sax_parse(mended.empty() ? text : std::string_view(mended), &reader);
    return reader.document.take();
  } catch (const InputError& error) {
    throw InputError("{}: {}", origin, error.what());
  }
}

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(with_python_floats_spelled_out(read_regular_file(path, kMaxFileBytes)), path.string());
}

std::string json_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void write_json_file(const std::filesystem::path& path, const Json& value) {
  write_file(path, json_text(value, 2) + '\n');
}

}  // namespace ferrule
