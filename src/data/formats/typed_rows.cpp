#include "data/formats/typed_rows.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/os.h"

namespace ferrule::data {
namespace {

// All rows have the fields of any, so a null stands for none. A template would print it among a tool's arguments.
void drop_nulls(Json& value) {
  if (!value.is_structured()) return;
  for (auto item = value.begin(); item != value.end();) {
    drop_nulls(*item);
    item = item->is_null() && value.is_object() ? value.erase(item) : std::next(item);
  }
}

}  // namespace

void TypedRows::add(size_t bytes, const std::function<Json()>& make) {
  if (os::stop_requested()) throw Interrupted("stopped while reading {}", name_);
  const auto place = [&] { return format_text("{} row {}", name_, count_); };
  ++count_;
  if (bytes > sink_.kept_bytes()) return sink_.reject_large(place(), bytes);
  Json row;
  try {
    row = make();
  } catch (const InputError& error) {
    return sink_.reject(format_text("{}: {}", place(), error.what()));
  }
  if (fields_.empty()) {
    for (const auto& field : row.items()) fields_.push_back(field.key());
    sink_.columns.name_fields(fields_, name_);
  }
  Json record = Json::object();
  for (auto field = fields_.begin(); Json& value : row) drop_nulls(record[*field++] = std::move(value));
  std::string json = json_text(record);
  record.clear();
  sink_.take({std::move(json), count_});
}

}  // namespace ferrule::data
