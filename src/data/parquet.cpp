#include "data/parquet.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/columns.h"
#include "data/duckdb.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;
using duckdb::call;
using duckdb::Handle;
using duckdb::Owned;

// DuckDB takes a name for a pattern, or for a URL.
std::string literal_pattern(const fs::path& path) {
  std::string pattern;
  for (const char letter : fs::absolute(path).string())
    pattern += letter == '*' || letter == '?' || letter == '[' ? std::string{'[', letter, ']'} : std::string{letter};
  return pattern;
}

void for_each_row(const fs::path& path, const std::function<void(std::string_view json)>& take) {
  Owned config("destroy_config");
  Owned database("close");
  Owned connection("disconnect");
  bool started = call("create_config", &config.value) == 0;
  for (const auto& [name, value] :
       {std::pair{"autoinstall_known_extensions", "false"}, {"autoload_known_extensions", "false"}, {"threads", "1"}})
    started = started && call("set_config", config.value, name, value) == 0;
  if (!started || call("open_ext", nullptr, &database.value, config.value, nullptr) != 0 ||
      call("connect", database.value, &connection.value) != 0)
    throw Error("DuckDB, which reads {}, does not start", path.string());

  const auto refuse = [&](const char* reason) {
    const std::string_view text = reason != nullptr ? reason : "it is damaged";
    throw InputError("{} cannot be read as Parquet: {}", path.string(), text.substr(0, text.find('\n')));
  };
  Owned statement("destroy_prepare");
  Owned<duckdb::Result> result("destroy_result");
  constexpr const char* kQuery = "SELECT to_json(\"a row\") FROM read_parquet(?, hive_partitioning = false) \"a row\"";
  if (call("prepare", connection.value, kQuery, &statement.value) != 0 ||
      call("bind_varchar", statement.value, uint64_t{1}, literal_pattern(path).c_str()) != 0)
    refuse(call<const char*>("prepare_error", statement.value));
  if (call("execute_prepared_streaming", statement.value, &result.value) != 0)
    refuse(call<const char*>("result_error", &result.value));
  while (Handle fetched = call<Handle>("fetch_chunk", result.value)) {
    const Owned chunk("destroy_data_chunk", fetched);
    const auto* rows =
        call<const duckdb::String*>("vector_get_data", call<Handle>("data_chunk_get_vector", fetched, uint64_t{0}));
    for (const duckdb::String& row : std::span(rows, call<uint64_t>("data_chunk_get_size", fetched))) take(row.view());
  }
  // Fetching ends at a damaged page as it does after the last.
  if (const auto* reason = call<const char*>("result_error", &result.value)) refuse(reason);
}

// All rows have the fields of any, so a null stands for none. A template would print it among a tool's arguments.
void drop_nulls(Json& value) {
  if (!value.is_structured()) return;
  for (auto item = value.begin(); item != value.end();) {
    drop_nulls(*item);
    item = item->is_null() && value.is_object() ? value.erase(item) : std::next(item);
  }
}

}  // namespace

void read_parquet(const fs::path& path, const DataOptions& options, const TakeRecord& take) {
  if (fs::exists(path) && !fs::is_regular_file(path))
    throw InputError("{} is not a regular file, which Parquet must be", path.string());
  const os::File readable(path, os::File::Mode::Read);
  try {
    call<const char*>("library_version");
  } catch (const Error& error) {
    throw InputError("{}: Parquet needs DuckDB's library, which does not load: {}", path.string(), error.what());
  }
  std::vector<std::string> names;
  size_t number = 0;
  for_each_row(path, [&](std::string_view json) {
    if (os::stop_requested()) throw Interrupted("stopped while reading {}", path.string());
    Json row = parse_record(json, place_of(path, ++number));
    if (number == 1) {
      for (const auto& field : row.items()) names.push_back(field.key());
      Columns(options).standardize(names, path.string());
    }
    Json record = Json::object();
    for (auto name = names.begin(); Json& value : row) drop_nulls(record[*name++] = std::move(value));
    take({json_text(record), number});
  });
}

}  // namespace ferrule::data
