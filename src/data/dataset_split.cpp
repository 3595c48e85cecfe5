#include "data/dataset_split.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/error.h"
#include "core/files.h"
#include "core/random.h"
#include "data/formats.h"
#include "data/record_file.h"
#include "data/skipped_records.h"
#include "data/splits.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

std::array<size_t, 3> split_sizes(size_t records, const SplitOptions& options, const std::string& name) {
  const auto count = [&](double amount) {
    return static_cast<size_t>(amount < 1 ? std::ceil(amount * static_cast<double>(records) - 1e-9) : amount);
  };
  const size_t held_out = count(options.valid) + count(options.test);
  if (held_out >= records)
    throw InputError("{} has {} records, and --valid and --test would take {}", name, records, held_out);
  return {records - held_out, count(options.valid), count(options.test)};
}

fs::path target_of(const SplitOptions& options, size_t split) {
  return options.output / format_text("{}.jsonl", data::kUsualSplits.at(split));
}

void check_output(const DataSource& source, const SplitOptions& options, const std::array<size_t, 3>& sizes) {
  if (!fs::is_directory(options.output)) return;
  std::vector<fs::path> parts;
  for (const fs::directory_entry& entry : fs::directory_iterator(options.output)) {
    const bool holds_data = entry.is_directory() || data::format_of(entry) != data::Format::Unknown;
    if (holds_data && !data::split_named_by(entry.path().string()).empty()) parts.push_back(entry);
  }
  std::ranges::sort(parts);
  for (const fs::path& part : parts) {
    std::error_code absent;
    if (std::ranges::any_of(source.files, [&](const fs::path& file) { return fs::equivalent(file, part, absent); }))
      throw InputError("{} is what is being split; choose another --output", part.string());
  }
  for (const fs::path& part : parts) {
    bool is_target = false;
    for (size_t split = 0; split < sizes.size(); ++split)
      is_target = is_target || (sizes[split] > 0 && part.filename() == target_of(options, split).filename());
    if (!is_target || fs::is_directory(part)) {
      throw InputError(
          "{} would pass for a part of this split, and may share records with the other parts; move it away, or choose "
          "another --output",
          part.string());
    }
  }
  if (!parts.empty() && !options.overwrite)
    throw InputError("{} exists; add --overwrite, or choose another --output", parts.front().string());
}

// Gives each record as one line of JSON, with every field as the file spells it.
void for_each_line(const DataSource& source, const DataOptions& options,
                   const std::function<void(const std::string&)>& take) {
  const auto take_record = [&](data::RawRecord raw) {
    try {
      const Json record = data::parse_record(raw.json, data::place_of(source, raw.file, raw.line));
      if (raw.json.find('\n') != std::string::npos) raw.json = json_text(record);
    } catch (const InputError& error) {
      if (!options.on_bad_record) throw;
      return options.on_bad_record(error.what());
    }
    take(raw.json += '\n');
  };
  data::for_each_record(source, options, take_record, data::Spelling::AsWritten);
}

}  // namespace

std::array<size_t, 3> split_dataset(const DataSource& source, const DataOptions& data, const SplitOptions& options) {
  DataOptions reading = data;
  const data::SkippedRecords skipped(reading);
  size_t records = 0;
  for_each_line(source, reading, [&](const std::string&) { ++records; });
  data::SkippedRecords::report(source.name, skipped.count());
  if (reading.on_bad_record) reading.on_bad_record = [](const std::string&) {};
  const std::array<size_t, 3> sizes = split_sizes(records, options, source.name);
  check_output(source, options, sizes);
  create_folder(options.output);

  std::array<std::optional<AtomicFile>, 3> files;
  for (size_t split = 0; split < sizes.size(); ++split) {
    if (sizes[split] > 0) files[split].emplace(target_of(options, split));
  }
  const auto changed = [&] {
    return InputError("{} did not read the same twice; give a file, not a pipe", source.name);
  };
  // A record goes to each split by its share of the places that are left, which fills them exactly.
  std::array<size_t, 3> left = sizes;
  for_each_line(source, reading, [&](const std::string& line) {
    if (records == 0) throw changed();
    const uint64_t place = random_bits(random_key(options.seed, "split"), records) % records;
    const size_t split = place < left[0] ? 0 : place < left[0] + left[1] ? 1 : 2;
    files[split]->write(line);
    --left[split];
    --records;
  });
  if (records > 0) throw changed();
  for (std::optional<AtomicFile>& file : files) {
    if (file) file->commit();
  }
  return sizes;
}

}  // namespace ferrule
