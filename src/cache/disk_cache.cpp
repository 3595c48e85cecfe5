#include "cache/disk_cache.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <utility>

#include "core/files.h"
#include "core/log.h"
#include "core/tensor.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kBlockExtension = ".kv";
constexpr const char* kPartialExtension = ".kvpart";
constexpr const char* kLockFile = "lock";
// The bytes of all blocks, so that a write need not list the folder. A crash can leave it too high, but not too low.
constexpr const char* kUsageFile = "usage";

// Follows a block's bytes. Files are not synced, so after a power cut this is what tells a torn one.
using Checksum = std::array<uint64_t, 2>;

Checksum checksum_of(const BlockKey& key, std::span<const std::byte> bytes) {
  const BlockKey hash = key.then(bytes);
  return {hash.high, hash.low};
}

size_t room_for(size_t file_bytes) { return round_up<size_t>(file_bytes, 4096); }

// The folder may hold the user's files too.
bool is_ours(const fs::path& path) {
  const std::string stem = path.stem().string();
  return (path.extension() == kBlockExtension || path.extension() == kPartialExtension) && stem.size() == 32 &&
         stem.find_first_not_of("0123456789abcdef") == std::string::npos;
}

void write_usage(const fs::path& folder, size_t bytes) {
  os::File(folder / kUsageFile, os::File::Mode::Replace).write(format_text("{}\n", bytes));
}

// Unknown counts as more than any cap.
size_t read_usage(const fs::path& folder) {
  size_t bytes = SIZE_MAX / 2;
  const std::string text = fs::exists(folder / kUsageFile) ? read_file(folder / kUsageFile) : "";
  if (text.ends_with('\n')) std::from_chars(text.data(), text.data() + text.size(), bytes);
  return std::min(bytes, SIZE_MAX / 2);
}

}  // namespace

DiskCache::DiskCache(fs::path folder, size_t capacity)
    : folder_(std::move(folder)), capacity_(capacity), writer_([this] { work(); }) {}

DiskCache::~DiskCache() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  writer_.join();
}

fs::path DiskCache::path_of(const BlockKey& key) const { return folder_ / (key.hex() + kBlockExtension); }

bool DiskCache::contains(const BlockKey& key) const {
  std::error_code ignored;
  return fs::is_regular_file(path_of(key), ignored);
}

bool DiskCache::touch(const BlockKey& key, Time used) const {
  std::error_code error;
  fs::last_write_time(path_of(key), used, error);
  return !error;
}

bool DiskCache::read(const BlockKey& key, std::span<std::byte> target) const {
  bool whole = false;
  try {
    const os::File file(path_of(key), os::File::Mode::Read);
    file.read_ahead(0, file.size());
    Checksum stored{};
    file.read_at(0, target);
    file.read_at(target.size(), std::as_writable_bytes(std::span(stored)));
    whole = stored == checksum_of(key, target);
  } catch (const Error&) {
    whole = false;
  }
  if (std::error_code ignored; !whole) fs::remove(path_of(key), ignored);
  return whole;
}

void DiskCache::write(const BlockKey& key, Time used, std::span<const std::byte> bytes, int32_t tag) {
  const std::scoped_lock lock(mutex_);
  writes_.push_back({key, used, bytes, tag});
  changed_.notify_all();
}

std::vector<int32_t> DiskCache::finished_writes(bool wait) {
  std::unique_lock lock(mutex_);
  if (wait) changed_.wait_for(lock, 2ms, [this] { return !finished_.empty(); });
  return std::exchange(finished_, {});
}

template <class Change>
void DiskCache::change_folder(const Change& change) {
  try {
    if (fs::create_directories(folder_)) fs::permissions(folder_, fs::perms::owner_all);
    os::File lock(folder_ / kLockFile, os::File::Mode::Append);
    for (int attempt = 0; !lock.try_lock(); ++attempt) {
      if (attempt == 1000) throw Error("another process keeps it locked");
      std::this_thread::sleep_for(1ms);
    }
    change();
  } catch (const std::exception& error) {
    if (!std::exchange(complained_, true))
      notice("Some blocks are not saved in the prefix cache {}: {}", folder_.string(), error.what());
  }
}

void DiskCache::work() {
  change_folder([this] { write_usage(folder_, trim(capacity_)); });
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !writes_.empty(); });
    if (writes_.empty()) return;
    const Write write = writes_.front();
    writes_.pop_front();
    lock.unlock();
    change_folder([&] { store(write); });
    lock.lock();
    finished_.push_back(write.tag);
    changed_.notify_all();
  }
}

void DiskCache::store(const Write& write) const {
  const size_t room = room_for(write.bytes.size() + sizeof(Checksum));
  if (room > capacity_) throw Error("one block takes {}, which is over its cap", format_bytes(room));
  size_t usage = read_usage(folder_);
  // A tenth is freed at a time, since that takes a list of the folder.
  if (usage + room > capacity_) usage = trim(capacity_ - std::max(room, capacity_ / 10));
  write_usage(folder_, usage + room);

  const fs::path partial = path_of(write.key).replace_extension(kPartialExtension);
  try {
    os::File file(partial, os::File::Mode::Replace);
    // Blocks give away the text that they were made from, and the folder may be one that others can read.
    std::error_code no_permissions;  // as on exFAT
    fs::permissions(partial, fs::perms::owner_read | fs::perms::owner_write, no_permissions);
    const Checksum checksum = checksum_of(write.key, write.bytes);
    file.write(write.bytes);
    file.write(std::as_bytes(std::span(checksum)));
  } catch (const Error&) {
    fs::remove(partial);
    write_usage(folder_, usage);
    throw;
  }
  fs::last_write_time(partial, write.used);
  fs::rename(partial, path_of(write.key));
}

size_t DiskCache::trim(size_t limit) const {
  struct Entry {
    Time used;
    size_t room;
    std::string name;
  };
  std::vector<Entry> entries;
  size_t usage = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(folder_)) {
    if (!is_ours(file.path())) continue;
    // A write holds the lock to its end, so a partial file is what a crash left.
    if (file.path().extension() == kPartialExtension) fs::remove(file.path());
    std::error_code gone;
    const Entry entry{file.last_write_time(gone), room_for(file.file_size(gone)), file.path().filename().string()};
    if (gone) continue;
    usage += entry.room;
    entries.push_back(entry);
  }
  std::ranges::sort(entries, {}, &Entry::used);
  for (auto entry = entries.begin(); usage > limit; ++entry) {
    fs::remove(folder_ / entry->name);
    usage -= entry->room;
  }
  return usage;
}

}  // namespace ferrule
