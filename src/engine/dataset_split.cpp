#include "engine/dataset_split.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/error.h"
#include "core/files.h"
#include "core/random.h"
#include "data/record_file.h"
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

void check_target(const fs::path& target, const DataSource& source, bool overwrite) {
  if (!fs::exists(target)) return;
  if (std::ranges::any_of(source.files, [&](const fs::path& file) { return fs::equivalent(file, target); }))
    throw InputError("{} is what is being split; choose another --output", target.string());
  if (!overwrite) throw InputError("{} exists; add --overwrite, or choose another --output", target.string());
}

}  // namespace

std::array<size_t, 3> split_dataset(const DataSource& source, const DataOptions& data, const SplitOptions& options) {
  const auto target = [&](size_t split) {
    return options.output / format_text("{}.jsonl", data::kUsualSplits.at(split));
  };
  size_t records = 0;
  data::for_each_record(source, data, [&](const data::RawRecord&) { ++records; });
  const std::array<size_t, 3> sizes = split_sizes(records, options, source.name);
  for (size_t split = 0; split < sizes.size(); ++split) check_target(target(split), source, options.overwrite);
  create_folder(options.output);

  std::array<std::optional<AtomicFile>, 3> files;
  for (size_t split = 0; split < sizes.size(); ++split) {
    if (sizes[split] > 0) files[split].emplace(target(split));
  }
  const auto changed = [&] {
    return InputError("{} did not read the same twice; give a file, not a pipe", source.name);
  };
  // A record goes to each split by its share of the places that are left, which fills them exactly.
  std::array<size_t, 3> left = sizes;
  data::for_each_record(source, data, [&](const data::RawRecord& raw) {
    if (records == 0) throw changed();
    const uint64_t place = random_bits(random_key(options.seed, "split"), records) % records;
    const size_t split = place < left[0] ? 0 : place < left[0] + left[1] ? 1 : 2;
    data::read_record(source, raw, [&](const Json& record) { files[split]->write(json_text(record) + '\n'); });
    --left[split];
    --records;
  });
  if (records > 0) throw changed();
  for (size_t split = 0; split < sizes.size(); ++split)
    files[split] ? files[split]->commit() : void(fs::remove(target(split)));
  return sizes;
}

}  // namespace ferrule
