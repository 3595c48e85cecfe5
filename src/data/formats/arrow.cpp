#include "data/formats/arrow.h"

#include <cmath>
#include <exception>
#include <nanoarrow/nanoarrow.hpp>
#include <nanoarrow/nanoarrow_ipc.hpp>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/formats/dates.h"
#include "data/formats/typed_rows.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

// Feeds nanoarrow, which asks for each message whole. No exception may pass through C.
struct Input {
  static ArrowErrorCode pull(ArrowIpcInputStream* stream, uint8_t* buffer, int64_t size, int64_t* filled,
                             ArrowError* /*error*/) {
    Input& own = *static_cast<Input*>(stream->private_data);
    try {
      own.fill({reinterpret_cast<char*>(buffer), static_cast<size_t>(size)});
      *filled = size;
      return NANOARROW_OK;
    } catch (...) {
      own.failure = std::current_exception();
      return EIO;
    }
  }

  void fill(std::span<char> target) {
    // Nothing of it is resident before it is read. Its records take as much again.
    sink.require_memory(format_text("{}: a batch of rows", name), 2 * target.size());
    // A whole stream ends with a mark, and nanoarrow would take one that is cut between batches for whole.
    if (read_fully(read, target) < target.size())
      throw InputError("{} cannot be read as Arrow: it ends too early", name);
    // A Feather file is a stream between this and a footer.
    if (!std::exchange(has_started, true) && std::string_view(target.data(), target.size()).starts_with("ARROW1"))
      fill(target);
  }

  const std::string& name;
  const ReadBytes& read;
  const RecordSink& sink;
  bool has_started = false;
  std::exception_ptr failure;
};

// The type of a column, or of a field or item in it.
struct Field {
  explicit Field(const ArrowSchema* schema) : name(schema->name != nullptr ? schema->name : "") {
    if (ArrowSchemaViewInit(&type, schema, nullptr) != NANOARROW_OK) throw InputError("'{}' has an unknown type", name);
    is_json = std::string_view(type.extension_name.data, type.extension_name.size_bytes) == "arrow.json";
    for (int64_t i = 0; i < schema->n_children; ++i) children.emplace_back(schema->children[i]);
    if (schema->dictionary != nullptr) children.emplace_back(schema->dictionary);
  }

  std::string name;
  ArrowSchemaView type{};
  bool is_json = false;
  std::vector<Field> children;
};

std::string_view bytes_at(const ArrowArrayView* array, int64_t row) {
  const ArrowStringView bytes = ArrowArrayViewGetStringUnsafe(array, row);
  return {bytes.data, static_cast<size_t>(bytes.size_bytes)};
}

// The rows of its child that a list has.
std::pair<int64_t, int64_t> items_at(const ArrowArrayView* array, int64_t row) {
  row += array->offset;
  if (array->storage_type == NANOARROW_TYPE_FIXED_SIZE_LIST)
    return {row * array->layout.child_size_elements, (row + 1) * array->layout.child_size_elements};
  const auto& offsets = array->buffer_views[1].data;
  if (array->storage_type == NANOARROW_TYPE_LARGE_LIST) return {offsets.as_int64[row], offsets.as_int64[row + 1]};
  return {offsets.as_int32[row], offsets.as_int32[row + 1]};
}

// Adds about what a value takes as JSON, and stops once that is over the limit of a record.
void add_size(const ArrowArrayView* array, int64_t row, size_t& bytes) {
  bytes += 8;
  if (ArrowArrayViewIsNull(array, row) != 0) return;
  if (array->dictionary != nullptr) return add_size(array->dictionary, ArrowArrayViewGetIntUnsafe(array, row), bytes);
  switch (array->storage_type) {
    case NANOARROW_TYPE_STRUCT:
      for (int64_t i = 0; i < array->n_children; ++i) add_size(array->children[i], array->offset + row, bytes);
      return;
    case NANOARROW_TYPE_LIST:
    case NANOARROW_TYPE_LARGE_LIST:
    case NANOARROW_TYPE_FIXED_SIZE_LIST:
    case NANOARROW_TYPE_MAP:
      for (auto [item, end] = items_at(array, row); item < end && bytes <= kMaxRecordBytes; ++item)
        add_size(array->children[0], item, bytes);
      return;
    default:
      bytes += bytes_at(array, row).size();  // none for a number
  }
}

std::string moment_text(int64_t ticks, const ArrowSchemaView& type) {
  const int digits = 3 * static_cast<int>(type.time_unit);
  const auto ticks_a_second = static_cast<int64_t>(std::pow(10, digits));
  const int64_t ticks_a_day = ticks_a_second * kSecondsADay;
  const int64_t within = (ticks % ticks_a_day + ticks_a_day) % ticks_a_day;
  std::string text = time_text(within / ticks_a_second);
  if (within % ticks_a_second != 0) text += format_text(".{:0{}}", within % ticks_a_second, digits);
  if (type.type != NANOARROW_TYPE_TIMESTAMP) return text;
  const int64_t day = ticks / ticks_a_day - (ticks % ticks_a_day < 0 ? 1 : 0);
  return date_text(day) + ' ' + text + (type.timezone != nullptr && *type.timezone != '\0' ? "+00" : "");
}

std::string decimal_text(const ArrowArrayView* array, int64_t row, const ArrowSchemaView& type) {
  ArrowDecimal decimal;
  ArrowDecimalInit(&decimal, type.decimal_bitwidth, type.decimal_precision, type.decimal_scale);
  ArrowArrayViewGetDecimalUnsafe(array, row, &decimal);
  nanoarrow::UniqueBuffer text;
  constexpr int kMostDigits = 76;
  if (std::abs(type.decimal_scale) > kMostDigits ||
      ArrowDecimalAppendStringToBuffer(&decimal, text.get()) != NANOARROW_OK)
    throw InputError("a decimal is out of range");
  return {reinterpret_cast<const char*>(text->data), static_cast<size_t>(text->size_bytes)};
}

// As DuckDB spells those of Parquet.
std::string binary_text(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes)
    text += byte >= ' ' && byte <= '~' && byte != '\\' ? std::string(1, static_cast<char>(byte))
                                                       : format_text("\\x{:02X}", byte);
  return text;
}

Json value_at(const Field& field, const ArrowArrayView* array, int64_t row) {
  if (ArrowArrayViewIsNull(array, row) != 0) return nullptr;
  switch (field.type.type) {
    case NANOARROW_TYPE_STRING:
    case NANOARROW_TYPE_LARGE_STRING: {
      const std::string_view text = bytes_at(array, row);
      if (text::valid_utf8_length(text) < text.size())
        throw InputError("'{}' is not UTF-8, so the file is damaged", field.name);
      return field.is_json ? parse_record(text, "'" + field.name + "'") : Json(text);
    }
    case NANOARROW_TYPE_BINARY:
    case NANOARROW_TYPE_LARGE_BINARY:
    case NANOARROW_TYPE_FIXED_SIZE_BINARY: {
      const std::string_view bytes = bytes_at(array, row);
      return text::valid_utf8_length(bytes) == bytes.size() ? Json(bytes) : Json(binary_text(bytes));
    }
    case NANOARROW_TYPE_STRUCT: {
      Json object = Json::object();
      for (size_t i = 0; i < field.children.size(); ++i)
        object[field.children[i].name] = value_at(field.children[i], array->children[i], array->offset + row);
      return object;
    }
    case NANOARROW_TYPE_LIST:
    case NANOARROW_TYPE_LARGE_LIST:
    case NANOARROW_TYPE_FIXED_SIZE_LIST:
    case NANOARROW_TYPE_MAP: {
      Json items = Json::array();
      for (auto [item, end] = items_at(array, row); item < end; ++item)
        items.push_back(value_at(field.children[0], array->children[0], item));
      if (field.type.type != NANOARROW_TYPE_MAP) return items;
      Json object = Json::object();
      for (Json& pair : items) {
        if (pair.size() == 2)
          object[pair.front().is_string() ? pair.front().get<std::string>() : json_text(pair.front())] =
              std::move(pair.back());
      }
      return object;
    }
    case NANOARROW_TYPE_DICTIONARY:
      return value_at(field.children.back(), array->dictionary, ArrowArrayViewGetIntUnsafe(array, row));
    case NANOARROW_TYPE_BOOL:
      return ArrowArrayViewGetIntUnsafe(array, row) != 0;
    case NANOARROW_TYPE_UINT64:
      return ArrowArrayViewGetUIntUnsafe(array, row);
    case NANOARROW_TYPE_INT8:
    case NANOARROW_TYPE_UINT8:
    case NANOARROW_TYPE_INT16:
    case NANOARROW_TYPE_UINT16:
    case NANOARROW_TYPE_INT32:
    case NANOARROW_TYPE_UINT32:
    case NANOARROW_TYPE_INT64:
    case NANOARROW_TYPE_DURATION:
      return ArrowArrayViewGetIntUnsafe(array, row);
    case NANOARROW_TYPE_HALF_FLOAT:
    case NANOARROW_TYPE_FLOAT:
    case NANOARROW_TYPE_DOUBLE: {
      const double number = ArrowArrayViewGetDoubleUnsafe(array, row);
      if (!std::isfinite(number)) return nullptr;
      // A float's 0.1 is not a double's.
      return field.type.type == NANOARROW_TYPE_DOUBLE
                 ? Json(number)
                 : parse_json(format_text("{}", static_cast<float>(number)), field.name);
    }
    case NANOARROW_TYPE_DECIMAL32:
    case NANOARROW_TYPE_DECIMAL64:
    case NANOARROW_TYPE_DECIMAL128:
    case NANOARROW_TYPE_DECIMAL256:
      return decimal_text(array, row, field.type);
    case NANOARROW_TYPE_DATE32:
      return date_text(ArrowArrayViewGetIntUnsafe(array, row));
    case NANOARROW_TYPE_DATE64:
      return date_text(ArrowArrayViewGetIntUnsafe(array, row) / (1000 * kSecondsADay));
    case NANOARROW_TYPE_TIMESTAMP:
    case NANOARROW_TYPE_TIME32:
    case NANOARROW_TYPE_TIME64:
      return moment_text(ArrowArrayViewGetIntUnsafe(array, row), field.type);
    default:
      throw InputError("'{}' has the type {}, which is not supported; remove that column", field.name,
                       ArrowTypeString(field.type.type));
  }
}

}  // namespace

void read_arrow(const std::string& name, const ReadBytes& read, const RecordSink& sink) {
  Input input{name, read, sink};
  ArrowIpcInputStream source{Input::pull, [](ArrowIpcInputStream* own) { own->release = nullptr; }, &input};
  ArrowError error{};
  const auto check = [&](ArrowErrorCode status) {
    if (input.failure) std::rethrow_exception(input.failure);
    if (status != NANOARROW_OK)
      throw InputError("{} cannot be read as Arrow: {}", name,
                       error.message[0] != '\0' ? error.message : "it is damaged");
  };
  nanoarrow::UniqueArrayStream stream;
  nanoarrow::UniqueSchema schema;
  nanoarrow::UniqueArrayView view;
  check(ArrowIpcArrayStreamReaderInit(stream.get(), &source, nullptr));
  check(ArrowArrayStreamGetSchema(stream.get(), schema.get(), &error));
  check(ArrowArrayViewInitFromSchema(view.get(), schema.get(), &error));
  const Field columns(schema.get());
  TypedRows rows(name, sink);
  while (true) {
    nanoarrow::UniqueArray batch;
    check(ArrowArrayStreamGetNext(stream.get(), batch.get(), &error));
    if (batch->release == nullptr) return;
    check(ArrowArrayViewSetArray(view.get(), batch.get(), &error));
    check(ArrowArrayViewValidate(view.get(), NANOARROW_VALIDATION_LEVEL_FULL, &error));
    for (int64_t row = 0; row < batch->length; ++row) {
      size_t bytes = 0;
      add_size(view.get(), row, bytes);
      rows.add(bytes, [&] { return value_at(columns, view.get(), row); });
    }
  }
}

}  // namespace ferrule::data
