#include "data/formats/record_sink.h"

#include "core/error.h"

namespace ferrule::data {

void RecordSink::reject(const std::string& message) const {
  if (!options.on_bad_record) throw InputError("{}", message);
  options.on_bad_record(message);
}

void RecordSink::reject_large(const std::string& place, size_t bytes) const {
  if (bytes <= kMaxRecordBytes)
    require_memory(format_text("{}: a record of {}", place, format_bytes(bytes)), bytes * kWorkingCopies);
  const std::string message =
      format_text("{}: the record is larger than {}; split it", place, format_bytes(kMaxRecordBytes));
  if (!options.skip_bad_records) throw InputError("{}", message);
  reject(message);
}

void RecordSink::require_memory(const std::string& what, size_t bytes) const {
  if (bytes <= options.memory_bytes) return;
  throw MemoryError(
      format_text("{} takes about {} to read, and {} are left for reading; split it, or raise --max-memory", what,
                  format_bytes(bytes), format_bytes(options.memory_bytes)),
      bytes, options.memory_bytes);
}

}  // namespace ferrule::data
