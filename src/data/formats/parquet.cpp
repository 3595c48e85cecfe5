#include "data/formats/parquet.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/formats/duckdb.h"
#include "data/formats/typed_rows.h"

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

void for_each_row(const fs::path& path, size_t memory_bytes, const std::function<void(std::string_view json)>& take) {
  Owned config("destroy_config");
  Owned database("close");
  Owned connection("disconnect");
  bool started = call("create_config", &config.value) == 0;
  for (const auto& [name, value] : {std::pair{"autoinstall_known_extensions", "false"},
                                    {"autoload_known_extensions", "false"},
                                    {"threads", "1"},
                                    {"temp_directory", ""}})
    started = started && call("set_config", config.value, name, value) == 0;
  if (memory_bytes < SIZE_MAX)
    started =
        started && call("set_config", config.value, "memory_limit", format_text("{}B", memory_bytes).c_str()) == 0;
  if (!started || call("open_ext", nullptr, &database.value, config.value, nullptr) != 0 ||
      call("connect", database.value, &connection.value) != 0)
    throw Error("DuckDB, which reads {}, does not start", path.string());

  const auto refuse = [&](const char* reason) {
    const std::string_view text = reason != nullptr ? reason : "it is damaged";
    if (text.starts_with("Out of Memory")) {
      throw MemoryError(
          format_text("{} takes more than the {} that are left for reading; write it with smaller row groups, "
                      "or raise --max-memory. {}",
                      path.string(), format_bytes(memory_bytes), text.substr(0, text.find('\n'))),
          std::max(memory_bytes, memory_bytes + 1), memory_bytes);
    }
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

}  // namespace

void read_parquet(const fs::path& path, const RecordSink& sink) {
  if (fs::exists(path) && !fs::is_regular_file(path))
    throw InputError("{} is not a regular file, which Parquet must be", path.string());
  const os::File readable(path, os::File::Mode::Read);
  try {
    call<const char*>("library_version");
  } catch (const Error& error) {
    throw InputError("{}: Parquet needs DuckDB's library, which does not load: {}", path.string(), error.what());
  }
  TypedRows rows(path.string(), sink);
  for_each_row(path, sink.options.memory_bytes,
               [&](std::string_view json) { rows.add(json.size(), [&] { return parse_record(json, "its value"); }); });
}

}  // namespace ferrule::data
