#include "data/token_cache.h"

#include <xxhash.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/files.h"
#include "core/log.h"
#include "core/parallel.h"
#include "data/documents.h"
#include "data/example_encoder.h"
#include "data/formats.h"
#include "data/shards.h"
#include "data/skipped_records.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;

constexpr size_t kNameLength = 16;

// Differs whenever the tokens of these files may.
std::string digest_of(const Json& held, const Json& files, const fs::path& tokenizer_folder,
                      const DataOptions& options) {
  Json source = {kShardFormatVersion,      options.text_column,  options.text_columns,
                 options.column_separator, corpus_unit(options), held};
  source.insert(source.end(), files.begin(), files.end());
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"})
    source.push_back(fs::exists(tokenizer_folder / name) ? read_file(tokenizer_folder / name) : "");
  if (!options.encoding.empty()) source.push_back(options.encoding);
  if (options.skip_bad_records) source.push_back("skips bad records");
  if (options.text_unit == TextUnit::Document) source.push_back("takes any text for prose");
  const std::string text = json_text(source);
  return format_text("{:0{}x}", XXH3_64bits(text.data(), text.size()), kNameLength);
}

std::string name_of(const DataSource& corpus, const fs::path& tokenizer_folder, const DataOptions& options) {
  Json held = Json::array();
  for (const std::string& record : corpus.held) held.push_back(XXH3_64bits(record.data(), record.size()));
  Json stamps = Json::array();
  for (const fs::path& path : corpus.files) {
    const fs::path file = container_of(path);
    if (!fs::is_regular_file(file) && fs::exists(file)) throw InputError("{} is not a regular file", file.string());
    stamps.push_back(os::File(file, os::File::Mode::Read).stamp());
    if (file != path) stamps.push_back(path.lexically_relative(file).string());
  }
  return digest_of(held, stamps, tokenizer_folder, options);
}

template <class Id>
void write_ids(const std::vector<std::vector<int32_t>>& texts, AtomicFile& file) {
  constexpr size_t kBlockIds = size_t{1} << 16;
  std::vector<Id> block;
  for (const std::vector<int32_t>& ids : texts) {
    for (const int32_t id : ids) {
      block.push_back(static_cast<Id>(id));
      if (block.size() < kBlockIds) continue;
      file.write(std::as_bytes(std::span(block)));
      block.clear();
    }
  }
  file.write(std::as_bytes(std::span(block)));
}

void write_shard(const DataSource& corpus, const std::string& identity, const Tokenizer& tokenizer,
                 const DataOptions& options, const fs::path& folder) {
  const auto stop = tokenizer.eos_id();
  if (!stop) throw InputError("the tokenizer has no stop token; set eos_token in its tokenizer_config.json");
  const bool wide = tokenizer.size() > UINT16_MAX;
  AtomicFile ids(folder / "tokens.bin");
  AtomicFile offsets(folder / "tokens.idx");
  int64_t total = 0;
  offsets.write(std::as_bytes(std::span(&total, 1)));
  const size_t skipped = for_each_text(corpus, options, [&](std::span<const std::string> texts) {
    std::vector<std::vector<int32_t>> encoded(texts.size());
    parallel_tasks(texts.size(), options.threads, [&](size_t index) {
      std::vector<int32_t>& own = encoded[index] = tokenizer.encode(texts[index], true);
      if (own.empty() || own.back() != *stop) own.push_back(*stop);
      check_ids(own, tokenizer, options.vocab_size);
    });
    std::vector<int64_t> ends;
    for (const std::vector<int32_t>& own : encoded) ends.push_back(total += std::ssize(own));
    wide ? write_ids<uint32_t>(encoded, ids) : write_ids<uint16_t>(encoded, ids);
    offsets.write(std::as_bytes(std::span(ends)));
  });
  ids.commit();
  offsets.commit();
  write_json_file(folder / kShardManifest, {{"format_version", kShardFormatVersion},
                                            {"dtype", wide ? "uint32" : "uint16"},
                                            {"corpus", identity},
                                            {"skipped_records", skipped}});
}

// Null if there is none, or if the manifest is damaged.
Json manifest_field(const fs::path& folder, const char* name) {
  if (!fs::is_regular_file(folder / kShardManifest)) return {};
  try {
    const Json manifest = read_json_file(folder / kShardManifest);
    return manifest.is_object() ? manifest.value(name, Json()) : Json();
  } catch (const InputError&) {
    return {};
  }
}

bool is_entry(const fs::directory_entry& entry) {
  static const std::set<fs::path> own = {".lock", "tokens.bin", "tokens.idx", kShardManifest};
  if (entry.is_symlink() || !entry.is_directory() || !TokenCache::is_entry_name(entry.path().filename().string()))
    return false;
  return std::ranges::all_of(fs::directory_iterator(entry), [](const fs::path& file) {
    return own.contains(file.extension() == ".partial" ? file.stem() : file.filename());
  });
}

}  // namespace

bool TokenCache::is_entry_name(const std::string& name) {
  return name.size() == kNameLength && name.find_first_not_of("0123456789abcdef") == std::string::npos;
}

TokenCache::TokenCache(fs::path folder, fs::path tokenizer_folder, DataOptions options)
    : folder_(std::move(folder)), tokenizer_folder_(std::move(tokenizer_folder)), options_(std::move(options)) {}

fs::path TokenCache::tokenize_once(const DataSource& corpus, const std::string& label) {
  fs::path folder = folder_ / name_of(corpus, tokenizer_folder_, options_);
  kept_.push_back(folder);
  const std::string& identity = corpora_.emplace_back(digest_of(label, Json::array(), tokenizer_folder_, options_));
  if (fs::exists(folder / kShardManifest)) {
    if (const Json skipped = manifest_field(folder, "skipped_records"); skipped.is_number_unsigned())
      SkippedRecords::report(corpus.name, skipped.get<size_t>());
    return folder;
  }
  const Tokenizer tokenizer = Tokenizer::load(tokenizer_folder_);
  const os::File lock =
      lock_folder(folder, format_text("another process is tokenizing into {}; wait for it", folder.string()));
  notice("Tokenizing {} into {}", corpus.name, folder.string());
  write_shard(corpus, identity, tokenizer, options_, folder);
  return folder;
}

void TokenCache::remove_others(bool all) const {
  if (corpora_.empty()) return;
  std::vector<fs::path> others;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const auto is_it = [&](const fs::path& kept) { return fs::equivalent(kept, entry); };
    if (is_entry(entry) && std::ranges::none_of(kept_, is_it)) others.push_back(entry);
  }
  for (const fs::path& other : others) {
    const Json identity = manifest_field(other, "corpus");
    const bool is_unfinished = !fs::exists(other / kShardManifest);
    if (!all && !is_unfinished &&
        std::ranges::count(corpora_, identity.is_string() ? identity.get<std::string>() : "") == 0)
      continue;
    try {
      os::File lock(other / ".lock", os::File::Mode::Append);
      if (!lock.try_lock()) continue;
      // The manifest goes first, since it says that the rest is whole.
      fs::remove(other / kShardManifest);
      fs::remove_all(other);
    } catch (const std::runtime_error& error) {
      notice("{} is out of date, and cannot be removed: {}", other.string(), error.what());
    }
  }
}

}  // namespace ferrule::data
