#include "workers/private_copies.h"

#include <random>
#include <utility>

#include "checkpoint/output_files.h"
#include "core/log.h"

namespace ferrule::workers {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLockSuffix = ".lock";

void remove_with_folder(const fs::path& lock) {
  std::error_code ignored;
  fs::remove_all(fs::path(lock).replace_extension(), ignored);
  fs::remove(lock, ignored);
}

}  // namespace

PrivateCopies::PrivateCopies(fs::path root) : root_(std::move(root)) {
  if (root_.empty()) return;
  for (const fs::path& lock : entries_in(root_, [](const std::string& name) { return name.ends_with(kLockSuffix); })) {
    try {
      if (os::File file(lock, os::File::Mode::Append); file.try_lock()) remove_with_folder(lock);
    } catch (const Error&) {
      continue;  // another user's
    }
  }
}

PrivateCopies::~PrivateCopies() {
  if (lock_) remove_with_folder(lock_->path());
}

fs::path PrivateCopies::next_folder() {
  const std::scoped_lock guard(mutex_);
  while (!lock_) {
    fs::create_directories(root_);
    own_ = fs::absolute(root_) / format_text("{}-{:08x}", os::process_id(), std::random_device()());
    os::File lock(own_.string().append(kLockSuffix), os::File::Mode::Append);
    // A server that starts just now may take it for a leftover.
    if (lock.try_lock() && fs::exists(lock.path())) lock_.emplace(std::move(lock));
  }
  fs::create_directories(own_);
  fs::permissions(own_, fs::perms::owner_all);
  return own_ / std::to_string(++copies_);
}

PrivateCopies::Folder PrivateCopies::copy(const FolderVersion& files) {
  if (root_.empty() || files.changed_file()) return nullptr;
  try {
    Folder folder(new fs::path(next_folder()), [](const fs::path* path) {
      std::error_code ignored;
      fs::remove_all(*path, ignored);
      delete path;
    });
    for (const auto& [name, stamp] : files.stamps) {
      if (stamp.empty() || fs::path(name).is_absolute()) continue;
      const fs::path original = fs::path(files.folder) / name;
      // Training on this disk needs the room more.
      if (bytes_in(original) > free_bytes_at(root_) / 2) throw Error("the disk is too full");
      fs::create_directories((*folder / name).parent_path());
      fs::copy_file(original, *folder / name);
    }
    return files.changed_file() ? nullptr : folder;
  } catch (const std::runtime_error& error) {
    if (!files.changed_file()) {
      notice("Requests may fail while the files in {} change, since no copy can be kept in {}: {}", files.folder,
             root_.string(), error.what());
    }
    return nullptr;
  }
}

}  // namespace ferrule::workers
