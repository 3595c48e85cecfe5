#include "core/json.h"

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

}  // namespace

Json parse_json(std::string_view text, std::string_view origin) {
  try {
    Reader reader;
    Json::sax_parse(text, &reader);
    return reader.document.take();
  } catch (const InputError& error) {
    throw InputError("{}: {}", origin, error.what());
  }
}

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(read_regular_file(path, kMaxFileBytes), path.string());
}

std::string json_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void write_json_file(const std::filesystem::path& path, const Json& value) {
  write_file(path, json_text(value, 2) + '\n');
}

}  // namespace ferrule
